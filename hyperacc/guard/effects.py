"""Keeps a probe from changing the job. Code that could is not run, and so not replaced."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from hyperacc.compat.torch import modes, subclass
from hyperacc.runtime import nested
from hyperacc.runtime.weak import WeakIdSet

#: The instructions and functions that set or delete an attribute or a global.
_SETS_A_NAME = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
_SETTERS = {"setattr", "delattr", "__setattr__", "__dict__", "globals", "vars", "register_buffer"}
#: Those that change a list, a dict or a set. Code that reads any other container is not probed at all.
_SETS_AN_ITEM = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_MUTATORS = """append extend insert pop popitem remove clear sort reverse update setdefault add discard
    difference_update intersection_update symmetric_difference_update move_to_end __setitem__"""


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions, lambdas and comprehensions which are defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


@functools.lru_cache(maxsize=4096)
def _writes(function: types.CodeType) -> tuple[bool, bool]:
    """Whether it may set a name that outlives its call, and whether it may change a container."""
    steps = [step for code in with_nested(function) for step in dis.get_instructions(code)]
    names = {name for code in with_nested(function) for name in code.co_names}
    sets_a_name = not _SETTERS.isdisjoint(names) or any(
        step.opname in _SETS_A_NAME or (step.opname == "STORE_DEREF" and step.argval in function.co_freevars)
        for step in steps
    )
    sets_an_item = not names.isdisjoint(_MUTATORS.split()) or any(
        step.opname in _SETS_AN_ITEM or step.opname.startswith("INPLACE_") or step.argrepr in ("+=", "|=")
        for step in steps
    )
    return sets_a_name, sets_an_item


def may_change_python_state(codes: list[types.CodeType], reachable: list[Any]) -> bool:
    """For all the code that a call can run, and all the values that it can read."""
    has_container = any(isinstance(value, list | dict | set) for value in reachable)
    return any(
        sets_a_name or (sets_an_item and has_container) for sets_a_name, sets_an_item in map(_writes, codes)
    )


class OwnTensorsOnly(modes.NoRandomDraws):
    """Also stops this thread's code before it writes to a tensor that was not made under this mode."""

    def __init__(self) -> None:
        super().__init__()
        self._own: WeakIdSet[torch.UntypedStorage] = WeakIdSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(storage not in self._own for storage in written_storages(op, args, kwargs or {})):
            raise RuntimeError(f"it writes to a tensor of the job's in {op.overloadpacket.__name__}")
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if not op.is_view or op is torch.ops.aten.lift_fresh.default:  # which is `torch.tensor`
            for storage in _storages(result):
                self._own.add(storage)
        return result


def written_storages(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.UntypedStorage]:
    """The memory that this call of an operator may write to."""
    # BatchNorm's schemas do not admit that it writes to the running statistics.
    is_batch_norm = op.name().endswith(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"))
    return _storages(args[3:5] if is_batch_norm else subclass.written(op, args, kwargs))


def _storages(value: object) -> list[torch.UntypedStorage]:
    return [t.untyped_storage() for t in nested.tensors(value) if t.layout is torch.strided]
