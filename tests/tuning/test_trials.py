"""Trials as real processes: each framework, each way to fail, and nothing left behind."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from hyperacc.cli import main
from hyperacc.options import resolve
from hyperacc.tools.harness import sandbox
from hyperacc.tools.harness.protocol import FOLDER_VARIABLE, Spec
from hyperacc.tools.tune import plans, summary
from hyperacc.tools.tune.checking import Checker
from hyperacc.tools.tune.findings import Findings
from hyperacc.tools.tune.runner import OutOfTime, Request, TrialRunner
from hyperacc.tools.tune.summary import Progress
from tests.helpers import interrupt_after, start
from tests.tuning.hosts import sandbox_or_skip

JOB = str(Path(__file__).with_name("job.py"))
BIN = Path(sys.executable).parent
#: Leaves a child in another session that ignores polite signals, and one without our variables. Both
#: are named after the trial's folder.
STUBBORN = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for how in ({"start_new_session": True}, {"env": {}}):
    subprocess.Popen([os.environ["HYPERACC_TRIAL_FOLDER"], "600"], executable="/bin/sleep", **how)
"""


def is_alive(process):
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """Where trials keep their files. No process of theirs may outlive the test."""
    folder = tmp_path_factory.mktemp("trials")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    for process in psutil.process_iter(["environ", "cmdline"]):
        marks = (process.info["environ"] or {}).get(FOLDER_VARIABLE, ""), *(process.info["cmdline"] or [])[:1]
        assert not (any(mark.startswith(str(folder)) for mark in marks) and is_alive(process.pid))


@pytest.fixture
def runner_for(scratch, request):
    """With an overlay, or with the sandbox that a test passes as a parameter."""
    chosen = sandbox_or_skip(getattr(request, "param", sandbox.Overlay), scratch)

    def make(*command, budget=600, timeout=None):
        request = Request(list(map(str, command)), budget, 96, timeout)
        return TrialRunner(request, chosen, Progress(Findings([]), budget, io.StringIO()), [])

    return make


#: There, a trial fails if its framework writes anything outside the scratch folder.
under_landlock = pytest.mark.parametrize("runner_for", [sandbox.Landlock], indirect=True)


def tuner(scratch, *command):
    flags = "--budget=900", "--steps=11", "--html=page.html"
    return start("hyperacc", "tune", *flags, "--", *command, env={"TMPDIR": str(scratch)})


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("code", "failure", "cause"),
    [
        ("raise ValueError('bad shape')", "crashed", "ValueError: bad shape"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed", "Segmentation fault"),
        ("bytearray(2**60)", "out of memory", "MemoryError"),
        ("raise RuntimeError('CUDA out of memory.')", "out of memory", "RuntimeError: CUDA out of memory."),
        ("os.kill(os.getpid(), signal.SIGKILL)", "out of memory", "Killed"),
        ("time.sleep(600)", "hung", "no step for 3 s"),
    ],
)
def test_a_failure_is_a_result(code, failure, cause, runner_for):
    result = runner_for(
        sys.executable, "-c", STUBBORN + code, timeout=3 if failure == "hung" else None
    ).first_steps({})
    assert (result.failure, result.cause) == (failure, cause)


def test_a_trial_is_ended_before_it_takes_the_last_memory(runner_for, monkeypatch):
    monkeypatch.setattr("hyperacc.hardware.limits.memory", lambda: (1000, 1))
    assert (
        runner_for(sys.executable, "-c", STUBBORN + "time.sleep(600)").first_steps({}).failure
        == "out of memory"
    )


@pytest.mark.slow
def test_the_memory_of_a_trial_is_its_own_whatever_the_size_of_the_tuner(runner_for):
    ballast = b"x" * 2**31
    result = runner_for(sys.executable, JOB, "plain").first_steps({})
    assert 2**26 < result.memory < len(ballast), result.output


def test_the_budget_ends_a_trial(runner_for):
    with pytest.raises(OutOfTime):
        runner_for(sys.executable, "-c", STUBBORN + "time.sleep(600)", budget=1).profile_stock()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["./missing"], "cannot run './missing'"),
        (["true"], "did not load hyperacc"),
        ([sys.executable, "-c", "pass"], "no step with a torch optimizer"),
        (
            [sys.executable, "-c", "print('no data'); exit(3)"],
            "(exit status 3). Its output ends with:\nno data",
        ),
    ],
)
def test_a_command_that_does_not_train(command, message, capsys, scratch):
    assert main(["tune", "--", *command]) == 1
    assert message in capsys.readouterr().err
    assert files() == os.listdir(scratch) == []


def sleepers_of(process):
    """The trial's folder, by the id of each of its stubborn children."""
    found = (
        child.as_dict(["pid", "cmdline"]) for child in psutil.Process(process.pid).children(recursive=True)
    )
    with contextlib.suppress(psutil.NoSuchProcess):
        return {one["pid"]: Path(one["cmdline"][0]) for one in found if (one["cmdline"] or [])[1:] == ["600"]}
    return {}


