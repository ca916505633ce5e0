"""A two-rank job in which rank 1 goes wrong in its fourth step: `job.py STYLE FAULT [STRATEGY]`."""

import os
import signal
import sys
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

from tests import clean_exit  # noqa: F401

style, fault, *strategy = sys.argv[1:]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        if fault == "slow" and distributed.get_rank() == 1:
            time.sleep(0.1)
        return torch.ones(8)


def loss_of(model, x, index):
    mine = fault if (distributed.get_rank(), index) == (1, 3) else None
    if mine == "sleep":
        time.sleep(8)  # asleep
    if fault == "kill unnoticed" and (distributed.get_rank(), index) == (0, 3):
        time.sleep(60)  # unaware
    if mine in ("kill", "kill unnoticed"):
        os.kill(os.getpid(), signal.SIGKILL)
    if mine != "skip":
        distributed.all_reduce(torch.ones(3))  # metric
    return model(x).sum()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = nn.Linear(8, 8)

        def training_step(self, batch, index):
            return loss_of(self.model, batch, index)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    if strategy == ["hyperacc"]:
        import hyperacc  # noqa: F401
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy[0], max_epochs=1, **quiet)
    trainer.fit(Module(), DataLoader(Samples()))


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Samples()))
    for index, x in enumerate(loader):
        accelerator.backward(loss_of(model, x, index))
        optimizer.step()


def plain():
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters())
    for index, x in zip(range(12), DataLoader(Samples()), strict=False):
        loss_of(model, x, index).backward()
        optimizer.step()
    distributed.destroy_process_group()


{"lightning": with_lightning, "accelerate": with_accelerate, "plain": plain}[style]()
