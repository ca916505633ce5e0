"""Checkpoints one call of a block, so that its recomputation sees what forward saw and changes nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hyperacc.compat import transformers
from hyperacc.compat.torch.modules import buffers_of, forward_hooks, has_hooks_within
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.guard import inspection
from hyperacc.passes.model import blocks
from hyperacc.passes.model.recompute.arguments import copied

#: Buffers up to this size are always copied. A larger one is, if the block was seen to change it.
_SMALL_BYTES = 1 << 16
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")


@dataclass
class Habits:
    """What blocks of one kind, and their callers, were seen to write to."""

    #: None until a call has shown it.
    input_is_written: bool | None = None
    changed_buffers: set[tuple[int, str]] | None = None


def obstacle(block: nn.Module) -> str | None:
    """Why a second run of the block might not repeat the first. Ranks decide alone, so none may talk."""
    parts, has_peers = (
        list(block.modules()),
        torch.distributed.is_available() and torch.distributed.is_initialized(),
    )
    if not all(map(inspection.can_probe, parts)):
        return "draws from a generator that is not torch's own"
    for part in parts if has_peers else ():
        if (
            isinstance(part, nn.SyncBatchNorm)
            or blocks.is_wrapper(part)
            or inspection.mentions(part, *_COLLECTIVES)
        ):
            return "may run a collective"
    if any(hasattr(parameter, "placements") for parameter in block.parameters()):
        return "has parameters that are split across ranks"
    return None


def has_foreign_hooks(block: nn.Module) -> bool:
    """They would run twice."""
    if not has_hooks_within(block):
        return False
    hooks = [hook for part in block.modules() if part is not block for hook in forward_hooks(part)]
    return not hooks or any(getattr(hook, "__module__", None) != transformers.OUTPUT_HOOKS for hook in hooks)


def _fresh(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict, set) else value


class _State:
    """The attributes and buffers of a block's modules, from before its call."""

    def __init__(self, block: nn.Module, habits: Habits) -> None:
        self._modules = list(block.modules())
        self._attributes = [
            {k: v if k[0] == "_" else _fresh(v) for k, v in vars(m).items()} for m in self._modules
        ]
        self._buffers = [dict(buffers_of(module)) for module in self._modules]
        self._copies: dict[tuple[int, str], Tensor] = {}
        for index, tables in enumerate(zip(self._attributes, self._buffers, strict=True)):
            for name, t in (item for table in tables for item in table.items()):
                may_change = habits.changed_buffers is None or (index, name) in habits.changed_buffers
                if type(t) is Tensor and not t.requires_grad and (may_change or t.nbytes <= _SMALL_BYTES):
                    self._copies[index, name] = t.clone()

    def changed_buffers(self) -> set[tuple[int, str]]:
        large = {key: before for key, before in self._copies.items() if before.nbytes > _SMALL_BYTES}
        now = {(i, name): (self._attributes[i] | self._buffers[i])[name] for i, name in large}
        same = [key for key, before in large.items() if torch.equal(before, now[key])]
        for key in same:
            del self._copies[key], large[key]
        return set(large)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, module in enumerate(self._modules):
                tables = (vars(module), self._attributes[index]), (buffers_of(module), self._buffers[index])
                for table, before in tables:
                    stack.callback(_assign, table, dict(table))
                    _assign(table, {name: self._value(index, name, value) for name, value in before.items()})
            yield

    def _value(self, index: int, name: str, value: Any) -> Any:
        if (index, name) in self._copies:
            return self._copies[index, name].clone()
        return value if name[0] == "_" else _fresh(value)


def _assign(table: dict[str, Any], contents: dict[str, Any]) -> None:
    for name in table.keys() - contents.keys():
        del table[name]
    table.update(contents)


def checkpointed(
    forward: Callable[..., Any], block: nn.Module, x: Tensor, args: Any, kwargs: Any, habits: Habits
) -> Any:
    """`forward(block, *args, **kwargs)`, keeping only the arguments. `x` is the first tensor among them."""
    is_copied = habits.input_is_written is not False
    kept = x.clone() if is_copied else x
    version, state = version_counter(kept), _State(block, habits)
    snapshot = copied((args, kwargs), {id(x): kept})
    # The real arguments may come to hold the results, so the recomputation must not keep them.
    first = [(args, kwargs)]

    def run(_: Tensor) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(block, *args, **kwargs)
        if version_counter(kept) != version:
            raise RuntimeError(f"recompute: the input of {type(block).__name__} was modified in place")
        args, kwargs = copied(snapshot, {id(kept): kept.clone() if is_copied else kept})
        with state.restored():
            return forward(block, *args, **kwargs)

    # torch learns from its tensor which device's generator to rewind.
    result = checkpoint(run, x.detach().new_empty(0), use_reentrant=False)
    if habits.changed_buffers is None:
        habits.changed_buffers = state.changed_buffers()
    return result
