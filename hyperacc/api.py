"""`optimize`, for plain loops."""

import os
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import Unpack

from hyperacc import engine
from hyperacc.hardware.devices import device_of, likely_device
from hyperacc.options import resolve
from hyperacc.options.keywords import Keywords
from hyperacc.passes import Job, Phase

Target = TypeVar("Target")


def optimize(
    target: Target, *, config: str | os.PathLike[str] | None = None, **options: Unpack[Keywords]
) -> Target:
    """Speed up a model or an optimizer in place and return it, or return a tuned copy of a DataLoader.

    Move a model to its device first. Optimizing a model also tunes the host. Everything stays in place
    until `undo()`. `config` is a YAML or TOML file, and every option can be given as a keyword.
    """
    if not isinstance(target, nn.Module | Optimizer | DataLoader):
        got = type(target).__name__
        raise TypeError(f"optimize takes a torch Module, Optimizer or DataLoader, got {got}")
    runner = engine.reused(resolve(options, config))
    if runner.options.active:
        runner.follow_loop()
    if isinstance(target, DataLoader):
        return runner.tuned_loader(target, engine.last_job() or Job(likely_device()))
    job = Job(device_of(target))
    if isinstance(target, Optimizer):
        runner.run(Phase.OPTIMIZER, target, job)
    else:
        runner.take_model(target, job)
    return target
