import json
import os
import types
from pathlib import Path

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperacc.hardware import topology
from hyperacc.hardware.affinity import plan
from hyperacc.hardware.devices import adapter
from hyperacc.hardware.topology import Unsure, format_cpus, parse_cpus
from hyperacc.passes import Job
from hyperacc.passes.host.numabind import device_indices
from hyperacc.runtime.ranks import Ranks
from tests.helpers import DATA, python

#: Two sockets of eight cores with SMT, and four devices.
SMALL = {
    "vendor": "nvidia",
    "smt_sibling_offset": 16,
    "node_cpus": {"0": "0-7,16-23", "1": "8-15,24-31"},
    "device_node": [0, 0, 1, 1],
}
MACHINES = [SMALL | {"id": vendor, "vendor": vendor} for vendor in ("nvidia", "amd", "ascend")]
MACHINES += json.loads((DATA / "topologies.json").read_text())["machines"]
EVERY_CPU = frozenset(range(32))


def fake_nvml(monkeypatch, count, models):
    def by_uuid(uuid):
        if not uuid.startswith("MIG-of-"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return ("slice", int(uuid[7:]))

    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: count,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetHandleByUUID": by_uuid,
        "DeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: handle[1],
        "DeviceGetName": lambda index: f"model {index % models}",
        "DeviceGetUUID": lambda index: f"GPU-{index}abc-def",
        "DeviceGetPciInfo": lambda index: types.SimpleNamespace(busId=f"00000000:{0xA0 + index:02X}:00.0"),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)


def fake_npu_smi(monkeypatch, near):
    # Card numbers start at 1 here, so that they differ from the logical ids.
    chips = "".join(f"{i + 1}   0   {i}   Ascend 910B3\n{i + 1}   1   -   Mcu\n" for i in range(len(near)))
    rows = "".join(f"NPU{i + 1}   X   HCCS   {cpus}\n" for i, cpus in enumerate(near))
    Path("info-m").write_text("\tNPU ID   Chip ID   Chip Logic ID   Chip Name\n" + chips)
    Path("info-t").write_text("   NPU1   NPU2   CPU Affinity\n" + rows + "\nLegend:\n  X = Self\n")
    Path("npu-smi").write_text('#!/bin/sh\ncat "$1$2"\n')
    Path("npu-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def build(host, monkeypatch):
    for name in [name for name in os.environ if "VISIBLE_DEVICES" in name or name == "CUDA_DEVICE_ORDER"]:
        monkeypatch.delenv(name)

    def make(machine, models=1):
        files, offset, nodes = {}, machine["smt_sibling_offset"], machine["device_node"]
        for node, cpus in machine["node_cpus"].items():
            files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
            for cpu in parse_cpus(cpus) if offset else ():
                siblings = f"{cpu % offset},{cpu % offset + offset}"
                files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        for index, node in enumerate(nodes):
            files[f"sys/bus/pci/devices/0000:{0xA0 + index:02x}:00.0/numa_node"] = str(node)
            if machine["vendor"] in ("amd", "hygon"):
                properties = (
                    f"simd_count 440\nlocation_id {(0xA0 + index) << 8 | 1}\ndomain 0\nunique_id {index + 10}"
                )
                files[f"sys/class/kfd/kfd/topology/nodes/{index + 8}/properties"] = properties
                files["sys/class/kfd/kfd/topology/nodes/0/properties"] = "simd_count 0"
        host(files)
        if machine["vendor"] == "ascend":
            fake_npu_smi(monkeypatch, [machine["node_cpus"][str(node)] for node in nodes])
            return "npu"
        fake_nvml(monkeypatch, len(nodes), models)
        return "cuda"

    return make


@given(st.frozensets(st.integers(0, 300)))
def test_cpu_lists_round_trip(cpus):
    assert parse_cpus(format_cpus(cpus)) == cpus


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine["id"])
def test_each_rank_gets_whole_cores_of_its_own_on_its_node(machine, build):
    kind, offset = build(machine), machine["smt_sibling_offset"]
    nodes = [parse_cpus(machine["node_cpus"][str(node)]) for node in machine["device_node"]]
    reserved = {core + half for core in machine.get("reserved_cores", []) for half in (0, offset)}
    allowed = frozenset().union(*map(parse_cpus, machine["node_cpus"].values())) - reserved
    shares = plan(kind, range(len(nodes)), allowed)
    assert (
        sum(map(len, shares)) == len(frozenset().union(*shares)) == len(frozenset().union(*nodes) & allowed)
    )
    for share, node in zip(shares, nodes, strict=True):
        assert share <= node & allowed
        assert len(share) == len(node & allowed) // nodes.count(node)
        assert not offset or all((cpu + offset) % (2 * offset) in share for cpu in share)
    assert plan(kind, [1], allowed) == [nodes[1] & allowed]


