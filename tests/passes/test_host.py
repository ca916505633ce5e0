import gc
import json
import time
import weakref

import pytest
import torch
from torch import nn

import hyperacc
from hyperacc.hardware import heap, limits
from tests.helpers import feature, only, python

SWITCH = "sys/kernel/mm/transparent_hugepage/enabled"
GB = 2**30


def step():
    torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1).step()


@pytest.mark.parametrize(
    ("mode", "enabled"), [("reduce_frequency", True), ("custom", True), ("disable", False)]
)
def test_gc_modes(mode, enabled):
    before, frozen = gc.get_threshold(), gc.get_freeze_count()
    only(nn.Linear(1, 1), gc=True, gc_mode=mode, gc_gen0=1234)
    assert gc.get_threshold()[:2] == ((1234, 20) if enabled else before[:2])
    assert gc.isenabled() == enabled and gc.get_freeze_count() <= frozen
    hyperacc.undo()
    assert (gc.get_threshold(), gc.isenabled()) == (before, True)


def test_gc_monitor_counts_pauses_until_undo():
    only(nn.Linear(1, 1), gc=True, gc_monitor=True)
    gc.collect(), gc.collect()
    hyperacc.undo()
    counted = feature("gc")["collections"]
    gc.collect()
    assert feature("gc")["collections"] == counted >= 2
    assert feature("gc")["pause_seconds"] > 0


def test_gc_frees_the_former_stage_s_model_when_the_next_one_comes(monkeypatch):
    monkeypatch.setattr("hyperacc.passes.host.gc.gc", gc)
    former = only(nn.Linear(1, 1), gc=True)
    former.cycle = [former]
    reference = weakref.ref(former)
    step()
    gc.collect(1)  # moves it to the oldest generation
    del former
    assert reference() is not None
    only(nn.Linear(1, 1), gc=True)
    assert reference() is None


def test_thp_changes_the_host_only_when_on(host):
    switch = host({SWITCH: "always madvise [never]"}) / SWITCH
    only(nn.Linear(1, 1), thp="auto")
    assert (feature("thp")["status"], switch.read_text()) == ("skipped", "always madvise [never]")
    only(nn.Linear(1, 1), thp=True)
    assert switch.read_text() == "madvise"
    hyperacc.undo()
    assert switch.read_text() == "never"


def test_a_host_that_refuses_thp_costs_a_warning(host, monkeypatch, log):
    host({f"{SWITCH}/file": ""})  # a folder in its place, which not even root can write
    monkeypatch.setattr(heap, "huge_page_mode", lambda: "never")
    only(nn.Linear(1, 1), thp=True, strict=False)
    assert feature("thp")["status"] == "skipped"
    assert log[0].startswith("WARNING [thp] the host says `never`")


def test_the_kernel_sees_fewer_faults_and_huge_pages_and_gets_the_memory_back():
    code = """
        import json, re, resource, psutil, torch, hyperacc

        def faults():
            before = resource.getrusage(0).ru_minflt
            for _ in range(10):
                torch.ones(20_000_000)
            return resource.getrusage(0).ru_minflt - before

        stock = faults()
        model = hyperacc.optimize(torch.nn.Linear(1, 1), all=False, malloc=True, thp="auto")
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in range(4):
            faults(), optimizer.step()
        # At some step that depends on the heap's layout, glibc extends it once more.
        kept, resident = min(faults() for _ in range(3)), psutil.Process().memory_info().rss
        flags = re.findall(r"\\[heap\\].*?VmFlags:([^\\n]*)", open("/proc/self/smaps").read(), re.S)
        hyperacc.undo()
        freed = resident - psutil.Process().memory_info().rss
        print(json.dumps([stock, kept, freed, any("hg" in f for f in flags), hyperacc.report().irreversible]))
    """
    stock, kept, freed, advised, irreversible = json.loads(python(code).stdout)
    if heap.huge_page_mode() != "always":
        assert kept < stock / 4
    assert freed > 60e6
    assert advised == (heap.huge_page_mode() == "madvise")
    assert "thresholds stay fixed" in irreversible[0]


def container(used):
    group = "sys/fs/cgroup/job"
    return {
        "proc/self/cgroup": "0::/job/task",
        f"{group}/memory.max": str(GB),
        f"{group}/memory.current": str(int(used * GB)),
    }


def test_malloc_on_auto_needs_memory_to_spare(host):
    host(container(0.8))
    only(nn.Linear(1, 1), malloc="auto")
    assert feature("malloc")["status"] == "skipped"


def eventually(condition):
    """The thread of `malloc` acts in its own time."""
    return any(condition() or time.sleep(0.01) for _ in range(6000))


