"""Chooses the modules and methods at which compilation may start."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterator

from torch import nn

from hyperacc.passes.model import blocks

#: Libraries whose base classes bring methods that are not part of the model's maths.
_FRAMEWORKS = ("torch.", "lightning", "pytorch_lightning", "peft.", "transformers.modeling_utils")
#: Beside a model's blocks, a module with fewer layers does not repay a graph of its own.
_FEWEST_LAYERS = 3

GENERATE = "generate"


class Role(enum.Enum):
    #: Compiled wherever eager code calls it.
    REGION = enum.auto()
    #: Compiled only where a step enters the model through it.
    ENTRY = enum.auto()
    #: Runs eagerly around the regions within it.
    PARENT = enum.auto()


def _parameter_count(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _layer_count(module: nn.Module) -> int:
    layers = (inner for inner in module.modules() if not isinstance(inner, nn.Embedding))
    weights = (p for inner in layers for p in inner.parameters(recurse=False))
    return sum(nn.parameter.is_lazy(p) or p.dim() > 1 for p in weights)


def methods(module: nn.Module) -> tuple[str, ...]:
    """`forward`, `generate`, and the other public methods that the model's author wrote."""
    stock = type(module)
    names = {"forward"} if stock.forward is not nn.Module.forward else set()
    names |= {GENERATE} if hasattr(stock, GENERATE) else set()
    # A LightningModule's own methods are steps, hooks and their helpers, which log.
    classes = () if is_lightning(module) else stock.__mro__
    for cls in classes:
        if issubclass(cls, nn.Module) and not cls.__module__.startswith(_FRAMEWORKS):
            names |= {name for name in vars(cls) if not name.startswith("_") and not hasattr(nn.Module, name)}
    found = {name: inspect.getattr_static(stock, name) for name in sorted(names)}
    return tuple(n for n, f in found.items() if inspect.isfunction(f) and not inspect.isgeneratorfunction(f))


def is_lightning(module: nn.Module) -> bool:
    return any(cls.__name__ == "LightningModule" for cls in type(module).__mro__)


def roles(root: nn.Module, threshold: int, always_by_block: bool) -> list[tuple[nn.Module, Role]]:
    """Every module that a step might call eagerly. At run time the outermost region compiles the rest.

    A module above `threshold` parameters is compiled block by block, and with `always_by_block` any is.
    """
    seen: set[int] = set()
    repeated = set(map(id, blocks.blocks_of(root)))

    def is_split(module: nn.Module) -> bool:
        is_large = blocks.has_children(module) and _parameter_count(module) > threshold
        has_blocks = any(id(inner) in repeated for inner in module.modules() if inner is not module)
        return (is_large and module is root) or (has_blocks and (is_large or always_by_block))

    def visit(module: nn.Module, is_direct: bool, in_region: bool) -> Iterator[tuple[nn.Module, Role]]:
        if id(module) in seen or next(module.parameters(), None) is None:
            return
        seen.add(id(module))
        is_passive = isinstance(module, blocks.CONTAINERS) or blocks.is_wrapper(module)
        if is_passive or is_split(module):
            role = Role.PARENT
        elif not blocks.has_children(module):
            role = Role.ENTRY
        elif in_region or id(module) in repeated or _layer_count(module) >= _FEWEST_LAYERS:
            role = Role.REGION
        else:
            role = Role.ENTRY
        if not is_passive and (is_direct or blocks.has_children(module)):
            yield module, role
        for child in module.children():
            is_child_direct = module is root or (is_passive and is_direct)
            yield from visit(child, is_child_direct, in_region or role is Role.REGION)

    return list(visit(root, is_direct=True, in_region=False))