@pytest.mark.parametrize(
    ("vendor", "variables", "nodes"),
    [
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "3,0"}, [1, 0]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "GPU-2ab, GPU-1abc-def"}, [1, 0]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "MIG-of-3,MIG-of-0"}, [1, 0]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "3,9,0"}, "sees 1 devices"),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "3,3"}, "sees 0 devices"),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "MIG-unknown"}, "NVML cannot place"),
        (
            "amd",
            {"ROCR_VISIBLE_DEVICES": "1,2,3", "HIP_VISIBLE_DEVICES": "1,0", "CUDA_VISIBLE_DEVICES": "0,1"},
            [1, 0],
        ),
        ("amd", {"CUDA_VISIBLE_DEVICES": "2,0"}, [1, 0]),
        ("amd", {"ROCR_VISIBLE_DEVICES": "GPU-000000000000000d,0"}, [1, 0]),
        ("ascend", {"ASCEND_RT_VISIBLE_DEVICES": "1,2"}, [0, 1]),
    ],
)
def test_visibility_variables(vendor, variables, nodes, build, monkeypatch):
    kind = build(SMALL | {"vendor": vendor})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if isinstance(nodes, str):
        with pytest.raises(Unsure, match=nodes):
            plan(kind, range(2), EVERY_CPU)
    else:
        assert plan(kind, range(2), EVERY_CPU) == [topology.nodes()[node] for node in nodes]


def test_mixed_gpu_models_need_pci_order(build, monkeypatch):
    build(SMALL, models=2)
    with pytest.raises(Unsure, match="PCI_BUS_ID"):
        plan("cuda", [0], EVERY_CPU)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert plan("cuda", [0], EVERY_CPU) == [topology.nodes()[0]]


@pytest.mark.parametrize(
    ("change", "allowed", "reason"),
    [
        ({"node_cpus": {"0": "", "1": "0-31"}}, EVERY_CPU, "no CPU on the NUMA node"),
        ({"device_node": [-1]}, EVERY_CPU, "names no NUMA node"),
        ({}, frozenset({8, 9}), "no CPU on the NUMA node"),
    ],
)
def test_restricted_cpus_skip(change, allowed, reason, build):
    build(SMALL | change)
    with pytest.raises(Unsure, match=reason):
        plan("cuda", [0], allowed)


def test_an_overlap_is_bound_and_cpu_ranks_split_the_cores(build):
    build(SMALL)
    assert plan("cuda", [0], frozenset({6, 7, 8, 9})) == [{6, 7}]
    assert plan("cpu", range(2), EVERY_CPU) == list(topology.nodes().values())
    with pytest.raises(Unsure, match="2 ranks would share 1 cores"):
        plan("cpu", range(2), frozenset({0, 16}))


def test_which_device_each_rank_uses(build, monkeypatch):
    build(SMALL)
    assert device_indices(Job(adapter("cuda", 1), ranks=Ranks(9, 16, 1, None)), "cuda") == [0, 1, 2, 3]
    assert device_indices(Job(adapter("cuda", 3), (2, 3), Ranks(1, 2, 1, 2)), "cuda") == [2, 3]
    assert device_indices(Job(adapter("cuda", 2), ranks=Ranks()), "cuda") == [2]
    for job in (
        Job(adapter("cuda", 0), ranks=Ranks(1, 2, 1, 2)),
        Job(adapter("cpu"), ranks=Ranks(1, 4, 1, None)),
    ):
        with pytest.raises(Unsure, match="not known"):
            device_indices(job, job.device.kind)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert device_indices(job, "cpu") == [0, 1, 2, 3]


@pytest.mark.skipif(len(topology.cores(frozenset(os.sched_getaffinity(0)))) < 2, reason="needs two cores")
def test_real_threads_workers_and_a_rank_started_by_a_bound_rank():
    code = """
        import json, os, subprocess, sys, threading, time, torch, hyperacc

        def masks():
            return {tuple(sorted(os.sched_getaffinity(int(t)))) for t in os.listdir("/proc/self/task")}

        def mask_of_worker(_):
            return tuple(sorted(os.sched_getaffinity(0)))

        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        settings = {"num_workers": 1, "persistent_workers": True, "collate_fn": mask_of_worker}
        loader = torch.utils.data.DataLoader([0], **settings)
        before, _ = masks(), list(loader)
        hyperacc.optimize(torch.nn.Linear(1, 1), all=False, numabind=True, strict=True)
        (mine,) = masks() | set(loader)
        threads = torch.get_num_threads()
        child = "import hyperacc.auto, os; print(sorted(os.sched_getaffinity(0)))"
        flags = {"LOCAL_RANK": "1", "HA_USE_NUMABIND": "1"}
        other = json.loads(subprocess.check_output([sys.executable, "-c", child], env=os.environ | flags))
        hyperacc.undo()
        print(json.dumps([mine, other, threads, masks() == before]))
    """
    variables = {
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": None,
        "CUDA_VISIBLE_DEVICES": "",
    }
    mine, other, threads, restored = json.loads(python(code, env=variables).stdout)
    assert sorted(mine + other) == sorted(os.sched_getaffinity(0))
    assert threads <= len(mine)
    assert restored


def test_it_yields_to_another_binder(monkeypatch):
    from tests.helpers import Mixed, feature, only

    monkeypatch.setenv("ACCELERATE_CPU_AFFINITY", "1")
    only(Mixed(), numabind="auto")
    assert feature("numabind")["reason"] == "ACCELERATE_CPU_AFFINITY already binds CPUs"
