"""Joins the output layer of a transformers causal LM with its loss.

While the model trains on labels, its output layer returns a placeholder. If the loss receives that untouched,
the two are fused. Any other use (soft-capping, scaling) turns it into the real logits.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.distributed import is_asked_by_fsdp, is_fsdps
from hyperacc.compat.torch.modules import forward_hooks, has_hooks
from hyperacc.guard import Guard, Policy, probe
from hyperacc.guard.sites import Args, Fusion, Interceptor, Kwargs, Site
from hyperacc.hardware.backends import autocast_dtype, is_plain
from hyperacc.ops.transformer.cross_entropy.targets import CausalCall, Loss, has_causal_loss, loss_interceptor
from hyperacc.ops.transformer.linear_cross_entropy import linear_cross_entropy

#: `head` is the output layer that may defer its work in this thread.
_deferring = threading.local()
_with_stale_gradients: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class _Deferred(Tensor):
    inputs: tuple[Tensor, Tensor, Tensor]
    compute: Callable[[], Tensor]
    logits: Tensor | None = None
    fused = False
    #: FSDP's hooks are about to see it. They are shown the layer's input, whose gradient comes next.
    is_sharded = False

    def materialize(self) -> Tensor:
        if self.logits is None:
            self.logits = self.compute()
        return self.logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.float and args[0].logits is None:
            return args[0]  # the loss computes in float32 anyway
        if args and getattr(args[0], "is_sharded", False) and is_asked_by_fsdp(function, args):
            return function(args[0].inputs[0], *args[1:])
        return function(*_resolved(args), **_resolved(kwargs or {}))


def _resolved(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_resolved, value))
    if type(value) is dict:
        return {key: _resolved(item) for key, item in value.items()}
    return value.materialize() if isinstance(value, _Deferred) else value


@dataclass(frozen=True)
class _Fused(Loss[CausalCall]):
    """Its tensors are the layer's input, weight and bias (or None), and the labels."""

    operators = ("linear_cross_entropy",)

    kind: Hashable
    recompute: bool
    own_gemm: bool

    def original(self, call: CausalCall, *tensors: Tensor) -> Tensor:
        x, weight, bias, labels = tensors
        return call.original(nn.functional.linear(x, weight, bias), labels)

    def fused(self, call: CausalCall, *tensors: Tensor) -> Tensor | None:
        x, weight, bias, labels = tensors
        loss = functools.partial(
            linear_cross_entropy, x, weight, bias=bias, recompute=self.recompute, own_gemm=self.own_gemm
        )
        return call.fused(loss, labels)

    def writable(self, *tensors: Tensor) -> tuple[int, ...]:
        return () if tensors[1].requires_grad and autocast_dtype(tensors[0]) is None else (0,)

    def least_tolerance(self, *tensors: Tensor) -> float:
        return probe.TOLERANCE.get(autocast_dtype(tensors[0]) or torch.float32, 0.0)


def _head(guard: Guard, proceed: Callable[..., Tensor], head: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(getattr(_deferring, "head", None)) != id(head) or len(args) != 1 or kwargs:
        return proceed(head, *args, **kwargs)
    is_linear = type(head).forward is nn.Linear.forward
    x, weight, bias = args[0], head.weight, head.bias
    hooks = forward_hooks(head)
    is_sharded = bool(hooks) and all(map(is_fsdps, hooks)) and x.requires_grad
    if not is_linear or (has_hooks(head) and not is_sharded) or not is_plain((x, weight, bias)):
        guard.leave_alone("the output layer is hooked or sharded, so its logits are computed")
        return proceed(head, *args)
    deferred = x.new_empty(0).as_subclass(_Deferred)
    deferred.compute, deferred.is_sharded = functools.partial(proceed, head, x), is_sharded
    if is_sharded:  # FSDP may free the weights before the loss is computed
        dtype = autocast_dtype(x)
        x, weight = x.to(dtype or x.dtype, copy=True), weight.to(dtype or weight.dtype, copy=True)
        bias = None if bias is None else bias.to(weight.dtype, copy=True)
        deferred.compute = functools.partial(nn.functional.linear, x, weight, bias)
    deferred.inputs = x, weight, bias
    return deferred


def _should_recompute(x: Tensor, weight: Tensor) -> bool:
    """Whether an early gradient of the weight would use up much of the memory that is saved.

    It does if it is large beside the logits and the last gradient is still there, as in Lightning. The answer
    never goes back to no, so that activation checkpointing repeats the same computation.
    """
    if weight.is_leaf and weight.grad is not None:
        _with_stale_gradients[id(weight)] = weight
    return id(weight) in _with_stale_gradients and 4 * x.shape[-1] > x.shape[:-1].numel()


def _loss(
    own_gemm: bool, guard: Guard, function: Callable[..., Tensor], args: Args, kwargs: Kwargs
) -> Tensor:
    call, loss = CausalCall.of(function, args, kwargs), None
    if call and isinstance(call.logits, _Deferred) and call.logits.logits is None:
        x, weight, bias = call.logits.inputs
        if len(weight) == call.vocab_size:
            fused = _Fused(call.kind, _should_recompute(x, weight), own_gemm)
            loss = guard.run(fused, call, x, weight, bias, call.labels.to(x.device))
        call.logits.fused = loss is not None
    elif getattr(_deferring, "head", None) is not None:
        guard.leave_alone("the model changes its logits before the loss, so they are computed")
    return function(*_resolved(args), **_resolved(kwargs)) if loss is None else loss


def _forward(guard: Guard, proceed: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Evaluation and generation need the logits.
    if not (model.training and torch.is_grad_enabled()) or kwargs.get("labels") is None:
        return proceed(model, *args, **kwargs)
    outer, _deferring.head = getattr(_deferring, "head", None), model.get_output_embeddings()
    try:
        output = proceed(model, *args, **kwargs)
    finally:
        _deferring.head = outer

    def final(value: object) -> object:
        return (None if value.fused else value.materialize()) if isinstance(value, _Deferred) else value

    if isinstance(output, dict):
        return type(output)(**{key: final(value) for key, value in output.items()})
    return tuple(map(final, output)) if isinstance(output, tuple) else output


def find(model: nn.Module, policy: Policy) -> Iterator[Site]:
    loss = functools.partial(_loss, policy.report.features["matmul"].enabled)
    for module in filter(has_causal_loss, model.modules()):
        head = module.get_output_embeddings()  # type: ignore[operator]
        if isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward:
            yield Site(module, Interceptor(_forward), expires=False)
            yield Site(module, loss_interceptor(loss), expires=False)
            yield Site(head, Interceptor(_head), expires=False)


FUSION = Fusion("causal-LM loss behind a plain Linear layer", find)
