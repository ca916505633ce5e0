"""Defers a norm's result until the model's next calls have shown what can run in the same pass.

The call of the norm takes its statistics, and returns a tensor that has its place in the graph but no values.
A residual sum or an activation of that tensor joins its kernel. The region's function mode sees every other
use, and has the values written first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperacc.compat.torch import optim
from hyperacc.guard.route import is_contiguous_float32
from hyperacc.ops.layers.norm_act import kernels
from hyperacc.ops.layers.norm_act.activations import READERS, Kind
from hyperacc.ops.layers.norm_act.excite import Excite
from hyperacc.ops.layers.norm_act.kernels import Norm
from hyperacc.ops.layers.norm_act.node import Intermediate, NormAct, Recipe
from hyperacc.ops.layers.transpose import image_strides
from hyperacc.outcomes import Outcome
from hyperacc.passes.model.channels_last.functions import Function, Kwargs
from hyperacc.passes.model.channels_last.region import Fuser
from hyperacc.passes.model.norm_act.checks import Checks
from hyperacc.runtime.weak import popping_ref

_NORMS = frozenset[Function]([F.batch_norm, F.group_norm])
_SUMS = frozenset[Function]([torch.add, Tensor.add, Tensor.add_])
_PRODUCTS = frozenset[Function]([torch.mul, Tensor.mul])
_IN_PLACE = frozenset[Function]([torch.relu_, Tensor.relu_, Tensor.add_])


@dataclass(slots=True)
class _Deferred:
    """What the values of one result will be computed from."""

    recipe: Recipe
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor
    is_grad_enabled: bool
    residual: Tensor | None = None
    marks: Tensor | None = None
    #: Made once a later node skips it.
    intermediate: Intermediate | None = None
    #: Its death takes this entry out of the table.
    result: weakref.ref[Tensor] | None = None

    def continued(self, recipe: Recipe, **changes: Any) -> _Deferred:
        """For a result that is computed from this one."""
        if not recipe.is_in_place:
            self.intermediate = self.intermediate or Intermediate()
            recipe.skipped = self.intermediate, *self.recipe.skipped
        return replace(self, recipe=recipe, intermediate=None, **changes)

    def new_node(self, source: Tensor | None = None) -> Tensor:
        tensors = self.x, self.weight, self.bias, self.residual
        return NormAct.apply(source, *tensors, self.stats, self.marks, self.recipe)

    def fill(self, y: Tensor) -> Tensor:
        recipe = self.recipe
        return kernels.fill(y, recipe.norm, recipe.activation, self.x, self.stats, self.residual, self.marks)


def _is_image(x: object) -> TypeGuard[Tensor]:
    """A float32 image on the CPU that is in channels_last, and not contiguous as well."""
    if not (type(x) is Tensor and x.is_cpu and x.dtype is torch.float32 and x.layout is torch.strided):
        return False
    is_dense = not (x.is_nested or x.is_neg()) and x.dim() == 4
    return is_dense and x.stride() == image_strides(x.shape, True) and not x.is_contiguous()


def _is_plain(t: Any, shape: tuple[int, ...]) -> bool:
    return (
        type(t) in (nn.Parameter, Tensor) and is_contiguous_float32(t) and t.shape == shape and not t.is_neg()
    )


def _read_batch_norm(args: Any, kwargs: Kwargs) -> tuple[Norm, Any, float] | None:
    """The norm, its running statistics and their momentum. None for any call that torch might refuse."""
    x, *running = args
    training, momentum, eps = kwargs["training"], kwargs["momentum"], kwargs["eps"]
    is_tracked = all(_is_plain(t, x.shape[1:2]) and not t.requires_grad for t in running)
    if not (is_tracked or (training and running[0] is running[1] is None)) or type(training) is not bool:
        return None
    is_valid = type(momentum) in (int, float) and momentum >= 0 and type(eps) is float and eps > 0
    return (Norm(eps, is_frozen=not training), running, momentum) if is_valid else None


def _read_group_norm(args: Any, kwargs: Kwargs) -> tuple[Norm, Any, float] | None:
    (x, groups), eps = args, kwargs["eps"]
    is_valid = (
        type(groups) is int and groups > 0 and x.shape[1] % groups == 0 and type(eps) is float and eps > 0
    )
    return (Norm(eps, groups), (None, None), 0.0) if is_valid else None


class Deferring(Fuser):
    """For one call of a region."""

    functions = _NORMS.union(_SUMS, _PRODUCTS, READERS)

    def __init__(self, checks: Checks, outcome: Outcome, min_values: int) -> None:
        self._checks, self._outcome, self._min_values = checks, outcome, min_values
        self.deferred: dict[int, _Deferred] = {}

    def answer(
        self, function: Function, args: Any, kwargs: Kwargs, converted: Container[int]
    ) -> Tensor | None:
        if function in _NORMS:
            return self._normalise(
                _read_batch_norm if function is F.batch_norm else _read_group_norm, args, kwargs
            )
        if function in READERS:
            return self._activate(function, args, kwargs)
        # Among other layouts, the strides of stock's result and gradients follow rules of their own.
        if kwargs or len(args) != 2:
            return None
        if function in _SUMS:
            return (
                self._add(function, *args) if id(args[0]) in converted and id(args[1]) in converted else None
            )
        x, scale = args if id(args[0]) in converted and _is_image(args[0]) else args[::-1]
        return self._scale(x, scale, id(scale) in converted) if id(x) in converted else None

    def fill(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if deferred := self.deferred.pop(id(tensor), None):
                deferred.fill(tensor)
                if deferred.intermediate and tensor.requires_grad:
                    deferred.intermediate.expose(tensor)

    def fill_all(self) -> None:
        for deferred in list(self.deferred.values()):
            if deferred.result and (tensor := deferred.result()) is not None:
                self.fill([tensor])

    def _defer(self, y: Tensor, deferred: _Deferred) -> Tensor:
        deferred.result = popping_ref(y, self.deferred)
        self.deferred[id(y)] = deferred
        return y

    def _joinable(self, tensor: object) -> _Deferred | None:
        deferred = self.deferred.get(id(tensor))
        return deferred if deferred and deferred.is_grad_enabled == torch.is_grad_enabled() else None

    def _normalise(self, read: Callable[..., Any], args: Any, kwargs: Kwargs) -> Tensor | None:
        x, weight, bias = args[0], kwargs["weight"], kwargs["bias"]
        if not _is_image(x) or x.numel() < self._min_values or (settings := read(args, kwargs)) is None:
            return None
        norm, running, momentum = settings
        if not all(
            t is None or _is_plain(t, x.shape[1:2]) for t in (weight, bias)
        ) or not self._checks.allows(norm):
            return None
        self.fill([x])
        if (stats := kernels.statistics(norm, x, weight, bias, running, momentum)) is None:
            return None  # torch's sums decide between infinity and NaN
        self._outcome.calls += 1
        deferred = _Deferred(Recipe(norm), x, weight, bias, stats, torch.is_grad_enabled())
        return self._defer(deferred.new_node(), deferred)

    def _add(self, function: Function, left: Tensor, right: Tensor) -> Tensor | None:
        y, residual = (left, right) if function in _IN_PLACE or id(left) in self.deferred else (right, left)
        deferred = self._joinable(y)
        if not deferred or deferred.residual is not None or residual is y:
            return None
        norm = deferred.recipe.norm
        if not (
            _is_image(residual) and residual.shape == y.shape and self._checks.allows(norm, has_residual=True)
        ):
            return None
        self.fill([residual])
        self._outcome.count("residuals")
        recipe = Recipe(norm, adds=True, is_in_place=function in _IN_PLACE)
        summed = deferred.continued(recipe, residual=residual, marks=kernels.empty_marks(norm, y))
        return self._defer(summed.new_node(y), summed)

    def _activate(self, function: Function, args: Any, kwargs: Kwargs) -> Tensor | None:
        if len(args) != 1 or "out" in kwargs or not (deferred := self._joinable(y := args[0])):
            return None
        activation = READERS[function](**{name: value for name, value in kwargs.items() if name != "inplace"})
        norm, has_residual = deferred.recipe.norm, deferred.residual is not None
        if activation is None or (has_residual and activation.kind is not Kind.CLAMP):
            return None
        if not self._checks.allows(norm, activation.kind, has_residual):
            return None
        self._outcome.count("activations")
        if function in _IN_PLACE or kwargs.get("inplace"):
            deferred.recipe.activation = activation  # nothing has read y, so its node can stand for both
            self.deferred.pop(id(y)).fill(y)
            if not y.is_inference():
                optim.raise_versions([y])
            return y
        marks = kernels.empty_marks(norm, y) if has_residual else None
        activated = deferred.continued(Recipe(norm, activation), marks=marks)
        return activated.fill(activated.new_node(y))

    def _scale(self, x: Tensor, scale: Tensor, is_scale_converted: bool) -> Tensor | None:
        if not (_is_image(x) and x.numel() >= self._min_values and _is_plain(scale, (*x.shape[:2], 1, 1))):
            return None
        if not (is_scale_converted or scale.stride() == image_strides(scale.shape, channels_last=False)):
            return None
        # Where one factor needs no gradient, torch does not save the other, and the job may write to it.
        if not (x.requires_grad and scale.requires_grad and self._checks.allows_scale()):
            return None
        self.fill([x])
        self._outcome.count("scales")
        return Excite.apply(x, scale)
