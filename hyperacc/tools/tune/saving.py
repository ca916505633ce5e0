"""Checks before any trial that a file can be written, and writes it whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from hyperacc.errors import ConfigError


def _target(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # a link stays a link


def _partial(target: Path) -> Path:
    return target.with_name(f".{target.name[:200]}.{os.getpid()}")


def check_writable(path: str) -> None:
    target = _target(path)
    try:
        if path.endswith(os.sep) or (target.exists() and not target.is_file()):
            raise ConfigError(f"{path}: not a regular file.")
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise ConfigError(f"{path}: the file is read-only.")
        _partial(target).touch()
        _partial(target).unlink()
    except OSError as error:
        raise ConfigError(f"{path}: cannot write there: {error.strerror}.") from None


def write(path: str, data: bytes) -> None:
    target = _target(path)
    partial = _partial(target)
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise ConfigError(f"{path}: cannot write there: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
