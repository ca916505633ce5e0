"""Ascend, against a strict fake of torch_npu."""

import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch

import hyperacc
from hyperacc import engine
from hyperacc.diagnostics import memory
from hyperacc.hardware import hccl
from hyperacc.hardware.devices import adapter
from hyperacc.options import resolve
from hyperacc.passes import Job, Phase
from hyperacc.passes.host import collectives
from hyperacc.runtime import ranks
from tests import lightning_job
from tests.diagnostics import fake_npu
from tests.diagnostics.watching import watched_loop
from tests.helpers import feature

A2, A3 = "Ascend910B3", "Ascend910_9392"


@pytest.fixture
def ascend(monkeypatch):
    def install(soc=A2):
        fake = fake_npu.build(soc)
        monkeypatch.setitem(sys.modules, "torch_npu", fake)
        monkeypatch.setattr(torch, "npu", fake.npu, raising=False)
        monkeypatch.setattr(collectives, "_in_time", set())
        memory._observe.cache_clear()
        return fake.state

    return install


def variables():
    return {name[5:]: value for name, value in os.environ.items() if name.startswith("HCCL_")}


def apply(**options):
    engine.Engine(resolve({"all": False} | options)).run(Phase.PROCESS, engine.PROCESS, Job(adapter("npu")))
    return feature("collectives")


@pytest.mark.parametrize(
    ("soc", "preset", "expected"),
    [
        (A3, "training", ("1200", "AI_CPU", None, None)),
        (A3, "inference", (None, "AIV", "false", None)),
        (A3, "inference_split", (None, "AIV", "false", "1")),
        (A3, "rl", ("1200", "AI_CPU", "false", None)),
        (A2, "training", ("1200", "HOST", "false", None)),
        ("Ascend910B4-1", "inference", (None, "HOST", "false", None)),
        ("Ascend910B2C", "rl", ("1200", "HOST", "false", None)),
        ("Ascend910B", "training", (None,) * 4),
        ("Ascend950PR", "training", (None,) * 4),
    ],
)
def test_each_product_and_scenario(soc, preset, expected, ascend):
    ascend(soc)
    outcome = apply(collectives=True, comm={"preset": preset})
    names = ("CONNECT_TIMEOUT", "OP_EXPANSION_MODE", "DETERMINISTIC", "INTRA_ROCE_ENABLE")
    assert tuple(map(variables().get, names)) == expected
    assert outcome["status"] == ("applied" if any(expected) else "skipped")
    once = variables()
    assert (apply(collectives=True, comm={"preset": preset}), variables()) == (outcome, once)
    hyperacc.undo()
    assert not variables()


def test_the_product_is_found_without_torch_npu(host):
    card = "sys/bus/pci/devices/0000:c1:00.0"
    host({"dev/davinci_manager": "", f"{card}/vendor": "0x19e5\n", f"{card}/device": "0xd803\n"})
    assert hccl.product() == "A3"


def test_the_users_variables_win_and_are_checked(ascend, monkeypatch, log):
    ascend(A3)
    monkeypatch.setenv("HCCL_DETERMINISTIC", "strict")
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", "5000")  # more than AIV allows
    assert "strict (yours)" in apply(collectives=True, comm={"preset": "inference"})["reason"]
    assert variables() == {"DETERMINISTIC": "strict", "EXEC_TIMEOUT": "5000"}
    hyperacc.undo()
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "60")
    monkeypatch.setenv("HCCL_OP_EXPANSION_MODE", "HOST")
    apply(collectives="auto")
    assert "120 to 7200" in log[0] and "'HOST' on Atlas A3" in log[1]
    hyperacc.undo()
    with pytest.raises(hyperacc.ConfigError, match="HCCL_CONNECT_TIMEOUT cannot be '60'"):
        apply(collectives=True)


