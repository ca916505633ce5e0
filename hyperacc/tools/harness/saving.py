"""Checks before any trial that a file can be written, and writes it whole or not at all."""

import os
import tempfile
from pathlib import Path

from hyperacc.errors import ConfigError
from hyperacc.runtime.files import write_atomically


def check_writable(path: str) -> None:
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if path.endswith(os.sep) or (target.exists() and not target.is_file()):
            raise ConfigError(f"{path}: not a regular file.")
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise ConfigError(f"{path}: the file is read-only.")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ConfigError(f"{path}: cannot write there: {error.strerror}.") from None


def write(path: str, data: bytes) -> None:
    try:
        write_atomically(os.path.expanduser(path), data, durable=True)
    except OSError as error:
        raise ConfigError(f"{path}: cannot write there: {error.strerror}.") from None