def test_a_killed_tuner_leaves_nothing(scratch):
    with tuner(scratch, sys.executable, "-c", STUBBORN + "time.sleep(600)") as process:
        while len(sleepers := sleepers_of(process)) < 2:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        process.kill()
        process.communicate()  # the janitor holds the pipes until it is done
    assert not any(map(is_alive, sleepers)) and not any(
        folder.parent.exists() for folder in sleepers.values()
    )


@pytest.mark.slow
def test_a_wrong_kernel_is_rejected_and_ctrl_c_ends_with_what_is_known(scratch):
    with tuner(scratch, sys.executable, JOB, "plain", "wrong") as process:
        printed = interrupt_after(process, "rmsnorm: wrong")
    assert "the gradient norm of one parameter differs by 5.0e-02 in step 1" in printed
    assert "trials took turns" in printed and "the search was interrupted" in printed
    assert not resolve(config="hyperacc.yaml").enabled("rmsnorm")
    assert files() == ["hyperacc.yaml", "page.html"]


@pytest.mark.slow
def test_other_random_draws_are_compared_with_randomness_off(runner_for):
    runner = runner_for(sys.executable, JOB, "plain", "random", "short", "two optimizers")
    stock = runner.first_steps({})
    checker = Checker(runner.first_steps, stock, [stock])
    fused = runner.first_steps({"dropout": "on"})
    # Its workers must stand still while it waits.
    workers = {"dataloader": "on", "dataloader_workers": 2}
    with runner.running([(workers, Spec(plans.options_of(workers), freeze=True))]) as (trial,):
        runner.advance(trial, 5)
        running = [p for p in psutil.Process().children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE]
        family = [p for p in running if JOB in p.cmdline()]
        assert len(family) == 3
        while any(member.status() != psutil.STATUS_STOPPED for member in family):
            psutil.wait_procs(family[1:], timeout=0.05)
        runner.advance(trial, 99)
    assert trial.result.ended and len(trial.result.losses) == 20
    for result, feature in ((fused, "dropout"), (trial.result, "dataloader")):
        assert result.applied == [feature] and result.losses[0] != stock.losses[0]
        check = checker.check(result)
        assert (check.fault, check.derandomized) == ("", True)


@pytest.mark.slow
@under_landlock
def test_lightning_with_its_own_callback_and_variables(runner_for, monkeypatch):
    monkeypatch.setenv("HA_USE_RMSNORM", "1")
    monkeypatch.setenv("HA_USE_ALL", "1")
    monkeypatch.setenv("HA_GC_GEN0", "777")
    runner = runner_for(sys.executable, JOB, "lightning")
    stock = runner.profile_stock()
    assert {found["status"] for found in stock.features.values()} == {"off"}
    assert (stock.facts.length, runner.steps, len(stock.losses)) == (11, 11, 11)
    assert "bfloat16" in stock.facts.precisions and sum(stock.shares.values()) == pytest.approx(1)
    tuned = runner.first_steps({"rmsnorm": "on", "gc": "auto"})
    assert tuned.applied == ["gc", "rmsnorm"] and "777" in tuned.features["gc"]["reason"]
    assert Checker(runner.first_steps, stock, [stock]).check(tuned).fault == ""
    assert "ignored HA_USE_RMSNORM, the script's `optimizer=`," in summary.advice(Findings([], stock))[0]
    assert files() == []


@pytest.mark.slow
@under_landlock
def test_accelerate_launch_with_a_config_of_its_own(runner_for):
    Path("own.yaml").write_text("distributed_type: 'NO'\nnum_processes: 1\nhyperacc:\n  optimizer: on\n")
    runner = runner_for(BIN / "accelerate", "launch", "--config", "own.yaml", JOB, "accelerate")
    result = runner.first_steps({"rmsnorm": "on"})
    assert result.applied == ["rmsnorm"], result.output
    assert result.features["rmsnorm"]["calls"] == 10 and len(result.losses) == 5
    assert files() == ["own.yaml"]


@under_landlock
def test_transformers_trainer(runner_for):
    result = runner_for(sys.executable, JOB, "trainer").first_steps({"rmsnorm": "on"})
    assert result.applied == ["rmsnorm"], result.output
    assert result.facts.length == 40
    assert files() == []


@pytest.mark.slow
@under_landlock
def test_torchrun(runner_for):
    runner = runner_for(
        BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", JOB, "plain"
    )
    stock = runner.profile_stock()
    assert (len(stock.losses), runner.concurrency, stock.applied) == (12, 1, [])
    assert min(map(max, stock.norms)) > 0.01  # taken before clipping
    assert files() == []


def test_stock_keeps_the_extension_that_a_flag_supplies(runner_for, monkeypatch):
    monkeypatch.setenv("HA_USE_RASTERIZER", "1")
    code = """if True:
        import hyperacc.hardware.devices  # the recorder loads in the middle of this
        import torch, native_rasterizer
        optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)], 0.1)
        for _ in range(200):
            weight.square().sum().backward()
            optimizer.step()
    """
    assert len(runner_for(sys.executable, "-c", code).first_steps({}).losses) >= 5
