"""Traces and memory snapshots on the CPU."""

import errno
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.cuda import _memory_viz
from torch.utils.data import DataLoader

import hyperacc
from hyperacc import ConfigError
from tests import lightning_job
from tests.helpers import python

TRACE, SNAPSHOT = {"enable_profiling": True}, {"enable_memory_snapshot": True}


class Numbered(nn.Linear):
    """Leaves its step's number in a trace, and can fail to allocate."""

    def __init__(self, fails_in=None):
        super().__init__(64, 64)
        self.calls, self.fails_in = 0, fails_in

    def forward(self, x, labels=None):
        self.calls += 1
        with torch.profiler.record_function(f"call {self.calls}"):
            if self.calls == self.fails_in:
                torch.empty(2**60, dtype=torch.uint8)
            y = super().forward(x)
            return y if labels is None else {"loss": y.sum()}


def plain(steps, model=None, **profiling):
    model = hyperacc.optimize(model or Numbered(), all=False, profiling=profiling)
    optimizer = torch.optim.SGD(model.parameters())
    for x in DataLoader(torch.ones(steps, 64)):
        model(x).sum().backward()
        optimizer.step()
    hyperacc.undo()


def lightning(steps, model=None, **profiling):
    callback = hyperacc.HyperAccCallback(all=False, profiling=profiling)
    module = lightning_job.Module(lambda: model or Numbered())
    lightning_job.trainer(callback, max_epochs=1).fit(module, DataLoader([(torch.ones(64), 0)] * steps))


def transformers_trainer(steps, model=None, **profiling):
    import transformers

    hyperacc.HyperAccPlugin(all=False, profiling=profiling).install()
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    settings = transformers.TrainingArguments("run", max_steps=steps, **quiet)
    rows = [{"x": torch.ones(64), "labels": 0}] * 64
    try:
        transformers.Trainer(model or Numbered(), settings, train_dataset=rows).train()
    finally:
        hyperacc.undo()


every_way = pytest.mark.parametrize("train", [plain, lightning, transformers_trainer])


def traces():
    found = {}
    for path in Path("outputs/profile_traces").glob("*/rank0_trace.json"):
        names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
        calls = sorted(int(name[5:]) for name in names if re.fullmatch(r"call \d+", name))
        assert sum(name.startswith("Optimizer.step#") for name in names) == len(calls)
        assert all(f"ProfilerStep#{call}" in names for call in calls)
        found[int(path.parent.name.removeprefix("iteration_"))] = calls
    return found


def snapshots():
    paths = Path("outputs/memory_snapshot").glob("*/rank0_memory_snapshot.pickle")
    return {path.parent.name.removeprefix("iteration_"): pickle.loads(path.read_bytes()) for path in paths}


@every_way
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"profile_step_start": 3, "profile_step_end": 6}, {5: [3, 4, 5]}),
        ({"profile_step_start": 1, "profiler_active": 2}, {2: [1, 2]}),
        ({"profile_freq": 4, "profiler_warmup": 1, "profiler_active": 2}, {4: [3, 4], 8: [7, 8]}),
    ],
)
def test_a_trace_holds_exactly_the_steps_asked_for(train, settings, expected):
    train(10, **TRACE, **settings)
    assert traces() == expected


def test_windows_back_to_back_and_one_that_the_run_cuts_short():
    plain(5, **TRACE, profile_freq=2, profiler_warmup=0, profiler_active=2)
    assert traces() == {2: [1, 2], 4: [3, 4], 6: [5]}


def test_lightning_counts_on_from_a_checkpoint():
    first = lightning_job.trainer(max_epochs=1)
    first.fit(lightning_job.Module(), lightning_job.loader())
    first.save_checkpoint("4.ckpt")
    callback = hyperacc.HyperAccCallback(profiling=TRACE | {"profile_step_start": 6})
    lightning_job.fit(lightning_job.Module(), callback, ckpt_path="4.ckpt")
    text = Path("outputs/profile_traces/iteration_6/rank0_trace.json").read_text()
    assert re.findall(r"ProfilerStep#\d+", text) == ["ProfilerStep#6"]


@pytest.mark.parametrize("on", [True, False])
def test_the_flags_reach_the_trace(on):
    flags = dict.fromkeys(("profile_record_shapes", "profile_with_memory", "profile_with_stack"), on)
    plain(2, **TRACE, **flags, profile_step_start=2)
    text = next(Path().rglob("*trace.json")).read_text()
    assert [word in text for word in ("Input Dims", "[memory]", "python_function")] == [on] * 3


