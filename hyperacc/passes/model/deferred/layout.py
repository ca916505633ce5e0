"""Which of a tensor's rows exist. The tables are the host's, so that asking never waits for a device."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.hardware.devices import adapter


def host_range(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


class Layout:
    """Of `count` rows, those at `where` are stored, in that order.

    Copies of the last one may follow them up to `capacity`. Such fillers are never read, and so get no
    gradient.
    """

    def __init__(
        self, where: Tensor, count: int, device: torch.device, capacity: int = 0, is_unique: bool = True
    ) -> None:
        #: No row is named twice.
        self.is_unique = is_unique
        self.where, self.count, self.device = where, count, device
        self.size, self.capacity = len(where), max(capacity, len(where))
        self._views: dict[RowView, tuple[Layout, Tensor]] = {}

    @property
    def apart(self) -> Layout:
        """The layout in which every row that exists is stored by itself."""
        return self

    @functools.cached_property
    def filled(self) -> Tensor:
        """`where` with the fillers."""
        fillers = self.capacity - self.size
        return torch.cat([self.where, self.where[-1:].expand(fillers)]) if fillers else self.where

    @functools.cached_property
    def index(self) -> Tensor:
        """The device's copy of `filled`."""
        return adapter(self.device).send(self.filled)

    @functools.cached_property
    def slots(self) -> Tensor:
        """For each row, its place among the stored ones, or -1."""
        return self.where.new_full((self.count,), -1).index_copy_(0, self.where, host_range(self.size))

    def viewed(self, view: RowView) -> tuple[Layout, Tensor]:
        """The layout of a view, and the slots that its rows have here."""
        if view not in self._views:
            slots = self.slots.as_strided(*view).flatten()
            where = (slots >= 0).nonzero().flatten()
            self._views[view] = Layout(where, len(slots), self.device), slots[where]
        return self._views[view]


class Merged(Layout):
    """Equal rows are stored once. `where` names one copy of each, and all its copies have its slot."""

    def __init__(self, stored: Layout, apart: Layout, originals: Tensor) -> None:
        """`originals` has, for each of the rows of `apart`, the one of `stored` that equals it."""
        super().__init__(stored.where, stored.count, stored.device, stored.capacity)
        self._apart = apart
        self.slots = stored.slots.index_copy(0, apart.where, stored.slots[originals])

    @property
    def apart(self) -> Layout:
        return self._apart

    @functools.cached_property
    def copies(self) -> Tensor:
        """The slot of each row of `apart`."""
        return self.slots[self._apart.filled]

    @functools.cached_property
    def classes(self) -> Tensor:
        """A number for each row, which only its copies share."""
        return self.slots.where(self.slots >= 0, -1 - host_range(self.count))

    def agrees_with(self, values: Tensor) -> bool:
        """Whether the copies of each row have one value in this table of all the rows."""
        return torch.equal(values[self._apart.filled], values[self.where][self.copies])

    def is_kept_by(self, other: Layout) -> bool:
        """Whether what is merged here is merged there too."""
        return other is self or (other.count == self.count and self.agrees_with(other.slots))


class RowView(NamedTuple):
    """A view that consists of whole rows: its leading axes, with strides and offset counted in rows."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Tensor, width: int) -> RowView | None:
        return cls._of(tuple(x.shape), x.stride(), x.storage_offset(), width)

    @classmethod
    @functools.lru_cache(maxsize=64)
    def _of(cls, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, width: int) -> RowView | None:
        if shape == (width,) and strides == (1,) and width > 1:  # a single row
            return None if offset % width else cls((), (), offset // width)
        lead, size = len(shape), 1
        while (
            lead > 1
            and size * shape[lead - 1] <= width
            and (shape[lead - 1] == 1 or strides[lead - 1] == size)
        ):
            lead, size = lead - 1, size * shape[lead - 1]
        steps = [step if n > 1 else 0 for n, step in zip(shape[:lead], strides, strict=False)]
        if not (lead and all(shape) and size == width) or any(n % width for n in (*steps, offset)):
            return None
        return cls(tuple(shape[:lead]), tuple(step // width for step in steps), offset // width)


@functools.lru_cache(maxsize=64)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
