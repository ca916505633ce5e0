"""Hands the witness the tensors of each file that the job saves with torch or safetensors.

They are read as they are saved. No file is opened again, so nothing is unpickled.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from hyperacc.callbacks.flavours import PACKAGES
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported
from hyperacc.tools.harness.inside.witness import Witness, named_tensors

Call = Callable[..., Any]

#: Lightning's record of the best files so far. Its keys are file names, and its values are logged figures.
_BOOKKEEPING = "callbacks.ModelCheckpoint"


def _tensors_of(value: object) -> dict[str, Any]:
    found = named_tensors(value)
    return {n: t for n, t in found if not n.startswith(_BOOKKEEPING) and ".best_k_models." not in n}


class Saves:
    def __init__(self, witness: Witness) -> None:
        self._witness, self._edits = witness, Edits()
        #: The file that Lightning is saving. It gives `torch.save` only a buffer.
        self._file = ""
        #: By `id`, the tensors of each safetensors file that `async_checkpoint` has yet to write.
        self._copies: list[int] = []

    def watch(self) -> None:
        wrap = self._edits.wrap
        when_imported("torch", lambda torch: wrap(torch, "save", self._torch_save))
        when_imported("safetensors.torch", lambda module: wrap(module, "save_file", self._save_file))
        for package in PACKAGES:
            when_imported(package, lambda found: wrap(found.Trainer, "save_checkpoint", self._trainer_save))
        for package in ("lightning.fabric", "lightning_fabric"):
            when_imported(package, lambda found: wrap(found.Fabric, "save", self._fabric_save))
        when_imported("hyperacc.passes.host.async_checkpoint.snapshot", self._watch_snapshots)

    def _name(self, file: object) -> str:
        path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        return os.path.basename(self._file or (path if isinstance(path, str | os.PathLike) else ""))

    @contextlib.contextmanager
    def _saving(self, file: object) -> Iterator[None]:
        self._file = str(file)
        try:
            yield
        finally:
            self._file = ""

    def _trainer_save(self, save: Call, trainer: object, /, filepath: object, *args: Any, **kw: Any) -> Any:
        with self._saving(filepath):
            return save(trainer, filepath, *args, **kw)

    def _fabric_save(self, save: Call, fabric: object, /, path: object, *args: Any, **kwargs: Any) -> Any:
        with self._saving(path):
            return save(fabric, path, *args, **kwargs)

    def _torch_save(self, save: Call, /, obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        save(obj, f, *args, **kwargs)
        with self._witness.untimed():
            tensors = _tensors_of(obj)
        self._witness.saved(self._name(f), tensors)

    def _save_file(self, save: Call, /, tensors: Any, filename: object, *args: Any, **kwargs: Any) -> None:
        save(tensors, filename, *args, **kwargs)
        if id(tensors) in self._copies:
            self._copies.remove(id(tensors))
        else:
            self._witness.saved(self._name(filename), tensors)

    def _watch_snapshots(self, snapshot: ModuleType) -> None:
        """`async_checkpoint` writes from a copy, so the copy is what must equal stock's checkpoint."""
        import torch

        #: For the object that is being copied: the archive's record of each storage, by its address.
        records: dict[int, Any] = {}

        def pickled(original: Call, value: object) -> Any:
            found = original(value)
            records.update({record.data.data_ptr(): record for record in found if record.is_live})
            return found

        def copy_of(tensor: torch.Tensor) -> torch.Tensor:
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
            if not is_plain or (record := records.get(tensor.untyped_storage().data_ptr())) is None:
                return tensor.detach().to("cpu", copy=True)  # as torch's own pickling has just done
            empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return empty.set_(record.data, tensor.storage_offset(), tensor.shape, tensor.stride())

        def of_object(original: Call, value: object, *args: Any) -> Any:
            try:
                found = original(value, *args)
                with self._witness.untimed():
                    copies = {name: copy_of(tensor) for name, tensor in _tensors_of(value).items()}
            finally:
                records.clear()
            self._witness.saved(self._name(None), copies, is_copy=True)
            return found

        def of_safetensors(original: Call, *args: Any) -> Any:
            if write := original(*args):
                self._copies.append(id(copies := write.args[0]))
                self._witness.saved("", copies, is_copy=True)
            return write

        self._edits.wrap(snapshot.serialization, "pickled", pickled)
        self._edits.wrap(snapshot, "of_object", of_object)
        self._edits.wrap(snapshot, "of_safetensors", of_safetensors)
