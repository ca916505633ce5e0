"""Real processes, through every way in, on one rank and on two."""

import contextlib
import functools
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import ROOT, needs, run

JOB = ROOT / "tests/entry_points/job.py"
PYTHON = [sys.executable, JOB]
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port={port}", JOB]
RUN = ["hyperacc", "run", "--config", "options.yaml", "--"]
FLAGS = {"HA_USE_RMSNORM": "1", "HA_REPORT": "report.json"}
SECTION = "hyperacc:\n  rmsnorm: on\n  report: report.json\n"
two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


def launch(command, env=None):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    Path("options.yaml").write_text(SECTION)
    Path("one.yaml").write_text(f"distributed_type: 'NO'\nuse_cpu: true\n{SECTION}")
    # Accelerate starts one process for MULTI_CPU without MPI. This, with Accelerator(cpu=True), gives two.
    two = f"distributed_type: MULTI_GPU\nnum_processes: 2\nmain_process_port: {port}\n"
    Path("two.yaml").write_text(two + SECTION)
    variables = {"GLOO_SOCKET_IFNAME": "lo"} | (env or {})
    return run(*(str(word).replace("{port}", str(port)) for word in command), env=variables)


def rank(number):
    return json.loads(Path(f"rank{number}.json").read_text())


def features(number=0):
    return json.loads(Path(f"report.{number}.json" if number else "report.json").read_text())["features"]


@functools.cache
def stock(ranks):
    """Each rank's losses without hyperacc, and for one rank those of a resumed run."""
    folder, before = tempfile.mkdtemp(), os.getcwd()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        stack.callback(os.chdir, before)
        os.chdir(folder)
        launch([*(TORCHRUN if ranks == 2 else PYTHON), "plain"])
        assert not rank(0)["loaded"]
        losses = [rank(number)["losses"] for number in range(ranks)]
        if ranks == 1:
            launch([*PYTHON, "plain", "--resume"])
            losses.append(rank(0)["losses"])
        return [pytest.approx(each, rel=1e-4) for each in losses]


MARKS = {
    "run and auto, lightning": [pytest.mark.slow],
    "run, callback and strategy": [pytest.mark.slow],
    "run and plugin": [pytest.mark.slow],
    "ddp_spawn": [pytest.mark.slow],
    "strategy": [pytest.mark.slow],
    "lightning fsdp2": [pytest.mark.slow, needs("torch", "2.6")],
    "torchrun fsdp": [pytest.mark.slow],
    "torchrun fsdp2": [pytest.mark.slow, needs("torch", "2.6")],
}


def marked(ways):
    return [pytest.param(way, marks=MARKS.get(way, ())) for way in ways]


ONE_RANK = {
    "callback": ([*PYTHON, "lightning", "--add", "callback"], FLAGS),
    "plugin": ([*PYTHON, "accelerate", "--add", "plugin"], FLAGS),
    "accelerate launch": (["accelerate", "launch", "--config", "one.yaml", JOB, "accelerate"], {}),
    "run": ([*RUN, *PYTHON, "plain"], {}),
    "auto, late": ([*PYTHON, "plain", "--add", "late"], FLAGS | {"HA_USE_ALL": "1"}),
    "run and auto, lightning": ([*RUN, *PYTHON, "lightning", "--add", "auto"], {}),
    "run, callback and strategy": (
        [*RUN, *PYTHON, "lightning", "--add", "callback", "--strategy=hyperacc"],
        {},
    ),
    "run and plugin": ([*RUN, *PYTHON, "accelerate", "--add", "plugin", "auto"], {}),
}


@pytest.mark.parametrize("way", marked(ONE_RANK))
def test_each_way_in_trains_like_stock_applies_everything_once_and_resumes_without_us(way):
    command, env = ONE_RANK[way]
    done = launch(command, env)
    assert rank(0)["losses"] == stock(1)[0]
    found = features()
    assert (found["rmsnorm"]["backend"], found["rmsnorm"]["calls"]) == ("cpu", 8)
    assert found["channels_last"]["calls"] == 16
    assert found["optimizer"]["calls"] in (7, 8)  # the shim meets an optimizer inside its first step
    assert found["gc"]["status"] == "applied"
    assert done.stderr.count("HyperAcc report") == 1
    if way in ("callback", "accelerate launch", "run"):
        style = command[command.index(JOB) + 1]
        launch([*PYTHON, style, "--resume"])
        assert not rank(0)["loaded"]
        assert rank(0)["losses"] == stock(1)[1]


LIGHTNING = [*PYTHON, "lightning", "--devices=2"]
TWO_RANKS = {
    "ddp": ([*LIGHTNING, "--strategy=ddp", "--add", "callback"], FLAGS),
    "ddp_spawn": ([*LIGHTNING, "--strategy=ddp_spawn", "--add", "callback"], FLAGS),
    "strategy": ([*LIGHTNING, "--strategy=hyperacc"], FLAGS),
    "lightning fsdp2": ([*LIGHTNING, "--strategy=fsdp2", "--add", "callback"], FLAGS),
    "accelerate": (["accelerate", "launch", "--config=two.yaml", JOB, "accelerate"], {}),
    "torchrun": ([*RUN, *TORCHRUN, "plain"], {}),
    "torchrun fsdp": ([*RUN, *TORCHRUN, "plain", "--strategy=fsdp"], {}),
    "torchrun fsdp2": ([*RUN, *TORCHRUN, "plain", "--strategy=fsdp2"], {}),
}


@two_cpus
@pytest.mark.parametrize("way", marked(TWO_RANKS))
def test_two_ranks_match_stock_on_disjoint_cpus(way):
    launch(*TWO_RANKS[way])
    for number in range(2):
        assert rank(number)["losses"] == stock(2)[number]
        assert (features(number)["rmsnorm"]["backend"], features(number)["rmsnorm"]["calls"]) == ("cpu", 4)
    if features()["numabind"]["status"] == "applied":
        assert not set(rank(0)["cpus"]) & set(rank(1)["cpus"])
    else:
        assert "would share 1 cores" in features()["numabind"]["reason"]  # two CPUs of one core


def test_a_fallback_on_one_rank_does_not_hang_the_other():
    launch([*TORCHRUN, "plain", "--add", "auto", "--break-rank=1"], FLAGS)
    assert [features(number)["rmsnorm"]["status"] for number in range(2)] == ["applied", "reverted"]
    assert [rank(number)["losses"] for number in range(2)] == stock(2)


@needs("torch", "2.5")
def test_a_replicated_weight_on_sequence_sharded_input():
    Path("script.py").write_text(
        """
import torch, hyperacc
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from tests import clean_exit
from tests.helpers import close, feature, randomized, with_twin

mesh = torch.distributed.init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model, stock = with_twin(randomized(torch.nn.RMSNorm(8)), rmsnorm=True)
parallelize_module(model, mesh, SequenceParallel())
x = torch.randn(2, 6, 8)
y = model(distribute_tensor(x, mesh, [Shard(1)]))
assert y.placements == (Shard(1),)
y.full_tensor().square().sum().backward(), stock(x).square().sum().backward()
close(y.full_tensor(), stock(x)), close(model.weight.grad.full_tensor(), stock.weight.grad)
print(feature("rmsnorm")["reason"])
clean_exit.let_gloo_finish()
torch.distributed.destroy_process_group()
"""
    )
    assert launch([*TORCHRUN[:-1], "script.py"]).stdout.count("take the original path") == 2
