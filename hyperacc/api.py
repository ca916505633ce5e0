"""`optimize`, for plain loops."""

from __future__ import annotations

import os
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hyperacc import engine
from hyperacc.hardware.devices import device_of, likely_device
from hyperacc.options import resolve
from hyperacc.passes import Job, Phase

Target = TypeVar("Target")

#: The engines that `optimize` has started, so that equal options share one.
_engines: list[engine.Engine] = []


def optimize(target: Target, *, config: str | os.PathLike[str] | None = None, **options: Any) -> Target:
    """Speed up a model or an optimizer in place and return it, or return a tuned copy of a DataLoader.

    Move a model to its device first. Optimizing a model also tunes the host. Everything stays in place
    until `undo()`. `config` is a YAML or TOML file, and every option can be given as a keyword.
    """
    if not isinstance(target, nn.Module | Optimizer | DataLoader):
        raise TypeError(
            f"optimize takes a torch Module, Optimizer or DataLoader, got {type(target).__name__}"
        )
    resolved = resolve(options, config)
    _engines[:] = [known for known in _engines if known in engine.live]
    runner = next((known for known in _engines if known.options == resolved), None)
    if runner is None:
        _engines.append(runner := engine.Engine(resolved))
    if resolved.active:
        runner.follow_optimizers()
    if isinstance(target, DataLoader):
        return runner.tuned(target, engine.last_job() or Job(likely_device()))
    job = Job(device_of(target))
    if isinstance(target, Optimizer):
        runner.run(Phase.OPTIMIZER, target, job)
    else:
        runner.take_model(target, job)
    return target
