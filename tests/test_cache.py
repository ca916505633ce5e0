"""Timing decisions are remembered in `cache_dir`, and deterministic jobs need none."""

import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import hyperacc
from hyperacc import outcomes
from hyperacc.guard import cache, timing
from hyperacc.hardware import native, topology
from tests.helpers import feature, on_threads, ran

CPU = torch.device("cpu")


@pytest.fixture
def timings(monkeypatch):
    """One entry for each timing. Their verdicts alternate, as on a noisy host."""
    taken = []
    monkeypatch.setattr(timing, "time_share", lambda *_: taken.append(1) or (0.5, 2.0)[len(taken) % 2 == 0])
    return taken


def train(steps=3, resumed=None, **options):
    hyperacc.undo(), outcomes.begin()
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3), nn.Flatten(2)
    model = nn.Sequential(*layers, nn.Linear(1024, 128), nn.RMSNorm(128))
    x = torch.randn(4, 16, 36, 36)
    if resumed:
        model.load_state_dict(resumed)
    optimizer = torch.optim.SGD(hyperacc.optimize(model, log_level="ERROR", **options).parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()
    return model.state_dict()


def identical(first, second):
    return all(map(torch.equal, first.values(), second.values()))


def test_a_second_run_times_nothing_and_repeats_the_first_bit_for_bit(timings):
    first, count = train(), len(timings)
    assert identical(train(), first) and len(timings) == count > 3
    assert len(list(cache.default_folder().iterdir())) == count


def test_the_folder_can_be_chosen(timings, monkeypatch):
    train(1, cache_dir="ours")
    monkeypatch.setenv("HA_CACHE_DIR", "~/theirs")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    train(1)
    assert len(list(Path("ours").iterdir())) + len(list(Path("theirs").iterdir())) == len(timings) > 0
    assert not cache.default_folder().exists()


@pytest.mark.parametrize("damage", [b"", b"ye", b"\xff\xfe\x00"])
def test_a_damaged_cache_is_timed_again_and_mended(damage, timings):
    train(1)
    count = len(timings)
    for file in cache.default_folder().iterdir():
        file.write_bytes(damage)
    train(1), train(1)
    assert len(timings) == 2 * count


def test_a_cache_that_cannot_be_written_costs_only_time(timings, log):
    Path("file").touch()
    train(1, cache_dir="file/cache", strict=True)
    assert timings and ran("conv") and not any(line.startswith("WARNING") for line in log)


def test_ranks_that_decide_at_once_agree(tmp_path):
    shared, barrier, verdicts = cache.Cache(tmp_path / "shared"), threading.Barrier(8), []

    def rank(number):
        verdicts.append(shared.remembered("conv", "key", CPU, lambda: (barrier.wait(), number % 2 == 0)[1]))

    threads = [threading.Thread(target=rank, args=(number,)) for number in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(verdicts) == 8 and len(set(verdicts)) == len(list(shared.folder.iterdir())) == 1


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [
        (topology, "cpu_identity", lambda: "another host"),
        (native, "build", lambda: "another build"),
        (torch, "__version__", "0.1"),
        (cache, "__version__", "9.9"),
    ],
)
def test_a_verdict_holds_for_one_host_version_and_build(owner, name, other, tmp_path, monkeypatch):
    kept = cache.Cache(tmp_path / "cache")
    kept.put("conv", "key", CPU, True)
    assert kept.get("conv", "key", CPU) and on_threads(2, lambda: kept.get("conv", "key", CPU)) is None
    monkeypatch.setattr(owner, name, other)
    assert kept.get("conv", "key", CPU) is None


@pytest.mark.skipif(not native.is_tuned(), reason="without timing, only the tuned kernels are chosen")
def test_a_deterministic_job_gains_without_timing_and_resumes_bit_for_bit(timings):
    train(1)  # leaves verdicts, which must not count
    timings.clear()
    torch.use_deterministic_algorithms(True)
    whole = train(4)
    assert ran("conv") and ran("rmsnorm") and feature("channels_last")["calls"] and not timings
    assert identical(train(2, train(2, cache_dir="empty")), whole)