def test_coming_after_the_group_is_said(ascend, monkeypatch, log):
    ascend()
    monkeypatch.setattr(ranks, "has_group", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    assert apply(collectives=True)["status"] == "skipped"
    assert "Too late for HCCL_CONNECT_TIMEOUT" in log[0] and not variables()


def test_under_lightning_they_stand_before_the_group_and_go_with_the_run(ascend, log):
    class Watching(lightning_job.lightning.pytorch.strategies.SingleDeviceStrategy):
        def setup_environment(self):  # where Lightning makes the process group
            seen.update(os.environ)

    ascend()
    seen, before = {}, dict(os.environ)
    callback = hyperacc.HyperAccCallback(all=False, collectives=True, comm={"trace_buf_size": 9})
    lightning_job.fit(lightning_job.Module(), callback, strategy=Watching(), max_epochs=1)
    expected = {
        "HCCL_CONNECT_TIMEOUT": "1200",
        "HCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCH_HCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCH_HCCL_TRACE_BUFFER_SIZE": "9",
        "TORCH_HCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_HCCL_ENABLE_MONITORING": "1",
        "TORCH_HCCL_DEBUG_INFO_TEMP_FILE": str(Path("outputs/comm_traces/rank_").absolute()),
    }
    assert expected.items() <= seen.items()
    assert not [name for name in os.environ.keys() - before.keys() if "CCL" in name]
    assert any("1776 s" in line and "HCCL_EXEC_TIMEOUT" in line for line in log)


def test_options_for_one_group(ascend):
    ascend()
    options = hyperacc.hccl_options("aiv", hccl_buffer_size=200)
    assert options.hccl_config == {"hccl_op_expansion_mode": 3, "hccl_buffer_size": 200}
    assert hyperacc.hccl_options(2).hccl_config == {"hccl_op_expansion_mode": 2}
    for bad in (4, "vector", True):
        with pytest.raises(hyperacc.ConfigError, match="mode cannot be"):
            hyperacc.hccl_options(bad)


@pytest.fixture
def train_on_npu_5():
    def train(steps, **profiling):
        runner = engine.Engine(resolve({"all": False, "step_times": False, "profiling": profiling}))
        runner.start()
        runner.diagnostics.begin(Job(adapter("npu", 5)), runner.report)
        for _ in range(steps):
            optimizer.step()

    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.step()
    return train


@pytest.mark.parametrize("parse", [True, False])
def test_the_profiler_records_the_ranks_own_device(parse, ascend, train_on_npu_5, log):
    state, method = ascend(), multiprocessing.get_start_method(allow_none=True)
    window = {"profile_step_start": 10, "profile_step_end": 15}
    multiprocessing.set_start_method("spawn", force=True)
    try:
        train_on_npu_5(20, enable_profiling=True, enable_online_parse=parse, **window)
        assert multiprocessing.get_start_method() == "spawn"
    finally:
        multiprocessing.set_start_method(method, force=True)
    assert state.recorded == [(5, step) for step in range(10, 15)]
    assert state.target == Path("outputs/profile_traces/iteration_14/rank0_1_2_ascend_pt").absolute()
    assert (state.target / "ASCEND_PROFILER_OUTPUT").exists() == parse
    assert not [line for line in log if line.startswith("WARNING")]


def test_a_trace_that_comes_back_empty_is_said(ascend, train_on_npu_5, log):
    ascend().empty = True
    train_on_npu_5(10, enable_profiling=True)
    assert "is empty" in log[-1]


def test_the_allocators_history_and_its_observer(ascend, train_on_npu_5):
    state = ascend()
    train_on_npu_5(12, enable_memory_snapshot=True)
    [observer] = state.observers
    observer(5, 1 << 40, 0, 0)
    for folder in ("iteration_10", "iteration_13_exit"):
        path = Path("outputs/memory_snapshot", folder, "rank0_memory_snapshot.pickle")
        assert pickle.loads(path.read_bytes())["device_traces"] == [[100_000]]
    hyperacc.undo()
    observer(5, 1 << 40, 0, 0)
    assert (state.history, watched_loop()) == (None, None)