def test_what_cannot_work_is_refused_before_training(log):
    model = Numbered()
    with pytest.raises(ConfigError, match="names rank 1, but the job's ranks are 0 to 0"):
        lightning(3, model, **TRACE, profile_ranks=[0, 1])
    with pytest.raises(ConfigError, match="only 3 steps"):
        lightning(3, model, **TRACE, profile_step_start=4)
    Path("file").touch()
    for asked in ({"profiling": TRACE}, {"profiling": SNAPSHOT}, {"comm": {"trace_buf_size": 1}}):
        with pytest.raises(ConfigError, match=r"Cannot write to .*file"):
            hyperacc.optimize(model, job={"dump_folder": "file"}, **asked)
    assert model.calls == 0
    plain(3, **TRACE, profile_step_start=5)
    assert "before any traced step" in log[-1]


def test_a_full_disk_costs_files_and_warnings(monkeypatch, log):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(
        torch.profiler.profile, "export_chrome_trace", lambda _, to: Path(to).write_text("{[")
    )
    monkeypatch.setattr(Path, "write_bytes", no_space)
    plain(9, model := Numbered(), **TRACE, **SNAPSHOT, profile_freq=4)
    assert (model.calls, sum("Could not write" in line for line in log)) == (9, 4)
    assert not [path for path in Path("outputs").rglob("*") if path.is_file()]


def test_an_empty_trace_and_another_profiler_are_said(monkeypatch, log):
    with torch.profiler.profile() as theirs:
        plain(2, **TRACE, profile_step_start=2)
    assert any("another profiler" in line for line in log)
    assert "call 2" in [event.name for event in theirs.events()]
    monkeypatch.setattr(
        torch.profiler.profile, "export_chrome_trace", lambda _, to: Path(to).write_text("{}")
    )
    plain(2, **TRACE, profile_step_start=2)
    assert any("is empty" in line for line in log)


@pytest.mark.parametrize("also", [{}, TRACE | {"profiler_warmup": 1}])
def test_periodic_snapshots_are_bounded_and_hold_only_real_tensors(also):
    plain(7, **SNAPSHOT, **also, profile_freq=2, memory_snapshots_kept=2, memory_max_entries=9)
    assert sorted(path.name for path in Path("outputs/memory_snapshot").iterdir()) == [
        "iteration_4",
        "iteration_6",
    ]
    snapshot = snapshots()["6"]
    [events] = snapshot["device_traces"]
    assert len(events) == 9 and any(event["action"] == "free_completed" for event in events)
    weight_and_gradient = 2 * 64 * 64 * 4
    assert 1 <= sum(segment["total_size"] for segment in snapshot["segments"]) / weight_and_gradient < 1.1
    assert "total_allocated" in _memory_viz.segsum(snapshot) and _memory_viz.trace_plot(snapshot)
    assert not also or traces() == {2: [2], 4: [4], 6: [6]}


#: torch's stack tracer keeps what it learns at its first start, so these tests need a fresh process.
FIRST_PROFILE = """
import hyperacc.auto, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())

def train():
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
"""


def test_a_snapshot_can_be_the_first_profile_of_a_process():
    flags = {"HA_USE_OPTIMIZER": "1", "HA_PROFILING_ENABLE_MEMORY_SNAPSHOT": "1"}
    python(FIRST_PROFILE + "train()", env=flags | {"HA_PROFILING_PROFILE_FREQ": "2"})
    assert snapshots()["2"]["hyperacc"]["covers"] == "tensors of the profiled steps"


def modules_named_by_own_profiler(before=""):
    code = "with torch.profiler.profile(with_stack=True) as own: train()\nown.export_chrome_trace('own.json')"
    python(FIRST_PROFILE + before + code, env={"HA_USE_OPTIMIZER": "1"})
    return Path("own.json").read_bytes().count(b"nn.Module: Linear")


def test_a_scripts_own_profiler_records_stacks_while_we_look_for_the_model():
    assert modules_named_by_own_profiler() == 3


def test_so_does_a_profiler_whose_start_we_do_not_see():
    unwrapped = "torch.autograd.profiler._enable_profiler = torch.autograd._enable_profiler\n"
    assert modules_named_by_own_profiler(unwrapped) >= 1


@every_way
def test_a_real_failed_allocation_leaves_a_snapshot_and_the_error(train):
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        train(5, model := Numbered(fails_in=3), **SNAPSHOT)
    snapshot = snapshots()["3_exit"]
    failure = snapshot["device_traces"][0][-1]
    assert (failure["action"], failure["size"], failure["frames"][0]["name"]) == ("oom", 2**60, "forward")
    assert model.weight.data_ptr() in [segment["address"] for segment in snapshot["segments"]]
    assert "total_allocated" in _memory_viz.segsum(snapshot)
