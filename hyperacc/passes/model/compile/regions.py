"""Chooses the modules and methods at which compilation may start."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

from torch import nn

from hyperacc.runtime import interception

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_WRAPPERS = ("torch.nn.parallel", "torch.distributed")
#: Libraries whose base classes bring methods that are not part of the model's maths.
_FRAMEWORKS = ("torch.", "lightning", "pytorch_lightning", "peft.", "transformers.modeling_utils")


def _parameter_count(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _has_repeated_blocks(module: nn.Module) -> bool:
    for inner in module.modules():
        if isinstance(inner, (*_CONTAINERS, nn.Sequential)):
            blocks = [type(m) for m in inner.children() if next(m.children(), None) is not None]
            if len(set(blocks)) < len(blocks):
                return True
    return False


def _is_wrapper(module: nn.Module) -> bool:
    """Data-parallel and checkpoint wrappers run collectives and hooks around the model."""
    return any(cls.__module__.startswith(_WRAPPERS) for cls in type(module).__mro__)


def methods(module: nn.Module) -> tuple[str, ...]:
    """`forward`, and the other public methods that the model's author wrote."""
    stock = type(module)
    names = {"forward"} if stock.forward is not nn.Module.forward else set()
    # A LightningModule's own methods are steps, hooks and their helpers, which log.
    classes = () if is_lightning(module) else stock.__mro__
    for cls in classes:
        if issubclass(cls, nn.Module) and not cls.__module__.startswith(_FRAMEWORKS):
            names |= {name for name in vars(cls) if not name.startswith("_") and not hasattr(nn.Module, name)}
    found = {name: inspect.getattr_static(stock, name) for name in sorted(names)}
    return tuple(n for n, f in found.items() if inspect.isfunction(f) and not inspect.isgeneratorfunction(f))


def is_lightning(module: nn.Module) -> bool:
    return any(cls.__name__ == "LightningModule" for cls in type(module).__mro__)


def modules(root: nn.Module, threshold: int) -> list[nn.Module]:
    """Every module that a step might call first. At run time the outermost call compiles the rest.

    A module above `threshold` parameters is left out, so that its blocks compile one by one.
    """
    seen: set[int] = set()

    def visit(module: nn.Module, reached_directly: bool) -> Iterator[nn.Module]:
        if id(module) in seen:
            return
        seen.add(id(module))
        children = list(module.children())
        is_large = bool(children) and _parameter_count(module) > threshold
        split = is_large and (module is root or _has_repeated_blocks(module))
        stays_eager = isinstance(module, _CONTAINERS) or _is_wrapper(module)
        # The fused output layer and loss run outside any graph, or the logits would be materialised.
        stays_eager |= any(
            interception.is_intercepted(inner, "linear_cross_entropy") for inner in module.modules()
        )
        has_weights = next(module.parameters(), None) is not None
        if not (split or stays_eager) and has_weights and (children or reached_directly):
            yield module
        for child in children:
            yield from visit(child, (module is root and not split) or (stays_eager and reached_directly))

    return list(visit(root, reached_directly=True))
