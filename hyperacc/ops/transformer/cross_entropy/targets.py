"""Finds cross-entropy: `F.cross_entropy`, `nn.CrossEntropyLoss`, and the causal-LM loss of transformers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.guard import Guard, Policy, inspection
from hyperacc.guard.replacement import (
    Context,
    HasHostCopy,
    Replacement,
    Tensors,
    leading_index,
    shapes_and_dtypes,
)
from hyperacc.guard.sites import (
    Args,
    Found,
    FunctionSite,
    Fusion,
    Interceptor,
    Kwargs,
    OperatorSite,
    Site,
    interceptor,
)
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.ops.transformer.cross_entropy import REDUCTIONS, cross_entropy


class _Loss(Replacement[Context, Tensor, Tensor]):
    """Its tensors are the logits [..., classes] and the class indices [...]."""

    operators = ("cross_entropy",)

    def cache_key(self, logits: Tensor, target: Tensor) -> Hashable:
        return shapes_and_dtypes(logits), target.dtype, target.shape == logits.shape[:-1]

    def backend(self, logits: Tensor, target: Tensor) -> str | None:
        fits = target.dtype == torch.int64 and target.shape == logits.shape[:-1]
        has_kernel = logits.is_floating_point() and logits.dim() > 1 and logits.dtype != torch.float64
        return super().backend(logits, target) if fits and has_kernel else None

    def sample(self, logits: Tensor, target: Tensor) -> Tensors:
        index = leading_index(target, keep=0, elements=16)
        target = target[index].clone()
        target[..., 1::2].clamp_(min=0)  # the first labels are often all ignored, which would test nothing
        return logits[index], target

    def timing_sample(self, elements: int, logits: Tensor, target: Tensor) -> Tensors:
        index = leading_index(target, keep=0, elements=max(16, elements // logits.shape[-1]))
        return logits[index], target[index]


def unless_out_of_range(loss: Callable[[], Tensor]) -> Tensor | None:
    """For a label out of range the original runs, and raises its own error."""
    try:
        return loss()
    except IndexError:
        return None


@dataclass(frozen=True)
class PlainLoss(_Loss[float]):
    """Its context is the label smoothing, which a schedule may change at every step."""

    ignore_index: int
    reduction: str
    smoothed: bool

    def settings(self, smoothing: float) -> Kwargs:
        return {"ignore_index": self.ignore_index, "reduction": self.reduction, "label_smoothing": smoothing}

    def original(self, smoothing: float, logits: Tensor, target: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits, target, **self.settings(smoothing))

    def fused(self, smoothing: float, logits: Tensor, target: Tensor) -> Tensor | None:
        dtype = torch.float32 if autocast_dtype(logits) else logits.dtype
        settings = self.settings(smoothing)
        return unless_out_of_range(lambda: cross_entropy(logits, target, **settings).to(dtype))

    def backend(self, logits: Tensor, target: Tensor) -> str | None:
        return super().backend(logits, target) if logits.dim() == 2 else None


def _plain(
    guard: Guard,
    args: Args,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **rest: object,
) -> Tensor | None:
    valid = isinstance(ignore_index, int) and reduction in REDUCTIONS and 0 <= label_smoothing <= 1
    if len(args) != 2 or weight is not None or not valid or any(value is not None for value in rest.values()):
        guard.leave_alone("class weights and legacy arguments take the original path")
        return None
    return guard.run(PlainLoss(ignore_index, reduction, label_smoothing > 0), label_smoothing, *args)


@interceptor
def _module(guard: Guard, loss: nn.CrossEntropyLoss, args: Args, kwargs: Kwargs) -> Tensor | None:
    settings = loss.weight, loss.ignore_index, loss.reduction, loss.label_smoothing
    return None if kwargs else _plain(guard, args, *settings)


def _function(guard: Guard, original: object, args: Args, kwargs: Kwargs) -> Tensor | None:
    return _plain(guard, args, **kwargs)


def _aten_operator(
    guard: Guard,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor | None:
    name = {0: "none", 1: "mean", 2: "sum"}.get(reduction, "")
    return _plain(guard, (logits, target), weight, ignore_index, name, label_smoothing)


class _CausalCall(NamedTuple):
    """One call of transformers' causal-LM loss, without its tensors."""

    function: Callable[..., Tensor]
    #: Its `num_items_in_batch` and `ignore_index`.
    settings: Kwargs


