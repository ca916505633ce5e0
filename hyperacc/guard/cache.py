"""Decisions that outlive the process: one small file for each, in `cache_dir`.

A cache that is missing, damaged or read-only costs only the time to decide again.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from hyperacc.hardware import devices
from hyperacc.runtime.files import write_atomically
from hyperacc.runtime.version import __version__

_VERDICTS = {b"yes\n": True, b"no\n": False}


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hyperacc")


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(self, name: str, key: object, device: torch.device) -> bool | None:
        """`key` counts by its `repr`."""
        return _read(self._file(name, key, device))

    def put(self, name: str, key: object, device: torch.device, verdict: bool) -> bool:
        """Returns the verdict that stands: where ranks decide at once, the first one's."""
        file = self._file(name, key, device)
        data = b"yes\n" if verdict else b"no\n"
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(file, data, exclusive=True)
        if _read(file) is None:  # it is damaged, or the file system has no hard links
            with contextlib.suppress(OSError):
                write_atomically(file, data)
        stored = _read(file)
        return verdict if stored is None else stored

    def remembered(self, name: str, key: object, device: torch.device, decide: Callable[[], bool]) -> bool:
        verdict = self.get(name, key, device)
        return self.put(name, key, device, decide()) if verdict is None else verdict

    def _file(self, name: str, key: object, device: torch.device) -> Path:
        platform = __version__, torch.__version__, devices.adapter(device).fingerprint()
        digest = hashlib.sha256(repr((key, platform)).encode()).hexdigest()
        return self.folder / f"{name}-{digest[:32]}"


def _read(file: Path) -> bool | None:
    try:
        return _VERDICTS.get(file.read_bytes())
    except OSError:
        return None
