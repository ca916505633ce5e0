"""Ends every process of a trial, also when the harness itself is killed."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from hyperacc.tools.harness.protocol import FOLDER_VARIABLE

_SECONDS_TO_DIE = 10


def _folder_of(process: psutil.Process) -> Path:
    return Path(process.environ().get(FOLDER_VARIABLE, ""))


def _members(folder: Path, session: int | None) -> set[psutil.Process]:
    """Launchers give ranks sessions of their own, and a program may clear its variables, so both count."""
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session or _folder_of(process).is_relative_to(folder):
                family = (process, *process.children(recursive=True))
                found.update(member for member in family if member.status() != psutil.STATUS_ZOMBIE)
    return found


def kill(folder: Path, session: int | None = None) -> None:
    """Kill the trials in or below this folder. A gentler signal would make some jobs save a checkpoint."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (members := _members(folder, session)) and time.monotonic() < deadline:
        # All stop before any dies, so that none reacts to the death of another.
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in members:
                with contextlib.suppress(psutil.Error):
                    end(process)
        time.sleep(0.02)


@contextlib.contextmanager
def workspace(parent: str | None = None) -> Iterator[Path]:
    """A folder for trials. A janitor process clears up when our end of its pipe closes, however we end."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix="hyperacc-", dir=parent))
    with subprocess.Popen(
        [sys.executable, "-m", __name__, folder], stdin=subprocess.PIPE, cwd=os.sep, start_new_session=True
    ):
        try:
            yield Path(folder)
        finally:
            _clear(Path(folder))


def remove(folder: Path) -> None:
    """Also the folders in it that their owner may not enter, as an overlay leaves them."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _clear(folder: Path) -> None:
    kill(folder)
    remove(folder)


if __name__ == "__main__":
    sys.stdin.read()
    _clear(Path(sys.argv[1]))
