"""The pass that `padding` and `shared_prefix` derive from. The two share one `Skipper` for each model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hyperacc.compat.torch.compiler import is_compiled
from hyperacc.passes.base import Pass
from hyperacc.passes.model.overrides import Override
from hyperacc.passes.model.skipping import operators
from hyperacc.passes.model.skipping.skipper import Skipper, has_matrix
from hyperacc.runtime.edits import Edits, Shared

#: By the id of the model.
_skippers: dict[int, Shared[Skipper]] = {}


class _Server:
    has_served = True

    def __init__(self, answer: Callable[..., object]) -> None:
        self._answer = answer

    def __call__(self, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        return self._answer(stock, *args, **kwargs)


class Skipping(Pass):
    def against_skipping(self, model: nn.Module) -> str | None:
        """Why forward cannot leave rows out."""
        if self.device.dispatch_key is None:
            return f"it is not known to keep the random numbers on {self.device.kind}"
        if not any(map(has_matrix, model.modules())):
            return "the model has no row-wise layer"
        if is_compiled(model):
            return "the model is already compiled"
        return None

    def needs_history(self) -> str | None:
        """Why auto cannot act on what earlier steps have shown."""
        if self.auto and torch.are_deterministic_algorithms_enabled():
            return "under deterministic algorithms, a resumed run must compute what the whole one would"
        return None

    def skipper(self, model: nn.Module) -> Skipper:
        key, names = id(model), ["scaled_dot_product_attention", "dropout"]
        # nn.MultiheadAttention and its like multiply by their weights without calling a module.
        if any(has_matrix(module) and not isinstance(module, nn.Linear) for module in model.modules()):
            names.append("linear")
        backend, waiting = self.device.dispatch_key, [model]
        overrides = [
            Override("padding", n, _Server(getattr(operators, n)), composite_on=backend) for n in names
        ]

        def override() -> None:
            for each in overrides:
                each.install()

        def install(edits: Edits) -> Skipper:
            edits.on_undo(lambda: _skippers.pop(key))
            for each in overrides:
                edits.on_undo(each.remove)
            skipper = Skipper(self, waiting[0], edits)
            skipper.on_first_use = override  # they cost every caller in the process a few microseconds
            return skipper

        self.outcome.count_rows(0, 0)
        try:
            return _skippers.setdefault(key, Shared(install)).acquire(self.edits)
        finally:
            waiting.clear()  # the model must not be kept alive
