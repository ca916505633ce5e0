"""`hyperacc verify` on real jobs that log, validate and save."""

import os
import sys
from pathlib import Path

import pytest

from hyperacc.tools.harness import sandbox
from tests.helpers import ROOT, slow
from tests.tuning.hosts import refuse_namespaces, sandbox_or_skip
from tests.verify.test_command import verify

JOB = [sys.executable, ROOT / "tests/verify/job.py"]
ONLY_GC = "all: off, lightning: auto, accelerate: auto, gc: on"
IN_BACKGROUND = "async_checkpoint: on"


def words(value):
    return " ".join(value) if isinstance(value, list) else ""


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (["lightning", "two epochs"], IN_BACKGROUND),
        slow(["pytorch_lightning"], "version: 1"),
        slow(["lightning", "ranks", "bf16"], "version: 1"),
        slow(["accelerate"], "version: 1"),
        slow(["accelerate", "tracker"], "log_metrics: true"),
        slow(["trainer"], "version: 1"),
        slow(["trainer"], IN_BACKGROUND),
    ],
    ids=words,
)
def test_an_honest_job_is_the_same_to_its_end_and_leaves_no_file(job, options):
    status, printed, result = verify(*JOB, *job, options=options)
    assert (status, result["not_compared"], result["starts"]) == (0, {}, 3), printed
    assert result["quantities"]["checkpoints"]["compared"] >= 5 * 4  # each weight, and Adam's three for it
    assert ("async_checkpoint" in result["acted"]) == (options == IN_BACKGROUND)
    assert result["differs_between_stock_runs"] == ([] if "trainer" in job else ["pid"])
    assert sorted(path.name for path in Path().iterdir()) == ["options.yaml", "result.json"]


@pytest.mark.parametrize(
    ("job", "quantity", "name", "step"),
    [
        (["plain", "bad state"], "checkpoints", "optimizer.state.0.exp_avg", 8),
        slow(["lightning", "bad figure"], "logged figures", "timestep_loss", 1),
        slow(["lightning", "extra figure"], "logged figures", "extra", 1),
        slow(["lightning", "bad state"], "checkpoints", "optimizer_states.0.state.0.exp_avg", 8),
        slow(["pytorch_lightning", "bad validation"], "validation", "accuracy", 8),
        slow(["accelerate", "bad figure"], "logged figures", "timestep_loss", 1),
        slow(["accelerate", "bad validation"], "validation", "eval/loss", 8),
        slow(["trainer", "bad validation"], "validation", "eval_accuracy", 8),
        slow(["trainer", "bad state"], "checkpoints", "state.0.exp_avg", 3),
    ],
    ids=words,
)
def test_the_first_output_that_differs_is_named(job, quantity, name, step):
    status, printed, result = verify(*JOB, *job, options=ONLY_GC)
    assert (status, result["culprits"]) == (1, ["gc"]), printed
    assert result["first_difference"] == {"quantity": quantity, "name": name, "step": step, "rank": 0}
    assert name in printed


@pytest.mark.slow
def test_a_background_write_from_live_tensors_is_found():
    status, printed, result = verify(*JOB, "trainer", "no copy", options=f"all: off, {IN_BACKGROUND}")
    assert (status, result["culprits"]) == (1, ["async_checkpoint"]), printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "steps", "missing", "reason"),
    [
        (["lightning"], 6, ["validation", "checkpoints"], "the job saved none in the first 6 steps"),
        (["trainer"], 8, ["validation"], "They need --steps above 8"),
        (["trainer"], None, ["validation"], "They need --steps above 8"),  # they might publish the model
        (["lightning", "remote"], 12, ["checkpoints"], "trials do not save to a URL"),
        (["lightning", "full disk"], 12, ["checkpoints"], "No space left on device"),
        (["lightning", "reads its log"], 12, [], "lines after training, stock crashed (FileNotFoundError"),
    ],
    ids=words,
)
def test_what_was_not_compared_is_said(job, steps, missing, reason):
    status, printed, result = verify(*JOB, *job, steps=steps)
    assert (status, list(result["not_compared"])) == (0, missing), printed
    assert reason in " ".join(printed.split())


@pytest.mark.slow
def test_under_landlock_validation_is_compared_and_checkpoints_are_not(tmp_path_factory, monkeypatch):
    sandbox_or_skip(sandbox.Landlock, tmp_path_factory.mktemp("probe"))
    refuse_namespaces(tmp_path_factory.mktemp("programs"), monkeypatch)
    status, printed, result = verify(*JOB, "lightning", env={"PATH": os.environ["PATH"]})
    assert (status, result["sandbox"], list(result["not_compared"])) == (0, "landlock", ["checkpoints"])
    assert "checkpoints were not compared" in printed


@pytest.mark.slow
def test_added_workers_are_said_to_draw_other_numbers():
    job = sys.executable, ROOT / "tests/tuning/job.py", "plain", "random"
    status, printed, result = verify("hyperacc", "run", "--", *job, env={"HA_DATALOADER_WORKERS": "2"})
    assert (status, result["workers_draw_other_numbers"]) == (0, True), printed
    assert "the random numbers that added workers draw" in printed
