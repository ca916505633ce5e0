"""Figures in TensorBoard's files, options in LightningCLI, and the start-up hook in a layered environment."""

import inspect
import json
import site
import sys
import typing
import venv
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hyperacc
from hyperacc.options.table import OPTIONS
from tests import lightning_job
from tests.helpers import Mixed, run, tiny_llama

LOGGING = {"all": False, "log_metrics": True}
FIGURES = {
    f"hyperacc/{name}" for name in ("step_seconds", "samples_per_second", "peak_memory_mb", "share_data")
}


def scalars():
    [file] = Path().rglob("events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def steps_of(points):
    return [step for step, _ in points]


@pytest.mark.parametrize("is_on", [True, False])
def test_lightning_s_loggers(is_on):
    callback = hyperacc.HyperAccCallback(**LOGGING | {"log_metrics": is_on, "step_times": not is_on})
    trainer = lightning_job.trainer(
        callback, logger=pl.loggers.TensorBoardLogger("logs"), log_every_n_steps=4
    )
    trainer.fit(lightning_job.Module(), lightning_job.loader())
    found = scalars()
    assert (found.keys() >= FIGURES) == is_on and list(trainer.callback_metrics) == ["loss"]
    if is_on:
        assert steps_of(found["hyperacc/step_seconds"]) == steps_of(found["loss"]) == [3, 7]
        assert found["hyperacc/samples_per_second"][1][1] * found["hyperacc/step_seconds"][1][
            1
        ] == pytest.approx(4)


@pytest.mark.parametrize("script_logs", [True, False])
def test_accelerate_s_trackers(script_logs):
    accelerator, model = Accelerator(cpu=True, log_with="tensorboard", project_dir="logs"), Mixed()
    hyperacc.HyperAccPlugin(**LOGGING).attach(accelerator).init_trackers("run")
    parts = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1e-3), lightning_job.loader())
    for step, (x, _) in enumerate(parts[2]):
        accelerator.backward(model(x).sum())
        parts[1].step()
        if script_logs:
            accelerator.log(values := {"own": 1.0}, step=10 * step)
            assert values == {"own": 1.0}
    accelerator.end_training()
    found = scalars()
    assert found.keys() >= FIGURES
    assert steps_of(found["hyperacc/step_seconds"]) == ([20, 30] if script_logs else [4])


def test_the_trainer_s_trackers():
    hyperacc.HyperAccPlugin(**LOGGING).install()
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(8, 12)]
    every = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    settings = transformers.TrainingArguments(
        "out", max_steps=4, use_cpu=True, report_to="tensorboard", **every
    )
    trainer = transformers.Trainer(tiny_llama(), settings, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    found = scalars()
    assert found.keys() >= FIGURES | {"hyperacc/tokens_per_second", "train/loss", "eval/loss"}
    assert min(found[f"hyperacc/{name}_seconds"][-1][1] for name in ("validation", "checkpoint")) > 0
    assert "hyperacc" not in json.dumps(trainer.state.log_history)


@pytest.mark.parametrize("name", ["HyperAccCallback", "HyperAccPlugin", "HyperAccStrategy", "optimize"])
def test_every_option_is_a_typed_keyword(name):
    target = getattr(hyperacc, name)
    [keywords] = typing.get_args(
        typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)["options"]
    )
    assert keywords.__annotations__.keys() >= {option.partition(".")[0] for option in OPTIONS}


def test_lightning_cli_takes_them_as_init_args_and_reads_its_own_config_back(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("job.yaml").write_text(
        """
        trainer:
          callbacks:
          - class_path: hyperacc.HyperAccCallback
            init_args: {all: false, compile: off, rope: auto, gc_gen0: 77, profiling: {profile_freq: 20}}
          strategy:
            class_path: hyperacc.HyperAccStrategy
            init_args: {gc: false, find_unused_parameters: true}
        """
    )
    for _ in range(2):
        cli = LightningCLI(BoringModel, run=False, args=["--config", "job.yaml"])
        options = cli.trainer.callbacks[0].options
        names = "rmsnorm", "compile", "rope", "gc_gen0", "profiling.profile_freq"
        assert [options[name] for name in names] == ["off", "off", "auto", 77, 20]
        assert cli.trainer.strategy.options["gc"] == "off"
        Path("job.yaml").write_text(cli.parser.dump(cli.config))
    with pytest.raises(SystemExit):
        LightningCLI(BoringModel, run=False, args=["--config", "job.yaml", "--trainer.strategy.gc_gen0=many"])


@pytest.mark.parametrize("runs_hooks", [True, False])
def test_the_hook_works_in_an_environment_that_is_layered_on_this_one(runs_hooks):
    venv.create("layer")
    base, package = site.getsitepackages()[0], Path(hyperacc.__file__).parents[1]
    [own] = Path("layer").glob("lib/python*/site-packages")
    Path(own, "base.pth").write_text(
        f"import site; site.addsitedir({base!r})" if runs_hooks else f"{base}\n{package}"
    )
    Path("theirs").mkdir()
    Path("theirs/sitecustomize.py").write_text("mark = 'their own'")
    code = "import sys, sitecustomize; print('hyperacc.startup' in sys.modules, sitecustomize.mark)"
    python = Path("layer/bin/python").absolute()
    done = run(python, "-m", "hyperacc.cli", "run", "--", python, "-c", code, env={"PYTHONPATH": "theirs"})
    assert (done.stdout, done.stderr) == ("True their own\n", "")
    code = "from hyperacc.runtime import startup_hook; print(startup_hook.runs())"
    assert run(python, "-c", code).stdout == f"{runs_hooks}\n"