@dataclass(frozen=True)
class _Causal(_Loss[_CausalCall]):
    #: The labels are the call's `shift_labels`.
    shifted: bool
    is_mean: bool
    ignore_index: int

    def original(self, call: _CausalCall, logits: Tensor, labels: Tensor) -> Tensor:
        extra = {"shift_labels": labels.contiguous()} if self.shifted else {}
        return call.function(logits.contiguous(), labels, logits.shape[-1], **call.settings, **extra)

    def fused(self, call: _CausalCall, logits: Tensor, labels: Tensor) -> Tensor | None:
        if not self.shifted:
            labels = nn.functional.pad(labels[..., 1:], (0, 1), value=self.ignore_index)
        return unless_out_of_range(lambda: cross_entropy(logits, labels, **call.settings))


def _causal(guard: Guard, function: Callable[..., Tensor], args: Args, kwargs: Kwargs) -> Tensor | None:
    names = ("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")
    given = dict(zip(names, args, strict=False), **kwargs)
    shifted = given.get("shift_labels") is not None
    logits, labels = given.get("logits"), given.get("shift_labels" if shifted else "labels")
    if not is_causal_loss(function) or not isinstance(labels, Tensor) or given.get("label_smoothing"):
        return None
    if type(logits) is not Tensor or logits.shape[-1:] != (given.get("vocab_size", 0),):
        return None
    items, ignore_index = given.get("num_items_in_batch"), given.get("ignore_index", -100)
    call = _CausalCall(function, {"num_items_in_batch": items, "ignore_index": ignore_index})
    labels = labels.as_subclass(Tensor) if isinstance(labels, HasHostCopy) else labels
    return guard.run(_Causal(shifted, items is None, ignore_index), call, logits, labels.to(logits.device))


class _Routed:
    """What an intercepted model's `loss_function` returns."""

    def __init__(self, guard: Guard, function: Callable[..., Tensor]) -> None:
        self._guard, self.__wrapped__ = guard, function

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        result = _causal(self._guard, self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs) if result is None else result


def is_causal_loss(function: Any) -> bool:
    """Judged by its code, because a wrapper that adds to the loss may have copied its name."""
    while isinstance(function, _Routed):
        function = function.__wrapped__
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("transformers.") and function.__code__.co_name == "ForCausalLMLoss"


def has_causal_loss(module: nn.Module) -> bool:
    """True for a transformers model whose `forward` calls that loss."""
    if not isinstance(getattr(type(module), "loss_function", None), property):
        return False
    used = any(
        "loss_function" in f.__code__.co_names
        for f in inspection.functions_of(module)
        if f.__name__ == "forward"
    )
    return used and is_causal_loss(module.loss_function)


_causal_model = Interceptor(lambda guard, get, model: _Routed(guard, get(model)), "loss_function")


def find(model: nn.Module, policy: Policy) -> Iterator[Found]:
    on_host = policy.device.is_host
    for module in model.modules():
        is_torchs = (
            isinstance(module, nn.CrossEntropyLoss) and type(module).forward is nn.CrossEntropyLoss.forward
        )
        if is_torchs and not on_host:
            yield Site(module, _module, expires=False)
        elif has_causal_loss(module):
            yield Site(module, _causal_model, expires=False)
    if on_host:  # where the ATen operator stands for torch's function and its module
        yield OperatorSite("cross_entropy_loss", _aten_operator)
    elif not policy.auto:
        yield FunctionSite(nn.functional, "cross_entropy", _function)


FUSION = Fusion(
    "causal-LM loss or CrossEntropyLoss module",
    find,
    serves=lambda layer: isinstance(layer, nn.CrossEntropyLoss),
)
