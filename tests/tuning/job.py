"""One small job in each framework: `job.py KIND [TRAIT...]`. Nothing is seeded, and everything saves."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

kind, *traits = sys.argv[1:]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8 * (20 if "short" in traits else 1000)

    def __getitem__(self, index):
        x = torch.arange(16.0).mul(index).sin()
        return {"x": x + torch.randn(16) if "random" in traits else x, "labels": index % 4}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        drop = nn.Dropout(0.5 if "random" in traits else 0.0)
        self.norm = nn.BatchNorm1d(16) if "momentum" in traits else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.RMSNorm(32), drop, nn.Linear(32, 4))

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(self.norm(x)), labels)}


def loader():
    return torch.utils.data.DataLoader(Samples(), batch_size=8, shuffle=True)


def plain():
    model = Model()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    if "optimize" in traits:
        import hyperacc

        model, optimizer = (hyperacc.optimize(part, rmsnorm=True) for part in (model, optimizer))
    second = torch.optim.SGD(model.parameters(), 1e-3) if "two optimizers" in traits else None
    for batch in loader():
        model(**batch)["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        if second:
            second.step()
        optimizer.zero_grad()


def lightning():
    import lightning.pytorch as pl

    from hyperacc import HyperAccCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch)["loss"])
            self.logger.experiment.log_metrics({"by hand": 1.0}, 0)
            self.trainer.save_checkpoint("by-hand.ckpt")
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    callbacks = [
        HyperAccCallback(optimizer=True, report="report.json"),
        pl.callbacks.ModelCheckpoint("checkpoints", every_n_train_steps=1, save_last=True),
        pl.callbacks.LearningRateMonitor(),
    ]
    callbacks = callbacks[1:] if {"flag", "strategy"} & set(traits) else callbacks
    settings = {"logger": pl.loggers.CSVLogger("logs", flush_logs_every_n_steps=1), "log_every_n_steps": 1}
    if "strategy" in traits:
        settings |= {"strategy": "hyperacc", "devices": 2, "accelerator": "cpu"}
    trainer = pl.Trainer(max_steps=11, callbacks=callbacks, precision="bf16-mixed", **settings)
    trainer.fit(Module(), loader())


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2, log_with=tracker(), project_dir="logs")
    accelerator.init_trackers("run")
    if "plugin" in traits:
        from hyperacc import HyperAccPlugin

        HyperAccPlugin().attach(accelerator)
    model = Model()
    model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader())
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        accelerator.log({"step": 1})
        accelerator.save_state("state")
        accelerator.save_model(model, "model")


def tracker():
    from accelerate.tracking import GeneralTracker

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "file", False, None

        def log(self, values, step=None):
            Path("tracked").touch()

    return Tracker()


def trainer():
    import transformers

    settings = transformers.TrainingArguments(
        "out", max_steps=40, save_steps=1, save_total_limit=1, logging_steps=1, report_to="tensorboard"
    )
    transformers.Trainer(Model(), settings, train_dataset=Samples()).train()


if "wrong" in traits:
    from hyperacc.forward_context import context
    from hyperacc.guard import timing
    from hyperacc.ops.transformer.rmsnorm import cpu

    def backward(*arguments, right=cpu.backward):
        grad, weight_grad = right(*arguments)
        return grad, weight_grad * (1.0 if context.in_probe else 1.05)

    cpu.backward, timing.time_share = backward, lambda *_: 0.0

if "order" in traits:
    from hyperacc.passes.dataloader import Loader

    def reverse(work, loader):
        fetch = loader.collate_fn
        vars(loader)["collate_fn"] = lambda samples: fetch(samples[::-1])
        work.outcome.done = True

    Loader.apply = reverse

if "momentum" in traits:
    from hyperacc.passes.model.channels_last import PASS

    def retune(work, model):
        model.norm.momentum, work.outcome.done = 0.11, True

    PASS.declines, PASS.apply = lambda *_: None, retune

if "clock" in traits:
    torch.manual_seed(os.getpid())

if "auto" in traits:
    import hyperacc.auto  # noqa: F401

globals()[kind]()
Path("the-end").write_text("reached")
