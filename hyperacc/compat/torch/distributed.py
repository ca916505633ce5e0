"""Process groups, their store and timeouts, and the flight recorder."""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from hyperacc.compat import Private
from hyperacc.runtime.imports import module_name

_C10D = "torch.distributed.distributed_c10d"
_DEFAULT_STORE = Private(_C10D, "_get_default_store")
_GROUPS = Private(_C10D, "_world.pg_group_ranks", "flight recorder", "train_timeout_seconds")
#: FSDP sets it on every module whose weights it shards.
_MANAGED = Private("torch._dynamo.variables.builder", "VariableBuilder._is_fsdp_managed_module", since="2.8")
_DUMPERS = [
    Private("torch._C", "_distributed_c10d._dump_fr_trace", since="2.8"),
    Private("torch._C", "_distributed_c10d._dump_nccl_trace"),
    Private("torch_npu", "_C._distributed_c10d._dump_hccl_trace"),
]
Private(_C10D, "ProcessGroup._get_backend", "train_timeout_seconds")
Private(_C10D, "ProcessGroup._device_types", "train_timeout_seconds")
Private(_C10D, "ProcessGroupGloo._Options._timeout", "train_timeout_seconds")
Private(_C10D, "ProcessGroupGloo._set_default_timeout")

#: Gives the logger that gets a dict with the key "error" for each collective that raises.
collective_logger = Private("torch.distributed.c10d_logger", "_c10d_logger", "flight recorder").get


def all_gather(gathered: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    """Fill a flat tensor by the collective that torch's SyncBatchNorm uses."""
    dist = torch.distributed
    # Gloo may lack the flat form: https://github.com/pytorch/pytorch/pull/104681
    if own.is_cpu or (not torch.compiler.is_compiling() and dist.get_backend(group) == "gloo"):
        dist.all_gather(list(gathered.split(len(own))), own, group=group)
    elif hasattr(dist, "all_gather_single"):
        dist.all_gather_single(gathered, own, group=group)
    else:
        dist.all_gather_into_tensor(gathered, own, group=group)


def is_fsdps(hook: object) -> bool:
    """FSDP's hooks gather and free parameters. They look at no output and no gradient."""
    return module_name(getattr(hook, "func", hook)).startswith("torch.distributed")


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """True if FSDP may free the memory of its weights."""
    return vars(module).get(_MANAGED.name, False)


def default_store() -> Any:
    """The default process group's key-value store, or None without a group."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return _DEFAULT_STORE.require()()


def _groups() -> dict[Any, Any]:
    """Each process group, with its members' global ranks."""
    return dict(_GROUPS.get({}))


def process_groups() -> list[tuple[str, str, list[int]]]:
    """Each group's name, description and members."""
    return [(g.group_name, getattr(g, "group_desc", ""), list(ranks)) for g, ranks in _groups().items()]


def set_collective_timeouts(timeout: timedelta) -> Callable[[], None]:
    """Sets the timeout of every process group, and returns the inverse."""

    def assign(backend: Any, value: timedelta) -> None:
        (getattr(backend, "_set_default_timeout", None) or backend.set_timeout)(value)

    def backends() -> dict[tuple[str, str], Any]:
        return {(g.group_name, on.type): g._get_backend(on) for g in _groups() for on in g._device_types}

    # By name, because a backend that outlives `destroy_process_group` keeps its threads and sockets.
    before = {key: getattr(getattr(b, "options", None), "_timeout", None) for key, b in backends().items()}
    for backend in backends().values():
        assign(backend, timeout)

    def restore() -> None:
        for key, backend in backends().items():
            if earlier := before.get(key):
                assign(backend, earlier)

    return restore


def recorded_collectives() -> list[bytes]:
    """The flight recorders' pickles. Gloo, NCCL and HCCL each have their own."""
    return [dump.get()() for dump in _DUMPERS if dump.library in sys.modules and dump.get()]
