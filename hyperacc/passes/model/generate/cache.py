"""The keys, values, masks and positions of the rows that are being decoded, with room to grow."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.compat.torch import compiler
from hyperacc.hardware.devices import adapter

#: A buffer has room for so many more tokens, or for this share more. Its capacity is a multiple of the last.
_MORE_TOKENS, _MORE_SHARE, _MULTIPLE = 128, 1 / 8, 64
#: That room takes at most this share of the free memory.
_MOST_OF_FREE = 1 / 4


class Inputs(NamedTuple):
    """Of one decoding step."""

    #: [rows, 1]
    tokens: Tensor
    #: [rows, 1]. None for a model that takes none.
    positions: Tensor | None
    #: [rows, columns], true where the new token may see the cache.
    mask: Tensor
    #: The new token's column, as a tensor without dimensions.
    column: Tensor


class Rows:
    def __init__(
        self, cache: Any, sources: Tensor, mask: Tensor, positions: Tensor | None, limit: int, is_static: bool
    ) -> None:
        """It empties `cache`, which a prefill has filled. Row i comes from that one's row `sources[i]`.

        No row gets longer than `limit`. With `is_static`, a step sees all of the buffers, so that its shapes
        and addresses stay the same.
        """
        self.length, self._limit, self._is_static = mask.shape[1], limit, is_static
        prompts = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        self._device = adapter(sources.device)
        self._column_bytes = len(sources) * sum(x[0, :, 0].nbytes for x in prompts)
        del prompts
        self._capacity = self._next_capacity()
        #: Keys, values, keys, ...: each is [rows, heads, capacity, width].
        self._buffers: list[Tensor] = []
        for layer in cache.layers:
            self._buffers += (self._with_room(x.index_select(0, sources)) for x in (layer.keys, layer.values))
            layer.keys = layer.values = None
        self._mask = F.pad(mask.bool(), (0, self._capacity - self.length))
        self._tokens = sources.new_zeros((len(sources), 1))
        self._positions = None
        if positions is not None:
            self._positions = positions.new_empty(self._tokens.shape).copy_(positions[:, -1:])
        self._column = sources.new_full((), self.length - 1)
        #: Changes whenever a buffer has moved, or has fewer rows.
        self.version = 0

    def _next_capacity(self) -> int:
        wanted = self.length + max(_MORE_TOKENS, int(_MORE_SHARE * self.length))
        affordable = self.length + 1 + int(_MOST_OF_FREE * self._device.free_bytes()) // self._column_bytes
        return max(self.length + 1, min(-(-min(wanted, self._limit) // _MULTIPLE) * _MULTIPLE, affordable))

    def _with_room(self, x: Tensor) -> Tensor:
        shape = *x.shape[:2], self._capacity, x.shape[3]
        # A masked column is still multiplied by zero, so it must not hold a NaN.
        buffer = x.new_zeros(shape) if self._is_static else x.new_empty(shape)
        buffer[:, :, : self.length] = x[:, :, : self.length]
        return buffer

    def keep(self, places: list[int]) -> None:
        """Only these rows go on, in this order. A row that keeps its place is not copied."""
        count = len(places)
        moved = [(new, old) for new, old in enumerate(places) if new != old]
        for x in (*self._buffers, self._mask, *([] if self._positions is None else [self._positions])):
            filled = x[:, :, : self.length] if x.dim() == 4 else x
            for new, old in moved:
                filled[new] = filled[old]
        self._buffers, self._mask = [x[:count] for x in self._buffers], self._mask[:count]
        self._tokens = self._tokens[:count]
        self._positions = None if self._positions is None else self._positions[:count]
        self.version += 1

    def advance(self, tokens: Tensor) -> Inputs:
        """Makes room for one more token of each row."""
        if self.length == self._capacity:
            self._capacity, self.version = self._next_capacity(), self.version + 1
            for i, x in enumerate(self._buffers):  # one at a time, so that the cache never exists twice
                self._buffers[i] = self._with_room(x)
            self._mask = F.pad(self._mask, (0, self._capacity - self.length))
        self._tokens.copy_(tokens)
        self._mask[:, self.length].fill_(True)
        self.length += 1
        self._column += 1
        if self._positions is not None:
            self._positions += 1
        mask = self._mask
        if not self._is_static:
            mask = mask[:, : self.length].clone(memory_format=torch.contiguous_format)
        return Inputs(self._tokens, self._positions, mask, self._column)

    def extend(self, index: int, new: Tensor, columns: int) -> Tensor:
        buffer = self._buffers[index]
        buffer.index_copy_(2, self._column, new if new.dtype is buffer.dtype else new.to(buffer.dtype))
        return buffer.narrow(2, 0, columns)


class _Running(threading.local):
    rows: Any = None


_running = _Running()


@contextlib.contextmanager
def decoding(rows: Rows) -> Iterator[None]:
    """Within, this thread's steps act on these rows. A stopping criterion may call `generate` in its turn."""
    outer, _running.rows = _running.rows, rows
    try:
        yield
    finally:
        _running.rows = outer


def extended(index: int, new: Tensor, mask: Tensor) -> Tensor:
    """One node of the graph: it adds a token's keys or values to a buffer, and gives all of them."""
    if compiler.is_plain_example(new):
        return new.new_empty((*new.shape[:2], mask.shape[1], new.shape[3]))
    return _running.rows.extend(index, new, mask.shape[1])


@functools.cache
def step_cache() -> Any:
    """A function of `(mask, column, sliding)` that makes the cache for one step. Dynamo can trace it."""
    from transformers.cache_utils import Cache, CacheLayerMixin

    torch.compiler.allow_in_graph(extended)  # type: ignore[no-untyped-call]

    class Layer(CacheLayerMixin):
        is_compileable = is_initialized = True

        def __init__(self, index: int, mask: Tensor, column: Tensor, is_sliding: bool) -> None:
            self.index, self.mask, self.column, self.is_sliding = index, mask, column, is_sliding

        def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            keys = extended(2 * self.index, key_states, self.mask)
            return keys, extended(2 * self.index + 1, value_states, self.mask)

        def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
            return self.mask.shape[1], 0

        def get_seq_length(self) -> Any:
            return self.column

        def get_max_length(self) -> int:
            return self.mask.shape[1]

        def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
            """The buffers exist."""

    def make(mask: Tensor, column: Tensor, sliding: tuple[bool, ...]) -> Any:
        return Cache(layers=[Layer(i, mask, column, slides) for i, slides in enumerate(sliding)])

    return make