def test_malloc_is_taken_back_when_memory_runs_short(host):
    host(container(0.2))
    only(nn.Linear(1, 1), malloc="auto", strict=False)
    assert feature("malloc")["status"] == "applied"
    (host({"new": str(int(0.95 * GB))}) / "new").replace(limits.ROOT / "sys/fs/cgroup/job/memory.current")
    assert eventually(lambda: step() or feature("malloc")["status"] == "reverted")


@pytest.mark.parametrize(("free", "kept", "released"), [(0.8, 1250, 1350), (0.125, 1050, 1100)])
def test_malloc_gives_pages_back_at_its_bound_without_a_step(free, kept, released, host, monkeypatch):
    host(container(1 - free))
    readings, releases = iter([1000, 1000, 1000, 1100, kept, released, 900, kept]), []
    monkeypatch.setattr(heap, "resident", lambda: next(readings, 0) << 20)
    monkeypatch.setattr(heap, "allocated", lambda: None)
    monkeypatch.setattr(heap, "release_holes", lambda: releases.append(readings.__length_hint__()))
    only(nn.Linear(1, 1), malloc=True)
    assert eventually(lambda: not readings.__length_hint__())
    assert releases == [8, 6, 2]  # the first two tell what the job needs


def test_malloc_stops_giving_back_pages_that_every_step_touches(monkeypatch):
    memory = {"resident": 1000, "readings": 0}

    def resident():
        memory["readings"] += 1
        return memory["resident"] << 20

    def is_released(megabytes):
        memory.update(resident=megabytes, readings=0)
        assert eventually(lambda: memory["readings"] > 4)
        step()
        return memory["resident"] == 1000

    monkeypatch.setattr(heap, "resident", resident)
    monkeypatch.setattr(heap, "allocated", lambda: None)
    monkeypatch.setattr(heap, "release_holes", lambda: memory.update(resident=1000))
    monkeypatch.setattr(limits, "memory", lambda: (8 * GB, 6 * GB))
    only(nn.Linear(1, 1), malloc=True)
    peaks = [1000, 1400, 1400, 1100, 1400, 1400, 1400, 1450, 1550]
    assert [peak for peak in peaks if not is_released(peak)] == [1100, 1400, 1450]


def test_auto_keeps_the_largest_blocks_only_from_the_first_step_until_a_fork(host, monkeypatch):
    host(container(0.2))
    kept = []
    monkeypatch.setattr(heap, "keep_mapped", lambda largest: not kept.append(largest))
    only(nn.Linear(1, 1), malloc="auto")
    step(), step()
    assert kept == [False, True]
    list(torch.utils.data.DataLoader([0], num_workers=1))
    step(), step()
    assert kept == [False, True, False]


def test_a_forked_worker_neither_shares_nor_keeps_freed_memory():
    code = """
        import os, torch, hyperacc
        from hyperacc.hardware import heap
        from hyperacc.passes.host import malloc

        malloc._LEAST_SLACK = 1 << 30
        hyperacc.optimize(torch.nn.Linear(1, 1), all=False, malloc=True, thp="auto")
        start, pinned = heap.resident(), []
        for epoch in range(2):
            # The second tensor lies above the first, which so leaves a hole.
            pinned.append([torch.ones(25_000_000), torch.empty(25_000_000)][1])
            sizes = [heap.resident()]
            if not os.fork():
                sizes.append(heap.resident())
                torch.ones(20_000_000)
                print(*[(size - start) >> 20 for size in (*sizes, heap.resident())], flush=True)
                os._exit(0)
            os.wait()
    """
    epochs = [[*map(int, line.split())] for line in python(code).stdout.splitlines()]
    assert [(before > 80, max(in_worker) < 30) for before, *in_worker in epochs] == [(True, True)] * 2


def test_malloc_yields_to_the_users_tuning(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1")
    only(nn.Linear(1, 1), malloc="auto")
    assert "MALLOC_TRIM_THRESHOLD_" in feature("malloc")["reason"]


def test_cgroup_v1_and_v2_limits(host):
    host(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(2 * GB),
            "sys/fs/cgroup/memory/memory.usage_in_bytes": str(2 * GB),
            "sys/fs/cgroup/memory/memory.stat": f"cache 1\ntotal_inactive_file {GB // 2}",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "350000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        }
    )
    assert (limits.memory(), limits.cpu_quota()) == ((2 * GB, GB // 2), 3)
    host(
        container(0.25)
        | {"sys/fs/cgroup/job/task/cpu.max": "max 100000", "sys/fs/cgroup/job/cpu.max": "50000 100000"}
    )
    assert (limits.memory(), limits.cpu_quota()) == ((GB, GB * 3 // 4), 1)
