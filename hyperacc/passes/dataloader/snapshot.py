"""Notices that a dataset has changed, cheaply enough to ask at every batch."""

import array
import ctypes
import itertools
import operator
import types
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset

from hyperacc.compat.torch.tensors import version_counter
from hyperacc.passes.dataloader import object_graph, transport
from hyperacc.passes.dataloader.object_graph import ATOMS, ITEMS, ObjectGraph, is_array

#: References and bytes that are compared in full. Each takes up to about half a millisecond.
_REFERENCES, _BYTES = 20_000, 2**20
#: Evenly spaced places that are compared in whatever does not fit.
_PLACES = 64
#: The last is the base class of all scalars in ctypes.
_BUFFERS: Any = (bytearray, array.array, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)


class Snapshot:
    """The state of the objects in a graph. Those nearest to the dataset are the first to be kept in full."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._variables = graph.variables
        #: Live views of the containers and attribute dictionaries that are compared in full.
        self._views: list[Any] = []
        self._cells: list[types.CellType] = []
        self._slots: list[tuple[Any, str]] = []
        self._large_containers: list[Any] = []
        #: Arrays, tensors and buffers, each with whether all of its bytes are compared.
        self._memory: list[tuple[Any, bool]] = []
        #: Containers and arrays that may have an entry for each sample, and are not compared in full.
        self._tables: list[Any] = []
        self._references_left, self._bytes_left = _REFERENCES, _BYTES
        for value in graph.objects:
            self._add(value)
        # The longest ones only, because each sample may itself be a long list, as of tokens.
        self._tables = sorted(self._tables, key=len, reverse=True)[:8]
        self._references, self._checksums = self._read_references(), self._read_checksums()

    def _add(self, value: Any) -> None:
        if isinstance(value, (Tensor, *_BUFFERS)) or is_array(value):
            size = _size(value)
            whole = size <= self._bytes_left // 2
            self._memory.append((value, whole))
            if whole:
                self._bytes_left -= size
            elif is_array(value) and value.ndim and len(value) > ITEMS:
                self._tables.append(value)
        elif isinstance(value, types.CellType):
            self._cells.append(value)
        elif not isinstance(value, object_graph.OPAQUE):
            if isinstance(value, object_graph.CONTAINERS):
                self._add_container(value)
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._views.append(attributes.values())
            self._slots += ((value, slot) for slot in object_graph.slots(value))

    def _add_container(self, value: Any) -> None:
        if isinstance(value, dict | list | tuple) and len(value) > ITEMS:
            self._tables.append(value)
        if isinstance(value, tuple | frozenset):
            return
        if len(value) > max(ITEMS, self._references_left // 2):
            self._large_containers.append(value)
            return
        self._references_left -= len(value)
        self._views += (dict.keys(value), dict.values(value)) if isinstance(value, dict) else (value,)

    def _read_references(self) -> list[Any]:
        found = list(itertools.chain.from_iterable(self._views))
        found += [namespace.get(name) for namespace, name in self._variables]
        found += map(object_graph.cell_contents, self._cells)
        found += [getattr(owner, slot, None) for owner, slot in self._slots]
        for value in self._large_containers:
            if isinstance(value, list):
                found += list.__getitem__(value, slice(None, None, len(value) // _PLACES + 1))
        return found

    def _read_checksums(self) -> list[Any]:
        lengths = list(map(len, itertools.chain(self._views, self._large_containers)))
        return [torch.get_default_dtype(), lengths, *itertools.starmap(_memory_checksum, self._memory)]

    def changed(self) -> bool:
        now, before = self._read_references(), self._references
        if len(now) != len(before) or self._read_checksums() != self._checksums:
            return True
        return not all(map(operator.is_, now, before)) and not all(map(_is_same, now, before))

    def row_checksum(self, dataset: Dataset, index: object) -> int:
        """A checksum of the entries that large tables have for one batch. Equal in every process."""
        if not self._tables:
            return 0
        batch = index if isinstance(index, list | tuple) else [index]
        positions = [position for position in batch if isinstance(position, int)]
        while type(dataset) is Subset:
            positions = [int(dataset.indices[p]) for p in positions if 0 <= p < len(dataset.indices)]
            dataset = dataset.dataset
        summaries = [_summary(row) for table in self._tables for row in _rows(table, positions)]
        return zlib.crc32(repr(summaries).encode())


def _is_same(first: object, second: object) -> bool:
    """A loop may assign an equal number at every step."""
    return first is second or (type(first) is type(second) and type(first) in ATOMS and first == second)


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.is_cpu


def _size(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes() if _has_memory(value) else 0
    return value.nbytes if is_array(value) else memoryview(value).nbytes


def _memory_checksum(value: Any, whole: bool) -> object:
    if is_array(value):
        part = value if whole else value.flat[:: value.size // _PLACES + 1]
        return value.shape, zlib.crc32(part.tobytes())
    if not isinstance(value, Tensor):
        return _checksum(memoryview(value).cast("B"), whole)
    if not _has_memory(value):
        return version_counter(value)
    # A write through `.data` or `.numpy()` leaves the version as it is.
    return version_counter(value), _checksum(transport.memory(value.untyped_storage()), whole)


def _checksum(data: memoryview, whole: bool) -> int:
    # The step is made odd, so that the sampled bytes do not all lie at one offset within their elements.
    return zlib.crc32(data if whole else data[:: len(data) // _PLACES | 1].tobytes())


def _rows(table: Any, positions: list[int]) -> Iterable[Any]:
    if isinstance(table, dict):
        return [dict.get(table, position) for position in positions]
    if is_array(table):
        return [table[position] for position in positions if 0 <= position < len(table)]
    base: Any = list if isinstance(table, list) else tuple
    return [base.__getitem__(table, position) for position in positions if 0 <= position < len(table)]


def _summary(row: Any, depth: int = 2) -> object:
    if isinstance(row, str | bytes):
        return row[:256]
    if isinstance(row, ATOMS):
        return row
    if isinstance(row, Tensor):
        return version_counter(row)
    if type(row).__module__ == "numpy" and hasattr(row, "flat"):
        return None if row.dtype.hasobject else zlib.crc32(row.flat[:: row.size // _PLACES + 1].tobytes())
    if not depth:
        return None
    if isinstance(row, list | tuple):
        return len(row), [_summary(part, depth - 1) for part in itertools.islice(row, 8)]
    fields = row if isinstance(row, dict) else getattr(row, "__dict__", {})
    return len(fields), [_summary(part, depth - 1) for part in itertools.islice(fields.values(), 16)]
