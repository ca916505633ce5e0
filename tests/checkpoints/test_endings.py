"""Real processes that end while a checkpoint is being written, and jobs of two ranks."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, run, slow

JOB = ROOT / "tests/checkpoints/job.py"
NAMES = {"lightning": "step={}.ckpt", "trainer": "checkpoint-{}"}
frameworks = pytest.mark.parametrize("framework", ["lightning", slow("trainer")])


def job(*arguments):
    return run(sys.executable, JOB, *arguments, check=False)


def checkpoints():
    found = (path for name in NAMES.values() for path in Path("out").glob(name.format("*")))
    return [str(path.relative_to("out")) for path in found]


def after(step, framework):
    return [NAMES[framework].format(step)]


def weights_after_three_steps():
    torch.manual_seed(0)
    data, model = torch.randn(3, 4, 8), torch.nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in data:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model.weight.double().sum().item()


@frameworks
def test_a_killed_job_resumes_from_the_checkpoint_before(framework):
    assert job(framework, "SIGKILL").returncode == -signal.SIGKILL
    assert checkpoints() == after(1, framework) and list(Path("out").glob(".hyperacc-partial-*"))
    resumed = job(framework)
    weights, saves = resumed.stdout.split("weights ")[1].split()
    kept = after(1, framework) if framework == "lightning" else []  # it never deletes what it resumed from
    assert (saves, sorted(checkpoints())) == ("2", kept + after(3, framework)), resumed.stderr
    assert not list(Path("out").glob(".*"))
    if framework == "trainer":  # which shuffles, clips and has a schedule
        os.rename("out", "resumed")
        assert weights == job(framework, "stock").stdout.split("weights ")[1].split()[0]
    else:
        assert float(weights) == pytest.approx(weights_after_three_steps(), abs=1e-7)


@pytest.mark.parametrize("framework", [slow("lightning"), "trainer"])
def test_sigterm_waits_for_the_write(framework):
    done = job(framework, "SIGTERM")
    assert done.returncode == -signal.SIGTERM or framework == "lightning", done.stderr
    assert "weights" not in done.stdout and not list(Path("out").glob(".*"))
    assert checkpoints() in (after(2, framework), after(3, framework))


@frameworks
def test_two_ranks(framework):
    launcher = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = run(*launcher, JOB, framework, "ranks", env={"GLOO_SOCKET_IFNAME": "lo"})
    saves = sorted(re.findall(r"weights \S+ (\d)", done.stdout))
    assert saves == ["0", "3"] and not list(Path().rglob(".hyperacc*"))
    if framework == "lightning":
        assert checkpoints() == ["step=3-rank=0.ckpt"]
    else:
        assert checkpoints() == ["checkpoint-3"] and len(list(Path("out").rglob("rng_state_[01].pth"))) == 2
