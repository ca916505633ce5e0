"""Turns without polling, what a training process loads, and what the terminal shows."""

import contextlib
import io
import os
import re
import sys
import time

import psutil
import pytest

from hyperacc.cli import main
from hyperacc.runtime import startup_hook
from hyperacc.tools.harness import processes
from hyperacc.tools.harness.protocol import ControlChannel, Spec
from hyperacc.tools.harness.trial import Trial, recording_variables
from hyperacc.tools.tune import summary
from hyperacc.tools.tune.findings import Findings, Row
from hyperacc.tools.tune.summary import Progress
from tests.helpers import python, run

#: Two ranks that report for themselves, as a contender of the benchmark does.
RANKS = """
import os, sys, time
from hyperacc.tools.harness.protocol import FOLDER_VARIABLE, Channel

assert "hyperacc.tools.harness.inside" not in sys.modules and "hyperacc.options" not in sys.modules
channel = Channel(os.environ[FOLDER_VARIABLE])
(heard, tell), is_first = os.pipe(), os.fork()
if is_first:
    channel.send("ready")
for step in range(2):
    channel.wait(step)
    if is_first:
        os.read(heard, 1)
        time.sleep(0.3)
        channel.send("steps", steps=step + 1, seconds_per_step=0.3, losses=[1.0])
    else:
        os.write(tell, b".")
channel.wait(2)
sys.exit(3)
"""
LOADED = "print('loaded', [name for name in ('rich', 'yaml', 'ruamel') if name in sys.modules], flush=True)"
MARKUP = "[bold]x[/nothing] :smile: 12 'a'"


@contextlib.contextmanager
def trial_of(code, variables):
    with processes.workspace() as folder:
        trial = Trial([sys.executable, "-c", code], variables, {}, Spec(warm_up=1), folder / "trial")
        with contextlib.closing(trial):
            yield trial


def test_ranks_and_harness_sleep_until_the_other_has_something_to_say(monkeypatch):
    sleeps, sleep = [], ControlChannel.sleep
    monkeypatch.setattr(ControlChannel, "sleep", lambda *both: sleeps.append(both[1]) or sleep(*both))
    with trial_of(RANKS, os.environ) as trial:
        trial.advance(1)
        time.sleep(0.05)
        rank = psutil.Process(trial._reporter)
        before = rank.num_ctx_switches().voluntary
        time.sleep(0.4)
        assert trial.steps == 1 and rank.num_ctx_switches().voluntary - before < 5
        trial.advance(3)
    assert (trial.result.warm_up, trial.result.turns, trial.result.cause) == ([0.3], [0.3], "exit status 3")
    assert set(sleeps) == {None} and len(sleeps) <= 4


def test_a_trial_and_a_contender_load_neither_rich_nor_yaml():
    code = f"""if True:
        import sys, torch, hyperacc.tools.bench.contender
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        while True:
            model(torch.ones(2)).sum().backward()
            {LOADED}
            optimizer.step()
    """
    with trial_of(code, recording_variables()) as trial:
        trial.advance(2)
    assert trial.result.output.splitlines()[-1] == "loaded []"


def test_hyperacc_run_loads_neither_rich_nor_yaml():
    code = f"import sys, hyperacc.auto, hyperacc.cli; hyperacc.cli.main(['run']); {LOADED}"
    assert run("hyperacc", "run", "--", sys.executable, "-c", code).stdout == "loaded []\n"


def test_the_tuner_does_not_import_torch():
    python("import sys, hyperacc.tools.tune.session; assert 'torch' not in sys.modules")


def test_a_hook_that_names_a_former_module_is_refused(tmp_path, monkeypatch, capsys):
    hook = tmp_path / "hyperacc_startup.pth"
    hook.write_text('import os; "HYPERACC_TRIAL" in os.environ and __import__("hyperacc.tuning.inside")')
    monkeypatch.setattr(startup_hook, "find", lambda: str(hook))
    assert main(["tune", "--", "true"]) == 2
    assert "missing or old" in capsys.readouterr().err


def show_progress(stream):
    progress = Progress(Findings([]), 100, stream)
    progress._started -= 30
    progress.begin(MARKUP)
    progress.tick(7)
    progress.say(f"{MARKUP} {'long ' * 40}end")
    progress.close()


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_text_as_it_is(terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "100")
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    show_progress(stream)
    shown = re.sub(r"\b3\d\b", "30", stream.getvalue())
    event = f"[  30 s] {MARKUP} {'long ' * 40}end\n"
    if terminal:
        assert event in shown and f"30/100 s  best 1.00x  step 7: {MARKUP}" in shown
    else:
        assert shown == f"[  30 s] running: {MARKUP}\n{event}"


@pytest.mark.parametrize("error", [BrokenPipeError(), OSError(5, "Input/output error")])
def test_a_terminal_that_has_gone_does_not_end_the_search(error, monkeypatch):
    class Gone(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            raise error

    monkeypatch.setenv("TERM", "xterm")
    before = sys.stdout, sys.stderr
    show_progress(Gone())
    assert (sys.stdout, sys.stderr) == before


def test_the_table_keeps_its_form_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    rows = [Row("[red]a", "wrong", MARKUP), Row("b" * 31, "no gain")]
    assert summary.text(Findings([], rows=rows)).split("\n\n")[1].splitlines() == [
        "feature  speed-up (95%)  memory  loss difference  verdict",
        "[red]a                                            wrong",
        f"    {MARKUP}",
        "b" * 31,
        "                                                  no gain",
    ]
