"""Says what a stretch of code has asked of the device, and from which lines."""

import collections
import contextlib
import ctypes
import linecache
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from .library import native

#: A wait or an upload is put down to the innermost caller outside torch and the device's own code.
_PLUMBING = (
    f"{Path(torch.__file__).parent}/",
    *(
        str(Path(__file__).with_name(name))
        for name in ("ledger.py", "operators.py", "streams.py", "runtime.py")
    ),
)


class Entry(NamedTuple):
    #: For a wait, the operator or the kind of copy. For an upload, "pinned" or "pageable".
    what: str
    file: str
    line: int

    @property
    def code(self):
        return linecache.getline(self.file, self.line).strip()


@dataclass
class Activity:
    #: The number of launches of each kernel.
    launches: collections.Counter = field(default_factory=collections.Counter)
    #: Each time that the host waited for the kernels in the device's queue.
    waits: list = field(default_factory=list)
    uploads: list = field(default_factory=list)
    #: The time that passed outside kernels.
    host_seconds: float = 0.0


_watching = []


def record(kind, what):
    """`kind` is "wait" or "upload"."""
    if not _watching:
        return
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    # On autograd's thread, torch's own backward functions have no caller in Python.
    entry = Entry(what, frame.f_code.co_filename, frame.f_lineno) if frame else Entry(what, "backward", 0)
    for activity in _watching:
        (activity.waits if kind == "wait" else activity.uploads).append(entry)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def observer(kind, what):
    record(kind.decode(), what.decode())


def _launches_so_far():
    lines = native().sim_launches().decode().splitlines()
    return collections.Counter({name: int(count) for name, count in map(str.split, lines)})


def _host_clock():
    return time.perf_counter() - native().sim_kernel_nanoseconds() / 1e9


@contextlib.contextmanager
def watch():
    """Gives the `Activity` of all threads, which is complete once the block has ended."""
    activity, launches = Activity(), _launches_so_far()
    _watching.append(activity)
    start = _host_clock()
    try:
        yield activity
    finally:
        activity.host_seconds = _host_clock() - start
        _watching.pop()
        activity.launches = _launches_so_far() - launches


def measure(work):
    """The numbers of its launches and of its waits, and the host's seconds."""
    with watch() as activity:
        work()
    return activity.launches.total(), len(activity.waits), activity.host_seconds
