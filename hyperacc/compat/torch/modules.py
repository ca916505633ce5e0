"""What a module keeps to itself: its hooks, and BatchNorm's base class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

BatchNormBase = torch.nn.modules.batchnorm._BatchNorm


def wrap_sync_batchnorm_check(wrap: Callable[..., None], around: Callable[..., None]) -> None:
    """Wrap the method, of `(ddp, model)`, in which DDP refuses SyncBatchNorm on CPU."""
    ddp, name = torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"
    if hasattr(ddp, name):
        wrap(ddp, name, around)


def is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [
        hook
        for name in ("_forward_pre_hooks", "_forward_hooks")
        for hook in getattr(module, name, {}).values()
    ]


def has_hooks(module: torch.nn.Module) -> bool:
    """True if calling the module does more than its class's `forward`."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    shared = torch.nn.modules.module
    return "forward" in vars(module) or any(
        getattr(module, name, True) or getattr(shared, f"_global{name}", None) for name in names
    )
