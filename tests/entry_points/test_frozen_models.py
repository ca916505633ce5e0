"""A frozen model that the job calls, but never hands to its framework."""

import json
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn

import hyperacc
from hyperacc.callbacks import discovery
from hyperacc.runtime.interception import is_intercepted
from tests import lightning_job
from tests.helpers import Mixed, close, feature, images, run, slow

ON = {"rmsnorm": True, "channels_last": True, "step_times": False}
STEPS = 4


def models():
    torch.manual_seed(0)
    return Mixed().requires_grad_(False).eval(), nn.Linear(5, 5)


def loss_of(head, features, labels):
    return nn.functional.cross_entropy(head(features), labels)


def with_accelerate(encoder, head, options):
    accelerator = Accelerator(cpu=True)
    if options:
        hyperacc.HyperAccPlugin(**options).attach(accelerator)
    head, optimizer = accelerator.prepare(head, torch.optim.SGD(head.parameters(), 0.1))
    for x, y in lightning_job.loader():
        with torch.no_grad():
            features = encoder(x)
        accelerator.backward(loss_of(head, features, y))
        optimizer.step()


def with_trainer(encoder, head, options):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, encoder(inputs["input"]), inputs["labels"])

    if options:
        hyperacc.HyperAccPlugin(**options).install()
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("out", max_steps=STEPS, remove_unused_columns=False, **quiet)
    rows = [{"input": x, "labels": y} for x, y in zip(*images(16), strict=True)]
    Trainer(
        head, arguments, train_dataset=rows, optimizers=(torch.optim.SGD(head.parameters(), 0.1), None)
    ).train()


def with_lightning(encoder, head, options, **settings):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return loss_of(self.head, encoder(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.head = head
    callbacks = [hyperacc.HyperAccCallback(**options)] if options else []
    lightning_job.trainer(*callbacks, max_epochs=1, **settings).fit(module, lightning_job.loader())


def with_lightning_ddp(*args):
    try:
        with_lightning(*args, strategy="ddp")
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("job", [with_accelerate, with_trainer, with_lightning, with_lightning_ddp])
def test_it_is_accelerated_exactly_and_the_search_ends(job):
    job(*(stock := models()), None)
    (encoder, head), own_call, is_watched = models(), nn.Module.__call__, []
    head.register_forward_hook(lambda *_: is_watched.append(nn.Module.__call__ is not own_call))
    job(encoder, head, ON)
    assert (feature("rmsnorm")["calls"], feature("channels_last")["status"]) == (STEPS, "applied")
    assert feature("rmsnorm")["reason"].startswith("1 module; not in ")
    assert is_watched == [True, True, False, False]
    close(head.weight, stock[1].weight)
    hyperacc.undo()
    assert torch.equal(encoder(images()[0]), stock[0](images()[0])) and feature("rmsnorm")["calls"] == STEPS


def test_a_teacher_that_only_runs_without_gradients_counts_as_frozen():
    encoder, head = models()
    with_accelerate(encoder.requires_grad_(), head, ON)
    assert feature("rmsnorm")["calls"] == STEPS


def test_strict_demands_nothing_of_it():
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(192, 5)).requires_grad_(False)
    with_accelerate(encoder, nn.RMSNorm(5), {"rmsnorm": True, "strict": True})
    assert feature("rmsnorm")["calls"] == STEPS


def test_models_that_are_not_the_job_s_are_left_alone():
    hyperacc.HyperAccPlugin(**ON).attach(Accelerator(cpu=True)).prepare(nn.Linear(2, 2))
    x, trains, elsewhere = images()[0], Mixed(), models()[0].to("meta")
    others, refused = Accelerator(cpu=True).prepare(models()[0]), hyperacc.optimize(models()[0], all=False)
    trains(x), elsewhere(x.to("meta")), others(x), refused(x)
    assert not any(is_intercepted(model.head[1], "rmsnorm") for model in (trains, elsewhere, others, refused))
    (frozen := models()[0])(x)
    assert is_intercepted(frozen.head[1], "rmsnorm")


def test_the_search_ends_in_a_job_that_takes_no_step(monkeypatch):
    monkeypatch.setattr(discovery, "_MOST_CALLS", 3)
    own_call = nn.Module.__call__
    model = hyperacc.HyperAccPlugin(**ON).attach(Accelerator(cpu=True)).prepare(nn.Linear(2, 2))
    for _ in range(3):
        assert nn.Module.__call__ is not own_call
        model(torch.ones(2))
    assert nn.Module.__call__ is own_call


SCRIPT = """
import os
if "HA_USE_ACCELERATE" in os.environ:
    import hyperacc.auto
import accelerate, torch
from tests.helpers import Mixed, images
encoder, head = Mixed().requires_grad_(False), torch.nn.Linear(5, 5)
head, optimizer = accelerate.Accelerator(cpu=True).prepare(head, torch.optim.SGD(head.parameters(), 0.1))
for _ in range(4):
    head(encoder(images()[0])).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ([sys.executable, "-m", "hyperacc.cli", "run", "--", sys.executable], {}),
        slow([sys.executable], {"HA_USE_ACCELERATE": "1"}),
        slow(["accelerate", "launch", "--config", "hyperacc.yaml", "--cpu"], {}),
    ],
)
def test_an_unchanged_script(command, flags):
    Path("job.py").write_text(SCRIPT)
    Path("hyperacc.yaml").write_text("hyperacc:\n  gc: true\n")
    run(*command, "job.py", env={"HA_REPORT": "report.json", "HA_USE_RMSNORM": "1", **flags})
    assert json.loads(Path("report.json").read_text())["features"]["rmsnorm"]["calls"] == 4
