"""A BatchNorm layer's training step, with one collective each way where ranks share their statistics.

The messages are those of torch.nn.SyncBatchNorm. So whichever backend a rank uses, and even if it runs
torch's own layer, it joins the same collectives with the same meaning.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyperacc.compat.torch.distributed import all_gather
from hyperacc.compat.torch.modes import is_batched
from hyperacc.hardware.devices import CPU, TRITON
from hyperacc.ops.layers.syncbn import cpu, reference
from hyperacc.ops.layers.syncbn.reference import COUNT, MEAN, VARIANCE, Steps

Group = dist.ProcessGroup | None


def _steps(backend: str) -> Steps:
    if backend == TRITON:
        return importlib.import_module("hyperacc.ops.layers.syncbn.gpu").STEPS
    return cpu.STEPS if backend == CPU else reference.STEPS


def _gathered(stats: Tensor, group: Group) -> Tensor:
    """[ranks, 2·channels + 1]: each rank's mean, rstd and count."""
    channels = stats.shape[1]
    message = stats.view(-1)[MEAN * channels : COUNT * channels + 1]
    messages = message.new_empty(dist.get_world_size(group) * len(message))
    all_gather(messages, message, group)
    return messages.view(-1, len(message))


class _Summed(torch.autograd.Function):
    """The sum over ranks, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(grad, ctx.group), None


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, backend: str, group: Any
    ) -> tuple[Tensor, Tensor]:
        steps, values = _steps(backend), reference.dense(x)
        stats = steps.moments(values, eps)
        if group is not None:
            stats = steps.merge(_gathered(stats, group), eps)
        ctx.save_for_backward(x, weight, bias, stats)
        ctx.eps, ctx.backend, ctx.group = eps, backend, group
        ctx.mark_non_differentiable(stats)
        y = steps.normalize(values, stats, weight, bias)
        # A traced result must be a new tensor: see `loses_its_gradient` in compat/torch/compiler.py.
        return y.clone() if torch.compiler.is_compiling() else y, stats

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, stats = ctx.saved_tensors
        if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or is_batched(grad)):
            return *_differentiate_formula(ctx, grad, [x, weight, bias], stats[COUNT]), None, None, None
        steps, x, stats, dx = _steps(ctx.backend), reference.dense(x), stats.contiguous(), None
        grad = reference.laid_out_like(x, grad)
        sums = steps.sums(grad, x, stats)
        parameters = reference.parameter_grads(sums, stats, weight, bias)  # local: DDP averages them
        if ctx.needs_input_grad[0]:
            if ctx.group is not None:
                dist.all_reduce(sums.view(-1), group=ctx.group)
            dx = steps.input_grad(grad, x, stats, weight, sums)
        return dx, *parameters, None, None, None


def _differentiate_formula(ctx: Any, grad: Tensor, tensors: list[Any], count: Tensor) -> list[Tensor | None]:
    """For `create_graph=True` and batched gradients, which the kernels cannot serve."""

    def average(sums: Tensor) -> Tensor:
        return (sums if ctx.group is None else _Summed.apply(sums, ctx.group)) / count.clamp(min=1)

    create_graph, needs = torch.is_grad_enabled(), ctx.needs_input_grad[:3]
    with torch.enable_grad():
        # An alias each, or a layer that is used twice would also count its weight's earlier use here.
        tensors = [t if t is None else t.view_as(t) for t in tensors]
        x, weight, bias = tensors
        y = reference.forward(x, weight, bias, ctx.eps, average)
    wanted = [t for t, needed in zip(tensors, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph))
    return [next(found) if needed else None for needed in needs]


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, backend: str) -> Tensor:
    """This rank's arithmetic alone, which changes no layer."""
    return _Normalize.apply(x, weight, bias, eps, backend, None)[0]


def step(layer: Any, x: Tensor, backend: str, group: Group = None) -> Tensor:
    """What the layer's `forward` does in training. The caller vouches for the shapes."""
    y, stats = _Normalize.apply(x, layer.weight, layer.bias, layer.eps, backend, group)
    if layer.track_running_stats:
        _track(layer, stats, shared=group is not None)
    return y


def _track(layer: Any, stats: Tensor, shared: bool) -> None:
    factor, batches = layer.momentum, layer.num_batches_tracked
    if batches is not None:
        batches.add_(1)
    if factor is None:
        factor = 0.0 if batches is None else batches.to(stats.dtype).reciprocal()
    if shared:
        factor = factor * (stats[COUNT] > 1).to(stats.dtype)  # the ranks together may have no variance
    for running, row in ((layer.running_mean, MEAN), (layer.running_var, VARIANCE)):
        if running is None:
            continue
        # torch's kernels save these buffers for backward, and update them without raising their version.
        target = running if torch.compiler.is_compiling() else running.data
        if target.dtype == stats.dtype:
            target.lerp_(stats[row], factor)
        else:
            target.copy_(target.to(stats.dtype).lerp(stats[row], factor))
