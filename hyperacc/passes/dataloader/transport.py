"""Carries a batch between processes, into ordinary memory.

torch's workers hand over shared memory, which holds a file descriptor and a part of /dev/shm for as long
as the loop keeps a tensor: https://github.com/pytorch/pytorch/issues/11201
"""

import ctypes
import io
import os
import pickle
import tempfile
import zlib
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from hyperacc.compat.torch import dataloader as private

_PROTOCOL = 4
_HOST_MEMORY = torch.device("cpu")


class DeviceError(Exception):
    """A tensor is on a device or carries a graph, and cannot leave its process."""


def memory(storage: UntypedStorage) -> memoryview:
    """The bytes of a CPU storage, valid while the caller keeps it."""
    if not storage.nbytes():
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _allocate(size: int, pinned: bool = False) -> UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device=_HOST_MEMORY, pin_memory=pinned).untyped_storage()


@dataclass
class Packed:
    """A pickle, and the storages of its tensors."""

    data: bytes
    storages: list[UntypedStorage] = field(default_factory=list)
    pinnable: bool = True

    @property
    def size(self) -> int:
        return len(self.data) + sum(storage.nbytes() for storage in self.storages)

    def checksums(self) -> list[int]:
        return [zlib.crc32(self.data), *(zlib.crc32(memory(storage)) for storage in self.storages)]

    def unpack(self) -> Any:
        return _Unpickler(self).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.storages: list[UntypedStorage] = []
        self.pinnable = True
        self._numbers: dict[tuple[int, int], int] = {}

    def persistent_id(self, value: object) -> tuple[int, torch.dtype | None] | None:
        if (found := private.split_storage(value)) is None:
            return None
        storage, dtype = found
        if storage.device != _HOST_MEMORY:
            raise DeviceError
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._numbers or not storage.nbytes():
            self._numbers[key] = len(self.storages)
            self.storages.append(storage)
        return self._numbers[key], dtype

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if not value.is_cpu or value.grad_fn:
            raise DeviceError
        strided = value.layout is torch.strided and not value.is_nested
        self.pinnable &= strided and 0 not in value.stride()
        # A row of the dataset's own tensor would take the whole of that tensor along.
        if strided and type(value) is Tensor and value.untyped_storage().nbytes() > 2**16 + 8 * value.nbytes:
            return value.detach().clone().__reduce_ex__(_PROTOCOL)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed) -> None:
        super().__init__(io.BytesIO(packed.data))
        self._storages = packed.storages

    def persistent_load(self, key: tuple[int, torch.dtype | None]) -> Any:
        number, dtype = key
        return private.join_storage(self._storages[number], dtype)


def pack(value: object) -> Packed:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return Packed(file.getvalue(), pickler.storages, pickler.pinnable)


def dumps(value: object) -> list[bytes]:
    """For a small value, such as a batch's indices. Unlike pickle's, the result holds no address."""
    packed = pack(value)
    return [packed.data, *(bytes(memory(storage)) for storage in packed.storages)]


def loads(parts: list[bytes]) -> Any:
    storages = [_allocate(len(part)) for part in parts[1:]]
    for storage, part in zip(storages, parts[1:], strict=True):
        memory(storage)[:] = part
    return Packed(parts[0], storages).unpack()


def send(connection: Connection, header: object, packed: Packed) -> None:
    """Pass the batch in a file without a name, so that the sender need not wait for the receiver."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("batch"), "wb") if in_memory else tempfile.TemporaryFile() as file:
        pickle.dump((header, packed.data, [storage.nbytes() for storage in packed.storages]), file)
        for storage in packed.storages:
            file.write(memory(storage))
        file.seek(0)
        reduction.send_handle(connection, file.fileno(), 0)


def receive(connection: Connection, pinned: bool) -> tuple[Any, Packed]:
    with open(reduction.recv_handle(connection), "rb") as file:
        header, data, sizes = pickle.load(file)
        storages = [_allocate(size, pinned) for size in sizes]
        for storage in storages:
            if file.readinto(memory(storage)) != storage.nbytes():
                raise EOFError
    return header, Packed(data, storages)
