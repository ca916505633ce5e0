"""Real Gloo jobs that hang, die or wait, each through another way in."""

import json
import re
import socket
import sys
from pathlib import Path

import pytest
import torch

from hyperacc.cli import main
from tests.helpers import ROOT, run, slow

JOB = ROOT / "tests/diagnostics/job.py"
COMM = "comm: {train_timeout_seconds: 2, init_timeout_seconds: 100}"
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port={port}", JOB]
RUN = ["hyperacc", "run", "--config", "options.yaml", "--"]
needs_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="this torch does not record Gloo"
)


def launch(command, options, **env):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    section = f"hyperacc: {{all: off, {options}}}\n"
    Path("options.yaml").write_text(section)
    two = f"distributed_type: MULTI_GPU\nnum_processes: 2\nmain_process_port: {port}\n"
    Path("two.yaml").write_text(two + section)
    words = [str(word).replace("{port}", str(port)) for word in command]
    return run(*words, env={"GLOO_SOCKET_IFNAME": "lo"} | env, check=False, timeout=120)


def line_of(comment):
    lines = JOB.read_text().splitlines()
    return f"job.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))} "


@needs_recorder
@pytest.mark.parametrize(
    ("style", "fault"),
    [
        slow("accelerate", "sleep"),
        slow("accelerate", "skip"),
        slow("accelerate", "kill"),
        slow("lightning", "sleep"),
        ("lightning", "skip"),
        slow("lightning", "kill"),
    ],
)
def test_trace_names_the_rank(style, fault, capsys):
    if style == "accelerate":
        done = launch(["accelerate", "launch", "--config", "two.yaml", JOB, style, fault], COMM)
    else:
        strategy = {"sleep": "ddp_fork", "skip": "hyperacc", "kill": "ddp"}[fault]
        flag = {} if fault == "skip" else {"HA_USE_LIGHTNING": "1"}
        done = launch([sys.executable, JOB, style, fault, strategy], COMM, HA_CONFIG="options.yaml", **flag)
    assert done.returncode != 0 and "Too late" not in done.stderr
    assert main(["trace", "outputs/comm_traces"]) == 0, done.stderr
    said = capsys.readouterr().out
    print(said, file=sys.stderr)
    heads = {"sleep": "did not join all_reduce", "skip": "skipped all_reduce", "kill": "left no usable dump"}
    assert said.startswith(f"Rank 1 {heads[fault]}"), done.stderr[-3000:]
    assert line_of("metric") in said and len(said.splitlines()) <= 6
    if fault == "sleep":
        assert line_of("asleep") in said
        assert "time.sleep(8)" in Path("outputs/comm_traces/stacks.1.txt").read_text()
    if (style, fault) == ("accelerate", "sleep"):
        theirs = run("torchfrtrace", "outputs/comm_traces", "-p", "rank_")
        assert re.search(r"(?i)missing ranks: \{1\}", theirs.stdout + theirs.stderr)


@pytest.mark.slow
@needs_recorder
def test_a_rank_that_lightning_kills_dumps_first():
    command = [sys.executable, JOB, "lightning", "kill unnoticed", "ddp"]
    done = launch(command, "comm: {trace_buf_size: 100}", HA_CONFIG="options.yaml", HA_USE_LIGHTNING="1")
    stacks = Path("outputs/comm_traces/stacks.0.txt").read_text()
    assert done.returncode == -9 and "outlived another rank" in stacks and "# unaware" in stacks


def test_a_straggler_is_named_and_only_the_chosen_rank_is_profiled():
    window = "enable_profiling: on, profile_ranks: [1], profile_step_start: 11, profile_step_end: 13"
    done = launch([*RUN, *TORCHRUN, "plain", "slow"], f"report: r.json, profiling: {{{window}}}")
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(Path(name).read_text())["steps"] for name in ("r.json", "r.1.json"))
    assert (first["straggler"], second["straggler"], second["bottleneck"]) == (1, 1, "data"), (first, second)
    [trace] = Path("outputs").rglob("*.json")
    assert trace == Path("outputs/profile_traces/iteration_12/rank1_trace.json")
    assert set(re.findall(r"ProfilerStep#(\d+)", trace.read_text())) == {"11", "12"}
