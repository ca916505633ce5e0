"""The autograd node of `activation(norm(x) + residual)`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperacc.ops.layers.norm_act import kernels
from hyperacc.ops.layers.norm_act.activations import IDENTITY, Activation, Kind
from hyperacc.ops.layers.norm_act.kernels import Norm
from hyperacc.ops.layers.transpose import in_layout


class _Zeros(torch.autograd.Function):
    """Zeros that take no memory, and whose gradient goes to the given tensor."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.new_zeros(()).expand(y.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


class Intermediate:
    """A result, such as the norm's, that a later node's fused backward would skip.

    A job that reads it or keeps it may also hook it or ask for its gradient. That must then include the later
    node's share, so this one takes only its own step.
    """

    #: Stands for it in the graph, once the job has it.
    handle: Tensor | None = None

    def expose(self, y: Tensor) -> None:
        with torch.enable_grad():
            self.handle = _Zeros.apply(y)


@dataclass(slots=True)
class Recipe:
    """What a node stands for. An in-place activation is added to it after the node was made."""

    norm: Norm
    activation: Activation = IDENTITY
    #: The results that it skips. The first is its `source`.
    skipped: tuple[Intermediate, ...] = ()
    #: The residual is not yet part of its source.
    adds: bool = False
    #: Its result is its source, whose earlier node then gets no gradient from it.
    is_in_place: bool = False


class NormAct(torch.autograd.Function):
    """The caller fills its result, now or later. `source` is the result that it continues, if any."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        source, x, weight, bias, _, stats, marks, ctx.recipe = arguments
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, stats, marks)
        ctx.bias = bias  # torch does not save it, so the job may write to it before backward
        if not ctx.recipe.is_in_place:
            return torch.empty_like(x)
        ctx.mark_dirty(source)
        return source

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return (None,) * 8
        x, weight, stats, marks = ctx.saved_tensors
        recipe, needs = ctx.recipe, ctx.needs_input_grad[1:5]
        norm, activation = recipe.norm, recipe.activation
        marks = None if activation.kind is Kind.IDENTITY else marks
        is_fused = all(result.handle is None for result in recipe.skipped)
        if is_fused and kernels.can_serve_backward(grad, x, weight):
            grad, image = in_layout(grad, channels_last=True), in_layout(x, channels_last=True)
            if found := kernels.gradients(norm, activation, needs, grad, image, weight, stats, marks):
                return None, *found[:3], found[3] if needs[3] else None, None, None, None
        if marks is not None:
            grad, activation = grad.where(kernels.slopes(norm, x, stats, marks) != 0, 0), IDENTITY
        if is_fused:
            dx, dweight, dbias = _by_reference(norm, activation, needs, grad, x, weight, ctx.bias, stats)
            return None, dx, dweight, dbias, grad if needs[3] else None, None, None, None
        if activation.kind is not Kind.IDENTITY:
            grad = _through_activation(recipe, grad, x, stats)
        return grad, None, None, None, grad if recipe.adds and needs[3] else None, None, None, None


def _through_activation(recipe: Recipe, grad: Tensor, x: Tensor, stats: Tensor) -> Tensor:
    """The gradient of the norm's result. That is computed again, since the job may have written to it."""
    x, create_graph = in_layout(x.detach().float(), channels_last=True), torch.is_grad_enabled()
    values = kernels.fill(torch.empty_like(x), recipe.norm, IDENTITY, x, stats)
    handle = recipe.skipped[0].handle
    assert handle is not None
    with torch.enable_grad():
        normed = values + handle
        y = recipe.activation.reference(normed)
    return torch.autograd.grad(y, normed, grad, create_graph=create_graph)[0]


def _by_reference(
    norm: Norm,
    activation: Activation,
    needs: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
) -> list[Tensor | None]:
    """The gradients of x, the weight and the bias, where the kernels cannot serve or they are not finite."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in (x, weight, bias)]
        # The bias has the value that forward saw.
        shift = None if bias is None else inputs[2] - bias.detach() + stats[-len(bias) :]
        y = activation.reference(kernels.reference(norm, inputs[0], inputs[1], shift, stats))
    wanted = [t for t, needed in zip(inputs, needs, strict=False) if needed]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph) if wanted else ())
    return [next(found) if needed else None for needed in needs[:3]]
