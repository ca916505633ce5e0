"""Finds the blocks that a model repeats. `compile` and `recompute` act on one at a time."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Hashable, Iterator

from torch import nn

from hyperacc.runtime.imports import module_name

CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_LISTS = (*CONTAINERS, nn.Sequential)
_WRAPPERS = ("torch.nn.parallel", "torch.distributed")
#: Their modules are layers, however many of one class a model has.
_LAYER_LIBRARIES = ("torch.", "peft.")


def is_wrapper(module: nn.Module) -> bool:
    """Data-parallel and checkpoint wrappers run collectives and hooks around the model."""
    return module_name(inspect.unwrap(type(module).forward)).startswith(_WRAPPERS)


def kind_of(module: nn.Module) -> Hashable:
    """Equal for blocks of one class whose parameters have equal shapes."""
    shapes = tuple(p.shape for p in module.parameters() if not nn.parameter.is_lazy(p))
    cls: type = type(module)
    return cls, hash(shapes)


def size_of(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def unwrapped(module: nn.Module) -> nn.Module:
    while is_wrapper(module) and len(children := list(module.children())) == 1:
        module = children[0]
    return module


def _repeated_children(parent: nn.Module) -> list[nn.Module]:
    children = [unwrapped(child) for child in parent.children()]
    found = [m for m in children if has_children(m) and next(m.parameters(), None) is not None]
    found = [m for m in found if not isinstance(m, CONTAINERS)]
    if not isinstance(parent, _LISTS):
        found = [m for m in found if not type(m).__module__.startswith(_LAYER_LIBRARIES)]
    counts = collections.Counter(map(type, found))
    return [m for m in found if counts[type(m)] > 1]


def _has_equal_blocks(module: nn.Module) -> bool:
    lists = (inner for inner in module.modules() if isinstance(inner, _LISTS))
    kinds = ([*map(kind_of, _repeated_children(inner))] for inner in lists)
    return any(len(set(some)) < len(some) for some in kinds)


def _has_list_of_blocks(module: nn.Module) -> bool:
    return any(isinstance(child, nn.ModuleList) and _repeated_children(child) for child in module.children())


def _outermost(parent: nn.Module) -> Iterator[nn.Module]:
    repeated = _repeated_children(parent)
    # Stages in a list differ from each other, and towers are in none. Each repeats the real block.
    are_equal = len(set(map(kind_of, repeated))) < len(repeated) and isinstance(parent, _LISTS)
    # So do whole models in a list, such as a policy and its reference.
    parts = (part for child in repeated for part in child.modules())
    are_equal = are_equal and not any(isinstance(part, nn.Embedding) for part in parts)
    are_towers = not isinstance(parent, _LISTS) and any(map(_has_list_of_blocks, repeated))
    are_stages = are_towers or (not are_equal and any(map(_has_equal_blocks, repeated)))
    for child in map(unwrapped, parent.children()):
        is_repeated = any(child is block for block in repeated)
        inner = [] if is_repeated and not are_stages else list(_outermost(child))
        yield from inner or ([child] if is_repeated else [])


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """In the model's order. None lies within another."""
    return list({id(block): block for block in _outermost(model)}.values())
