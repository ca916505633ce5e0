"""What a module keeps to itself: its hooks, its tables of members, and BatchNorm's base class."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from hyperacc.compat import Private
from hyperacc.runtime.imports import module_name

_IS_FULL = Private("torch.nn", "Module._is_full_backward_hook", "capture")


def _attribute(name: str) -> str:
    return Private("torch.nn", f"Module.{name}", "model").name


#: A module's own tables, by name. Unlike `named_children` and its kin, they keep repeats and None.
TABLES = [_attribute(name) for name in ("_modules", "_parameters", "_buffers")]
children_of, parameters_of, buffers_of = map(operator.attrgetter, TABLES)

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
#: Each kind's table on a module, and the one for all modules.
_HOOKS = [
    (_attribute(name), Private("torch.nn.modules.module", f"_global{name}", "model").name)
    for name in (*_FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")
]
_own_hooks, _shared_hooks = (operator.attrgetter(*names) for names in zip(*_HOOKS, strict=True))

BatchNormBase: Any = Private("torch.nn.modules.batchnorm", "_BatchNorm", "syncbn").get(torch.nn.Module)
Private("torch.nn.modules.batchnorm", "_BatchNorm._check_input_dim", "syncbn")  # its subclasses define it
_DDP_CHECK = Private("torch.nn.parallel", "DistributedDataParallel._passing_sync_batchnorm_handle")


def wrap_sync_batchnorm_check(wrap: Callable[..., None], around: Callable[..., None]) -> None:
    """Wrap the method, of `(ddp, model)`, in which DDP refuses SyncBatchNorm on CPU."""
    if _DDP_CHECK.exists:
        wrap(_DDP_CHECK.owner(), _DDP_CHECK.name, around)


def weight_names(module: torch.nn.Module) -> list[str]:
    """Those of its own parameters and buffers. Dynamo can trace this, unlike an `attrgetter`."""
    return [name for table in TABLES[1:] for name in getattr(module, table)]


def is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(_own_hooks(module)[-1] or _shared_hooks(torch.nn.modules.module)[-1])


def has_hooks(module: torch.nn.Module) -> bool:
    """True if calling the module does more than its class's `forward`."""
    try:
        if "forward" in vars(module) or any(_shared_hooks(torch.nn.modules.module)):
            return True
        return any(_own_hooks(module)) and not has_only_idle_zero3_hooks(module)
    except AttributeError:
        return True


def has_only_idle_zero3_hooks(module: torch.nn.Module) -> bool:
    """True if its only hooks are ZeRO-3's, which would gather parameters that it does not have."""
    hooks = own_hooks(module)
    are_zeros = all(module_name(hook).startswith("deepspeed.") for hook in hooks)
    return bool(hooks) and are_zeros and not (parameters_of(module) or children_of(module))


def has_hook_on_last_node(module: torch.nn.Module) -> bool:
    """True for `register_backward_hook`, whose hook gets the gradients of the module's last operator."""
    return _IS_FULL.of(module) is False and has_backward_hooks(module)


def global_hooks() -> list[Any]:
    return [hook for table in _shared_hooks(torch.nn.modules.module) for hook in table.values()]


def own_hooks(module: torch.nn.Module) -> list[Any]:
    return [hook for table in _own_hooks(module) for hook in table.values()]


def hooks_within(module: torch.nn.Module) -> list[Any]:
    """The hooks that run during the module's `forward`. It is quick enough for every call."""
    parts = [child for child in children_of(module).values() if child is not None]
    tables = list(_shared_hooks(torch.nn.modules.module)) if parts else []
    for part in parts:
        if any(own := _own_hooks(part)):
            tables += own
        if children := children_of(part):
            parts += [child for child in children.values() if child is not None]
    return [hook for table in tables for hook in table.values()]
