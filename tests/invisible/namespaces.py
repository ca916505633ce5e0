"""Trains through one way in, and prints what was patched during the run and after it."""

import itertools
import json
import os
import pkgutil
import sys

import accelerate
import lightning.pytorch
import torch
import torch.distributed.fsdp
from torch import nn

import hyperacc
from tests.helpers import Mixed
from tests.lightning_job import Module, loader, trainer

PACKAGES = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
    "accelerate",
)


def is_code(value):
    return callable(value) or issubclass(type(value), property | classmethod)


class Namespaces:
    def __init__(self):
        self.owners = {}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in PACKAGES:
                classes = [v for v in list(getattr(module, "__dict__", {}).values()) if isinstance(v, type)]
                self.owners |= {id(c): (f"{c.__module__}.{c.__qualname__}", c) for c in classes}
                self.owners[id(module)] = name, module
        self.before = {key: dict(getattr(owner, "__dict__", {})) for key, (_, owner) in self.owners.items()}
        self.kernels, self.finders, self.seen = set(torch.library._impls), list(sys.meta_path), set()

    def watch(self, **objects):
        for name, owner in objects.items():
            self.owners[id(owner)], self.before[id(owner)] = (name, owner), dict(vars(owner))

    def changes(self):
        kernels = [name.split("/") for name in torch.library._impls - self.kernels]
        names = {f"aten::{name}" for library, name, _ in kernels if library == "aten"}
        if sys.meta_path != self.finders:
            names.add("sys.meta_path")
        for key, (path, owner) in self.owners.items():
            before, now = self.before[key], getattr(owner, "__dict__", {})
            changed = [name for name in now.keys() | before.keys() if now.get(name) is not before.get(name)]
            names |= {f"{path}.{name}" for name in changed if is_code(before.get(name, now.get(name)))}
        return names

    def look(self, *_):
        self.seen |= self.changes()


def canonical(name):
    """With the module in which the class is defined."""
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path) if path.partition(".")[0] in PACKAGES else None
    return f"{owner.__module__}.{owner.__qualname__}.{attribute}" if isinstance(owner, type) else name


def build():
    return nn.Sequential(Mixed(), nn.Dropout(), nn.SyncBatchNorm(5))


def loop(model, optimizer, batches, look):
    for x, y in itertools.islice(batches, 1):
        loss = nn.functional.cross_entropy(model(x), y)
        look()
        loss.backward()
        optimizer.step()


def with_flags(spaces):
    if spaces:
        os.environ.update(
            HA_USE_ALL="1",
            HA_USE_FAST_GELU="1",
            HA_USE_DROPOUT="1",
            HA_DATALOADER_WORKERS="1",
            HA_PROFILING_ENABLE_MEMORY_SNAPSHOT="1",
            HA_PROFILING_PROFILE_FREQ="1",
            HA_COMM_TRACE_BUF_SIZE="10",
        )
        __import__("hyperacc.auto")
    model = build()
    loop(model, torch.optim.SGD(model.parameters(), 0.1), loader(), spaces.look if spaces else list)
    hyperacc.undo()


def with_accelerate(spaces):
    accelerator, model = accelerate.Accelerator(cpu=True), build()
    if spaces:
        hyperacc.HyperAccPlugin(async_checkpoint=True).attach(accelerator)
    parts = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader())
    loop(*parts, spaces.look if spaces else list)
    hyperacc.undo()


def with_lazy_logits(spaces):
    model = nn.Sequential(nn.Embedding(96, 4), nn.Linear(4, 96))
    tokens = torch.arange(96)
    nn.functional.cross_entropy((hyperacc.optimize(model) if spaces else model)(tokens), tokens).backward()
    if spaces:
        spaces.look()
    hyperacc.undo()


def with_lightning(spaces):
    if not spaces:
        module = Module(build)
        module.model.compile(backend="eager")
        return trainer(max_steps=1).fit(module, loader())
    callback = hyperacc.HyperAccCallback(compile=True, compile_backend="eager")
    job = trainer(
        callback, lightning.pytorch.callbacks.LambdaCallback(on_after_backward=spaces.look), max_steps=1
    )
    spaces.watch(trainer=job, strategy=job.strategy)
    return job.fit(Module(build), loader())


if __name__ == "__main__":
    ways = with_lightning, with_accelerate, with_flags, with_lazy_logits
    for way in ways:
        way(None)  # the libraries import lazily, and patch one another
    spaces, left = Namespaces(), set()
    for way in ways:
        way(spaces)
        left |= spaces.changes()
    listed = [canonical(name) for name in sys.argv[1:]]
    print(json.dumps({"during": sorted(spaces.seen), "after": sorted(left), "listed": listed}))
