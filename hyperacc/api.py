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
    """Speed up a model, an optimizer or a DataLoader of a plain training loop.

    - `target`: an `nn.Module`, an `Optimizer` or a `DataLoader`. Move a model to its device first, and
      optimize it before you wrap it in DDP or FSDP.
    - `config`: the path of a YAML or TOML file of options.
    - `options`: any option as a keyword, such as `compile=False`. Keywords override the file.

    Returns the same model or optimizer, changed in place. For a DataLoader it returns a tuned copy, or the
    same loader if nothing should change. Optimizing a model also tunes the process: its garbage collector,
    memory allocator and CPU binding. The changes stay until `undo()`.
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
