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

    writes, write = [], serialization.write

    def cut_short(records, file):
        writes.append(file)
        if "ranks" in ending:
            time.sleep(0.3)  # so that the other rank would find no file if it did not wait
        elif len(writes) == 2:
            write(records[:2], file)
            os.kill(os.getpid(), getattr(signal, ending[0]))
            time.sleep(0.3)
            if hasattr(file, "seek"):
                file.seek(0), file.truncate()
        write(records, file)

    serialization.write = cut_short


def slowly(function):
    return lambda *args: time.sleep(0.5) or function(*args)


def lightning():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, _):
            self.log("rank", self.global_rank)
            return self.model(DATA[self.global_step])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    name = "{step}-{rank:.0f}" if "ranks" in ending else "{step}"  # each rank makes another name of it
    saver = pl.callbacks.ModelCheckpoint("out", name, every_n_train_steps=1)
    callbacks, devices = [hyperacc.HyperAccCallback(**OPTIONS), saver], 2 if "ranks" in ending else 1
    last = None if "ranks" in ending else max(Path().glob("out/*.ckpt"), default=None)
    trainer = pl.Trainer(max_steps=3, callbacks=callbacks, logger=False, accelerator="cpu", devices=devices)
    trainer.fit(module := Module(), range(9), ckpt_path=last)
    assert torch.load(max(Path().glob("out/*.ckpt")))["global_step"] == 3
    return module.model


def trainer():
    import transformers

    hyperacc.HyperAccPlugin(**OPTIONS).install()
    settings = transformers.TrainingArguments(
        "out", max_steps=3, save_steps=1, save_total_limit=1, use_cpu=True, per_device_train_batch_size=1
    )
    resumes = "ranks" not in ending and any(Path().glob("out/checkpoint-*"))
    if "ranks" in ending:  # rank 0 defers a save only if it is the last to finish its part
        transformers.TrainerState.save_to_json = slowly(transformers.TrainerState.save_to_json)
    job = transformers.Trainer(model := Model(), settings, train_dataset=[{"x": x} for x in DATA])
    job.train(resume_from_checkpoint=resumes)
    torch.load("out/checkpoint-3/optimizer.pt")
    return model


if set(ending) - {"stock"}:
    interrupt()
weight = globals()[framework]().weight
saves = hyperacc.report().features["async_checkpoint"].calls
# In one write, because torchrun's ranks are unbuffered and their words would mingle.
sys.stdout.write(f"weights {weight.double().sum().item()} {saves}\n")
