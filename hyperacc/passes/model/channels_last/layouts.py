"""Moves tensors between layouts, and tracks those in channels_last where stock's would be contiguous."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import unserializable_hook

from hyperacc.compat.torch import modes, tensors
from hyperacc.hardware.backends import is_plain
from hyperacc.ops.layers.conv.layout_hints import prefer_contiguous_weight_gradient
from hyperacc.ops.layers.transpose import copy_image, in_layout
from hyperacc.runtime.weak import popping_ref

SEQUENCES = (list, tuple)
Gradients = tuple[Tensor | None, ...]


@functools.lru_cache(maxsize=1024)
def _contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def has_stock_strides(tensor: Tensor) -> bool:
    """Stricter than `is_contiguous`, which overlooks the strides of axes of size 1."""
    return tensor.layout is torch.strided and tensor.stride() == _contiguous_strides(tensor.shape)


def set_layout(tensor: Tensor, layout: torch.memory_format) -> None:
    """For a tensor that has no alias. It stays the same object, with the same graph and version counter."""
    with torch.inference_mode(tensor.is_inference()):
        values = tensor.detach()
        tensor.data = copy_image(torch.empty_like(values, memory_format=layout), values)


@unserializable_hook
def contiguous_gradient(grad: Tensor | None) -> Tensor | None:
    """A hook for where a gradient leaves channels_last."""
    if grad is None or grad.layout is not torch.strided or has_stock_strides(grad):
        return grad
    return in_layout(grad, channels_last=False) if _is_only_data(grad) else grad.reshape(-1).view(grad.shape)


def _give_contiguous_gradients(readers: Iterable[Node], tensor: Tensor) -> None:
    """A hook on the tensor would not do: `autograd.grad` may return its gradient from before that hook."""
    edge = tensor.grad_fn, tensor.output_nr
    for node in readers:
        if positions := [i for i, found in enumerate(node.next_functions) if found == edge]:
            node.register_hook(functools.partial(_contiguous_at, positions))


def _contiguous_at(positions: list[int], grads: Gradients, _: object) -> Gradients:
    return tuple(contiguous_gradient(grad) if i in positions else grad for i, grad in enumerate(grads))


def _is_only_data(grad: Tensor) -> bool:
    """True for an image that our own copy can serve."""
    return grad.dim() == 4 and not (torch.is_grad_enabled() or modes.is_batched(grad)) and is_plain([grad])


def _into_channels_last(grads: Gradients) -> Gradients | None:
    """A node's hook for where a gradient enters channels_last. It runs after the tensor's own hooks.

    Element-wise operators hand a gradient's layout on. Left contiguous, it would run back along each residual
    connection, and each kernel on the way would mix two layouts.
    """
    grad = grads[0]
    if grad is None or not _is_only_data(grad):
        return None
    return in_layout(grad, channels_last=True), *grads[1:]


class GlobalMean(torch.autograd.Function):
    """`mean(x)` over height and width. torch's own backward fills a contiguous image, and this one none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.shape = x.shape
        return mean(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        images, channels, height, width = ctx.shape
        return (grad.reshape(images, channels, 1, 1) / (height * width)).expand(ctx.shape), None


def keep_weight_gradient_contiguous(node: Node) -> None:
    """For a convolution whose input is converted. Our own kernel can then spare itself two transpositions."""
    node.register_prehook(lambda _: prefer_contiguous_weight_gradient(True))
    node.register_hook(_contiguous_weight_gradient)


def _contiguous_weight_gradient(grads: Gradients, _: object) -> Gradients | None:
    prefer_contiguous_weight_gradient(False)
    if (weight := contiguous_gradient(grads[1])) is grads[1]:
        return None
    return grads[0], weight, *grads[2:]


def with_contiguous_gradient(tensor: Tensor) -> Tensor:
    """An alias through which the tensor's gradient arrives with stock's strides."""
    if tensor.dim() < 2 or not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(contiguous_gradient)
    return alias


@dataclass(slots=True)
class Record:
    tensor: weakref.ref[Tensor]
    #: The converted convolution outputs from which it has its layout.
    origins: frozenset[Hashable]
    #: The nodes of the functions that have read it in channels_last, and so give its gradient in that layout.
    readers: list[Node | None] = field(default_factory=list)
    #: The function that made it ran in stock's layout.
    starts_chain: bool = False
    #: For a part of a split: the whole, and the strides and offset that stock's part has.
    whole: Record | None = None
    stock_strides: tuple[int, ...] = ()
    stock_offset: int = 0
    parts: list[weakref.ref[Tensor]] = field(default_factory=list)


class LayoutTracker:
    """Holds no tensor alive. The only aliases of a converted tensor are the parts that it knows."""

    def __init__(self) -> None:
        self.records: dict[int, Record] = {}

    def add(self, tensor: Tensor, origins: frozenset[Hashable]) -> Record:
        record = self.records[id(tensor)] = Record(popping_ref(tensor, self.records), origins)
        return record

    def add_parts(self, whole: Record, parts: Iterable[Tensor], stock_parts: Iterable[Tensor]) -> None:
        for part, stock in zip(parts, stock_parts, strict=True):
            record = self.add(part, whole.origins)
            record.whole = whole
            record.stock_strides, record.stock_offset = stock.stride(), int(stock.storage_offset())
            whole.parts.append(record.tensor)

    def among(self, given: Iterable[Tensor]) -> list[Record]:
        return [record for t in given if (record := self.records.get(id(t)))]

    def restore(self, record: Record) -> None:
        """Give the tensor and its aliases stock's strides."""
        whole = record.whole or record
        if (tensor := self._forget(whole)) is None:
            return
        set_layout(tensor, torch.contiguous_format)
        for part in filter(None, [self.records.get(id(reference())) for reference in whole.parts]):
            if (view := self._forget(part)) is not None:
                with torch.inference_mode(view.is_inference()):
                    view.data = tensor.detach().as_strided(view.shape, part.stock_strides, part.stock_offset)

    def restore_all(self) -> None:
        """Those that only autograd still holds can stay as they are."""
        for record in list(self.records.values()):
            if tensors.held_by_python(record.tensor) is not None:
                self.restore(record)
        self.records.clear()

    def _forget(self, record: Record) -> Tensor | None:
        tensor = record.tensor()
        if tensor is None or self.records.pop(id(tensor), None) is None:
            return None
        if tensor.requires_grad:
            _give_contiguous_gradients(filter(None, record.readers), tensor)
        if tensor.grad_fn is not None and not (record.whole or record.starts_chain):
            tensor.grad_fn.register_prehook(_into_channels_last)
        return tensor
