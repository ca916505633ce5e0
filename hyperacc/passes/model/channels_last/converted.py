"""The tensors that are in channels_last where stock's would be contiguous."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import modes, tensors
from hyperacc.passes.model.channels_last import strides

SEQUENCES = (list, tuple)
_CONTAINERS = (*SEQUENCES, dict)


@dataclass(slots=True)
class Mark:
    tensor: weakref.ref[Tensor]
    #: The conversions from which its layout comes.
    origins: frozenset[Hashable]
    #: Its gradient will come in channels_last.
    was_used: bool = False
    #: For a part of a split: the whole, and the strides and offset that stock's part has.
    whole: Mark | None = None
    geometry: tuple[tuple[int, ...], int] = ((), 0)
    parts: list[weakref.ref[Tensor]] = field(default_factory=list)


class Converted:
    """Holds no tensor alive. The only aliases of a converted tensor are the parts that it knows."""

    def __init__(self) -> None:
        self.marks: dict[int, Mark] = {}

    def add(self, tensor: Tensor, origins: frozenset[Hashable]) -> Mark:
        marks, key = self.marks, id(tensor)
        marks[key] = Mark(weakref.ref(tensor, lambda _: marks.pop(key, None)), origins)
        return marks[key]

    def add_parts(self, whole: Mark, parts: Iterable[Tensor], stock_parts: Iterable[Tensor]) -> None:
        for part, stock in zip(parts, stock_parts, strict=True):
            mark = self.add(part, whole.origins)
            mark.whole, mark.geometry = whole, (stock.stride(), int(stock.storage_offset()))
            whole.parts.append(mark.tensor)

    def among(self, values: Iterable[Any]) -> list[Mark]:
        found = []
        for value in values:
            if mark := self.marks.get(id(value)):
                found.append(mark)
            elif isinstance(value, _CONTAINERS) and value and type(value) is not torch.Size:
                found += self.among(value.values() if isinstance(value, dict) else value)
        return found

    def restore(self, mark: Mark) -> None:
        """Give the tensor and its aliases stock's strides."""
        whole = mark.whole or mark
        if (tensor := self._forget(whole)) is None:
            return
        strides.rearrange(tensor, torch.contiguous_format)
        for part in filter(None, [self.marks.get(id(reference())) for reference in whole.parts]):
            if (view := self._forget(part)) is not None:
                with torch.inference_mode(view.is_inference()):
                    view.data = tensor.detach().as_strided(view.shape, *part.geometry)

    def restore_all(self) -> None:
        """Those that only autograd still holds can stay as they are."""
        with modes.no_transforms():
            for mark in list(self.marks.values()):
                if tensors.held_by_python(mark.tensor) is not None:
                    self.restore(mark)
        self.marks.clear()

    def _forget(self, mark: Mark) -> Tensor | None:
        tensor = mark.tensor()
        if tensor is None or self.marks.pop(id(tensor), None) is None:
            return None
        if mark.was_used and tensor.requires_grad:
            tensor.register_hook(strides.stock_gradient)
        return tensor
