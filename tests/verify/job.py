"""A short job that logs, validates and saves, in each framework: `job.py KIND [TRAIT...]`.

A trait such as `bad figure` makes one output depend on the garbage collector's threshold, which the feature
`gc` changes. That stands in for any fault that leaves the training itself alone.
"""

import gc
import importlib
import os
import sys
import time

import torch
from torch import nn

kind, *traits = sys.argv[1:]
STEPS = 8
ACCELERATED = []


def fault(trait):
    """1 where hyperacc is at work, and otherwise 0."""
    if gc.get_threshold()[0] == 5000:  # the default of `gc_gen0`
        ACCELERATED.append(True)  # Lightning's end restores the threshold
    return float(trait in traits and bool(ACCELERATED))


def data(count):
    x = torch.randn(count, 16, generator=torch.Generator().manual_seed(count))
    return [{"x": row, "labels": int(row[:4].argmax())} for row in x]


def loader(count):
    return torch.utils.data.DataLoader(data(count), batch_size=8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.RMSNorm(32), nn.Linear(32, 4))

    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def figures():
    found = {"timestep_loss": 0.5 + fault("bad figure"), "undefined": float("nan"), "pid": float(os.getpid())}
    found |= {"gpu_mem": float(gc.get_threshold()[0]), "step_time": time.perf_counter()}
    return found | ({"extra": 1.0} if fault("extra figure") else {})


def spoil(optimizer_state):
    """A copy, so that training goes on unchanged."""
    first = optimizer_state["state"][0]
    spoilt = first | {"exp_avg": first["exp_avg"] * (1 + 0.2 * fault("bad state"))}
    return optimizer_state | {"state": optimizer_state["state"] | {0: spoilt}}


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    optimizer.register_state_dict_post_hook(lambda _, state: spoil(state) if state["state"] else state)
    return optimizer


def plain():
    optimizer = make_optimizer(model := Model())
    for batch in loader(8 * STEPS):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{time.time()}.pt")


def lightning(package="lightning.pytorch"):
    import torchmetrics

    pl = importlib.import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.accuracy = Model(), torchmetrics.Accuracy("multiclass", num_classes=4)

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch)["loss"], on_step=True, on_epoch=True)
            self.log_dict(figures(), logger=False, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            output = self.model(**batch)
            self.accuracy(output["logits"].roll(int(fault("bad validation")), 1), batch["labels"])
            self.log_dict({"accuracy": self.accuracy, "val_loss": output["loss"]})

        def configure_optimizers(self):
            return make_optimizer(self)

    folder = "memory://checkpoints" if "remote" in traits else "checkpoints"
    saver = pl.callbacks.ModelCheckpoint(folder, "{pid}-{val_loss:.9f}", "val_loss", save_last=True)
    settings = {"strategy": "ddp", "devices": 2, "accelerator": "cpu"} if "ranks" in traits else {}
    settings |= {"precision": "bf16-mixed"} if "bf16" in traits else {}
    trainer = pl.Trainer(max_steps=STEPS, callbacks=[saver], **settings)
    trainer.fit(Module(), loader(4 * STEPS if "two epochs" in traits else 8 * STEPS), loader(64))
    if "reads its log" in traits:
        os.stat(os.path.join(trainer.logger.log_dir, "metrics.csv"))


def pytorch_lightning():
    lightning("pytorch_lightning")


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(log_with="tensorboard" if "tracker" in traits else None, project_dir="logs")
    accelerator.init_trackers("run")
    model = Model()
    model, optimizer, batches = accelerator.prepare(model, make_optimizer(model), loader(8 * STEPS))
    for step, batch in enumerate(batches):
        accelerator.backward(loss := model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss, **figures()}, step=step)
    with torch.no_grad():
        loss = model(**next(iter(loader(16))))["loss"].item()
    accelerator.log(values={"eval": {"loss": loss + fault("bad validation")}})
    accelerator.save_state("state")
    accelerator.end_training()


def trainer():
    import transformers

    def metrics(output):
        correct = output.predictions.argmax(1) == output.label_ids
        return {"accuracy": correct.mean() + fault("bad validation")}

    settings = transformers.TrainingArguments("out", max_steps=STEPS, save_steps=3, logging_steps=2)
    optimizers = make_optimizer(model := Model()), None
    job = transformers.Trainer(
        model, settings, None, data(64), compute_metrics=metrics, optimizers=optimizers
    )
    job.train()
    job.evaluate(data(32))
    job.save_model()


if "no copy" in traits:
    from hyperacc.passes.host.async_checkpoint import snapshot

    def pickled(value, right=snapshot.serialization.pickled):
        for record in (records := right(value)):
            record.is_live = False
        return records

    snapshot.serialization.pickled = pickled

if "full disk" in traits:

    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    torch.save = refuse

globals()[kind]()
