"""Lets a framework's own code save a folder, while the large files in it are only copied to memory."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from hyperacc.passes.host.async_checkpoint import access, snapshot
from hyperacc.passes.host.async_checkpoint.staging import Staging
from hyperacc.runtime.edits import Edits

Call = Callable[..., Any]

#: Where safetensors' `save_file` is, and the names under which libraries have imported it.
_SAVE_FILE = {
    "safetensors.torch": "save_file",
    "accelerate.utils.other": "safe_save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
}


@contextlib.contextmanager
def deferring(staging: Staging, no_room: Callable[[], None]) -> Iterator[None]:
    """Within, what this thread saves there with `torch.save` or safetensors joins `staging.writes`."""
    edits, thread, writes = Edits(), threading.get_ident(), staging.writes

    def defer(file: object, copy: Callable[[Path], snapshot.Write | None]) -> bool:
        if threading.get_ident() != thread or not isinstance(file, str | os.PathLike):
            return False
        path = access.real_path(file)
        if not (path.is_relative_to(staging.path) and path.parent.is_dir()):
            return False
        writes.pop(path, None)
        try:
            if write := copy(path):
                writes[path] = write
        except snapshot.NoRoom:
            no_room()
        return path in writes

    def save(stock: Call, /, *args: Any, **kwargs: Any) -> None:
        is_plain = len(args) == 2 and not kwargs
        if not (is_plain and defer(args[1], lambda path: snapshot.of_torch_save(args[0], path))):
            stock(*args, **kwargs)

    def save_file(stock: Call, /, tensors: Any, filename: Any, metadata: Any = None) -> None:
        if not defer(filename, lambda path: snapshot.of_safetensors(stock, tensors, path, metadata)):
            stock(tensors, filename, metadata)

    def accessed(how: str, path: Path) -> None:
        """A hook may use a file that it has just saved."""
        for file in [f for f in writes if f == path or (how == access.REMOVES and f.is_relative_to(path))]:
            writes.pop(file)()

    edits.wrap(torch, "save", save)
    for name, attribute in _SAVE_FILE.items():
        if hasattr(module := sys.modules.get(name), attribute):
            edits.wrap(module, attribute, save_file)
    access.listen(accessed, edits)
    try:
        yield
    finally:
        edits.undo()
