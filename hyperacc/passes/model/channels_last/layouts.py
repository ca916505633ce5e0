"""Moves tensors between layouts, and tracks those in channels_last where stock's would be contiguous."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from hyperacc.compat.torch import tensors
from hyperacc.ops.layers.conv import weight_gradient
from hyperacc.ops.layers.transpose import copy_image
from hyperacc.runtime import nested
from hyperacc.runtime.weak import popping_ref

SEQUENCES = (list, tuple)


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
    return grad.reshape(-1).view(grad.shape)


def keep_weight_gradient_contiguous(node: torch.autograd.graph.Node) -> None:
    """For a convolution whose input is converted. Our own kernel can then spare itself two transpositions."""
    node.register_prehook(lambda _: weight_gradient.prefer_contiguous(True))
    node.register_hook(_contiguous_weight_gradient)


def _contiguous_weight_gradient(
    grads: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...] | None:
    weight_gradient.prefer_contiguous(False)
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
    #: A function has read it in channels_last, so its gradient will come in that layout.
    was_used: bool = False
    #: The function that made it ran in stock's layout.
    starts_chain: bool = False
    #: For a part of a split: the whole, and the strides and offset that stock's part has.
    whole: Record | None = None
    stock_strides: tuple[int, ...] = ()
    stock_offset: int = 0
    parts: list[weakref.ref[Tensor]] = field(default_factory=list)

    def mark_used(self) -> None:
        tensor = self.tensor()
        if self.starts_chain and not self.was_used and tensor is not None and tensor.requires_grad:
            tensor.register_hook(contiguous_gradient)
        self.was_used = True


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

    def among(self, arguments: object) -> list[Record]:
        return [record for t in nested.tensors(arguments) if (record := self.records.get(id(t)))]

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
        if record.was_used and tensor.requires_grad:
            tensor.register_hook(contiguous_gradient)
        return tensor
