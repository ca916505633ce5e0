"""The one way to write a file, so that it appears whole or not at all."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path


def write_atomically(
    path: str | Path,
    content: bytes | Callable[[Path], object],
    *,
    durable: bool = False,
    exclusive: bool = False,
) -> None:
    """`content` is the data, or a function that fills the path it is given. Raises OSError.

    A link stays a link and a file keeps its mode. `durable` waits until the data are on the disk.
    `exclusive` raises FileExistsError in place of replacing a file.
    """
    fill = content if callable(content) else lambda file: file.write_bytes(content)
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    if is_descriptor or (os.path.exists(path) and not os.path.isfile(path)):
        fill(Path(path))  # neither a pipe nor the log behind a redirected /dev/stdout may be replaced
        return
    target = Path(os.path.realpath(path))
    # Nothing of the target's name is in it, because torchfrtrace reads every file with the dumps' prefix.
    partial = target.with_name(f".{os.getpid()}-{threading.get_native_id()}.partial")
    try:
        partial.touch()
        if target.exists():
            shutil.copymode(target, partial)
        fill(partial)
        if durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        if exclusive:
            os.link(partial, target)
        else:
            partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
