"""A checkpoint is written in a hidden folder near its place, and is renamed there once it is whole."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import socket
import time
from pathlib import Path

import psutil

from hyperacc.passes.host.async_checkpoint import access
from hyperacc.passes.host.async_checkpoint.peers import Peers
from hyperacc.passes.host.async_checkpoint.snapshot import Write

PARTIAL = ".hyperacc-partial"
#: What another host's job has left for this long, it will not finish.
_ABANDONED_SECONDS = 24 * 3600

_numbers = itertools.count()


def _files(path: Path) -> list[Path]:
    return [each for each in (path, *path.rglob("*")) if each.is_file() or each.is_symlink()]


def _move(source: Path, target: Path) -> None:
    """A folder that exists may hold other files too, so there the new ones replace the old one by one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not target.is_dir():
        source.replace(target)
        return
    moves = {file: target / file.relative_to(source) for file in _files(source)}
    with contextlib.ExitStack() as replaced:
        # Freeing a large file takes long. While it is open, that waits until all have been replaced.
        for file in moves.values():
            file.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):
                replaced.enter_context(file.open("rb"))
        for file, destination in moves.items():
            file.replace(destination)


def _clear_abandoned(root: Path) -> None:
    """Those of jobs that were killed. Other jobs may be saving beside this one."""
    for folder in root.glob("*-*@*"):
        process, host = folder.name.split("@", 1)
        with contextlib.suppress(OSError, ValueError):
            has_died = host == socket.gethostname() and not psutil.pid_exists(int(process.split("-")[0]))
            if has_died or time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)


def _near(target: Path, levels: int) -> Path:
    """The folder that many levels above the target. Where files could not move from there, one below."""
    device = next(folder for folder in (target, *target.parents) if folder.exists()).stat().st_dev
    for folder in reversed(target.parents[:levels]):
        if not folder.exists() or (folder.stat().st_dev == device and os.access(folder, os.W_OK)):
            return folder
    return target if target.is_dir() else target.parent


class Staging:
    """For one rank's part of one checkpoint, a file or a folder."""

    def __init__(self, target: Path, levels_above: int = 1) -> None:
        self.target, self._peers = target, Peers(target)
        self._root = access.unheard(_near, target, levels_above) / PARTIAL
        self.path = self._root / f"{os.getpid()}-{next(_numbers)}@{socket.gethostname()}" / target.name
        #: The files that are yet to be written.
        self.writes: dict[Path, Write] = {}

    def make(self, folder: Path) -> None:
        """`folder` is `path` or its parent."""
        with contextlib.suppress(FileNotFoundError):  # another rank has just removed the empty root
            access.unheard(os.makedirs, folder)
        access.unheard(os.makedirs, folder, 0o777, True)

    def publish(self) -> None:
        _clear_abandoned(self._root)
        try:
            while self.writes:
                self.writes.pop(next(iter(self.writes)))()
            for file in _files(self.path):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
        except Exception as error:
            # torch and safetensors report a full disk in words of their own, and with no error number.
            if not isinstance(error, OSError) and shutil.disk_usage(self._root).free < 1 << 20:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        if self._peers.rank == 0:
            for offered in filter(Path.exists, self._peers.offered()):
                _move(offered, self.path)
                shutil.rmtree(offered.parent)
        # Another rank's files are still there if they came late, or if its host has a disk of its own.
        if (self._peers.rank == 0 or self._peers.hand_over(self.path)) and self.path.exists():
            _move(self.path, self.target)
        self._end(published=True)

    def discard(self) -> None:
        self.writes.clear()
        self._end(published=False)

    def _end(self, published: bool) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._root.rmdir()
        self._peers.announce(published)
