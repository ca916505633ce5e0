"""`job.py FRAMEWORK [ENDING]` saves after each of three steps, and resumes from the last checkpoint there is.

With an ending, it gets that signal in the middle of writing the second one.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import hyperacc
from tests import clean_exit  # noqa: F401

framework, *ending = sys.argv[1:]
OPTIONS = {"all": False, "async_checkpoint": "stock" not in ending}
torch.manual_seed(0)
DATA = torch.randn(3, 4, 8)


class Model(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def interrupt():
    from hyperacc.compat.torch import serialization
    from hyperacc.passes.host.async_checkpoint.staging import Staging

    saves, publish, write = [], Staging.publish, serialization.write

    def cut_short(records, file):
        if len(saves) == 2 and "full" in ending:
            with open("/dev/full", "wb", buffering=0) as full:
                full.write(b".")
        elif len(saves) == 2:
            saves.append("signalled")
            write(records[:2], file)
            os.kill(os.getpid(), getattr(signal, ending[0]))
            time.sleep(0.3)
            if hasattr(file, "seek"):
                file.seek(0), file.truncate()
        write(records, file)

    Staging.publish, serialization.write = lambda self: saves.append(self) or publish(self), cut_short


def accelerate():
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    from hyperacc.passes.host.async_checkpoint import peers

    peers._GRACE = 2
    project = ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=1)
    accelerator = hyperacc.HyperAccPlugin(**OPTIONS).attach(Accelerator(cpu=True, project_config=project))
    model, optimizer = accelerator.prepare(model := Model(), torch.optim.AdamW(model.parameters()))
    if Path("out").exists() and "ranks" not in ending:
        accelerator.load_state()
        project.iteration = 1 + int(max(os.listdir("out/checkpoints"))[-1])
    for batch in DATA[accelerator.save_iteration : 2 if "full" in ending else 3]:
        optimizer.zero_grad()
        accelerator.backward(model(batch)["loss"])
        optimizer.step()
        accelerator.save_state()
    if "ranks" in ending:
        accelerator.load_state()
        project.automatic_checkpoint_naming = False
        if accelerator.is_main_process:
            accelerator.save_state("alone")
        accelerator.wait_for_everyone()
        accelerator.load_state("alone")
        accelerator.end_training()
    return accelerator.unwrap_model(model)


def lightning():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, _):
            return self.model(DATA[self.global_step])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saver = pl.callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=1)
    callbacks, devices = [hyperacc.HyperAccCallback(**OPTIONS), saver], 2 if "ranks" in ending else 1
    last = None if "ranks" in ending else max(Path().glob("out/*.ckpt"), default=None)
    trainer = pl.Trainer(max_steps=3, callbacks=callbacks, logger=False, accelerator="cpu", devices=devices)
    trainer.fit(module := Module(), range(9), ckpt_path=last)
    return module.model


def trainer():
    import transformers

    hyperacc.HyperAccPlugin(**OPTIONS).install()
    settings = transformers.TrainingArguments(
        "out", max_steps=3, save_steps=1, save_total_limit=1, use_cpu=True, per_device_train_batch_size=1
    )
    resumes = "ranks" not in ending and any(Path().glob("out/checkpoint-*"))
    job = transformers.Trainer(model := Model(), settings, train_dataset=[{"x": x} for x in DATA])
    job.train(resume_from_checkpoint=resumes)
    return model


if set(ending) - {"stock", "ranks"}:
    interrupt()
weight = globals()[framework]().weight
print("weights", weight.double().sum().item(), hyperacc.report().features["async_checkpoint"].calls)
