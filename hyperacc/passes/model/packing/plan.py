"""Which positions of one batch are kept. It is worked out on the host, once for all the blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from hyperacc.hardware.devices import adapter
from hyperacc.passes import host_copies
from hyperacc.passes.model.deferred.batch import Batch, Unchanged
from hyperacc.passes.model.deferred.layout import Layout, Merged, host_range
from hyperacc.passes.model.packing import masks
from hyperacc.passes.model.packing.masks import Mask, Sight
from hyperacc.passes.model.packing.tree import Keys, PrefixTree
from hyperacc.runtime.weak import WeakIdDict

T = TypeVar("T")

#: How a 4-D boolean or additive argument is read, if attention takes it as it is.
AS_GIVEN = "as given"
#: On an accelerator, batches of one padded shape have at most this many row counts, all multiples of 8.
_ROW_COUNTS = 16


#: For a mask whose making was followed: what a survey of it would find, while it keeps its values.
_origins: WeakIdDict[Tensor, tuple[Tensor, Unchanged]] = WeakIdDict()


def note_origin(mask: Tensor, table: Tensor) -> None:
    _origins[mask] = table, Unchanged(mask, is_new=True)


class Packing:
    """Each example keeps one span of its positions. They are stored example by example."""

    def __init__(
        self, starts: Tensor, ends: Tensor, length: int, device: torch.device, fillers: int | None = None
    ) -> None:
        self.starts, self.ends, self.length, self._device = starts, ends, length, adapter(device)
        positions = host_range(length)
        where = ((starts[:, None] <= positions) & (positions < ends[:, None])).flatten().nonzero().flatten()
        count, capacity = len(starts) * length, len(where)
        if fillers is not None:
            capacity += fillers
        elif not self._device.is_host:
            step = max(8, (1 << (count - 1).bit_length()) // _ROW_COUNTS)
            capacity = min(count, -(-capacity // step) * step)
        self.layout = Layout(where, count, device, capacity)

    @functools.cached_property
    def positions_first(self) -> Layout:
        """The same rows, of a tensor [positions, batch, ...]."""
        layout = self.layout
        where = layout.where % self.length * len(self.starts) + layout.where // self.length
        return Layout(where, layout.count, layout.device, layout.capacity)

    @functools.cached_property
    def slots(self) -> Tensor:
        return self._device.send(self.layout.slots.clamp(min=0).view(-1, self.length))

    @functools.cached_property
    def first_rows(self) -> Tensor:
        sizes = self.ends - self.starts
        return sizes.cumsum(0) - sizes

    @functools.cached_property
    def offsets(self) -> Tensor:
        """For variable-length attention. The fillers form sequences of their own, none longer than a row."""
        fillers = self.layout.size + self.length * host_range(len(self.starts) + 1)
        return self._device.send(torch.cat([self.first_rows, fillers.clamp(max=self.layout.capacity)]).int())


class MergedPacking(Packing):
    """Each example's span has only the positions that are no copies of another example's."""

    layout: Merged

    def __init__(self, apart: Packing, tree: PrefixTree) -> None:
        super().__init__(apart.starts + tree.copies, apart.ends, apart.length, apart.layout.device)
        is_kept = host_range(self.length) < (apart.ends - apart.starts)[:, None]
        self.layout = Merged(self.layout, apart.layout, tree.originals()[is_kept])
        #: With all the positions that are kept.
        self.apart = apart

    @functools.cached_property
    def keys(self) -> Packing:
        """For each example that has queries, all its positions. They are followed by the queries' fillers."""
        starts = self.apart.starts
        ends, fillers = (
            self.ends.where(self.ends > self.starts, starts),
            self.layout.capacity - self.layout.size,
        )
        return Packing(starts, ends, self.length, self.layout.device, fillers)

    @functools.cached_property
    def key_rows(self) -> Tensor:
        """The stored row of each of the keys."""
        fillers = host_range(self.layout.capacity)[self.layout.size :]
        return self._device.send(torch.cat([self.layout.slots[self.keys.layout.where], fillers]))


class Planner:
    """Remembers what it has read of one batch, for as long as the tensors keep their values."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        #: Each entry also holds the copies that its key names by id.
        self._sights: dict[Hashable, tuple[Sight, list[Any]]] = {}
        self._merged: list[tuple[MergedPacking, Keys]] = []
        self._found: dict[Hashable, Any] = {}
        self.has_waited = False

    def once(self, key: Hashable, find: Callable[[], T]) -> T:
        if key not in self._found:
            self._found[key] = find()
        return self._found[key]

    def read(self, x: Tensor) -> Tensor:
        """Its values on the host."""
        known = host_copies.find(x)
        self.has_waited |= known is None
        return x.cpu() if known is None else known

    def sight(
        self, how: Hashable, read: Callable[..., list[Mask]], inputs: Sequence[Any], examples: int, keys: int
    ) -> Sight:
        """Of the masks that `read(*inputs)` gives. Equal `how`s stand for equal functions."""
        table, unchanged = _origins.get(inputs[0], (None, None)) if how == AS_GIVEN else (None, None)
        if unchanged and unchanged.holds_for(inputs[0]):
            self.batch.adopt(inputs[0], unchanged)
        else:
            table = None
        copies = [self.batch.copy_of(x) if isinstance(x, Tensor) else x for x in inputs]
        key = how, examples, keys, *(id(x) if isinstance(x, Tensor) else x for x in copies)
        if key not in self._sights:
            if table is None:
                with torch.no_grad():
                    table = self.read(masks.survey(read(*inputs), keys))
            self._sights[key] = Sight(table, examples, keys), copies
        return self._sights[key][0]

    def packing(self, sights: Sequence[Sight], examples: int, length: int, device: torch.device) -> Packing:
        """Keeps what any of them sees, and without any, everything."""
        starts, ends = host_range(examples) * 0, host_range(examples) * 0 + length
        if sights:
            ends = torch.stack([sight.ends for sight in sights]).amax(0)
            firsts = [sight.starts.where(sight.ends > sight.starts, length) for sight in sights]
            starts = torch.stack(firsts).amin(0).minimum(ends)
        key = length, device, *starts.tolist(), *ends.tolist()
        return self.once(key, lambda: Packing(starts, ends, length, device))

    def merged(self, apart: Packing, keys: Keys) -> MergedPacking | None:
        """None if that would spare no row."""
        names = set(map(id, keys))
        for known, known_keys in self._merged:
            # A block's result has the classes of its tree, which the tree's own keys cannot split further.
            classes, own = {id(known.layout.classes)}, set(map(id, known_keys))
            if known.apart is apart and (names == own or names - own == classes):
                return known
        found = MergedPacking(apart, PrefixTree(keys, apart.starts, apart.ends, apart.length))
        if found.layout.size < 2 or found.layout.capacity >= apart.layout.capacity:
            return None
        self._merged.append((found, keys))
        return found
