"""`torch.save` in two halves: pickling now, and writing the archive later."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import IO, Any

import torch

from hyperacc.compat import Private
from hyperacc.runtime.edits import Edits

_MODULE, _FEATURE = "torch.serialization", "async_checkpoint"
_SAVE = Private(_MODULE, "_save", _FEATURE)
_OPEN = Private(_MODULE, "_open_zipfile_writer", _FEATURE)


@dataclass
class Record:
    """One member of the archive."""

    name: str
    data: Any
    size: int
    #: `data` is a storage of the job's, which goes on changing.
    is_live: bool


def pickled(value: object) -> list[Record]:
    """The records that `torch.save` would write. Those from an accelerator have been copied to the host."""
    records: list[Record] = []
    on_host: set[int] = set()

    def location_tag(tag_of: Any, storage: torch.UntypedStorage) -> str:
        if storage.device == torch.device("cpu"):
            on_host.add(storage.data_ptr())
        return tag_of(storage)

    class Archive:
        def write_record(self, name: str, data: Any, size: int) -> None:
            is_live = isinstance(data, torch.UntypedStorage) and data.data_ptr() in on_host
            records.append(Record(name, data, size, is_live and size > 0))

    edits = Edits()
    edits.wrap(torch.serialization, "location_tag", location_tag)
    try:
        _SAVE.require()(
            value, Archive(), torch.serialization.pickle, torch.serialization.DEFAULT_PROTOCOL, False
        )
    finally:
        edits.undo()
    return records


def write(records: list[Record], file: str | os.PathLike[str] | IO[bytes]) -> None:
    """As in `torch.save`, a path gives the archive its inner name, and an open file does not."""
    with _OPEN.require()(os.fspath(file) if isinstance(file, os.PathLike) else file) as archive:
        for record in records:
            archive.write_record(record.name, record.data, record.size)
