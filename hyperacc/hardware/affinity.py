"""Reads and sets which CPUs this process runs on."""

from __future__ import annotations

import contextlib
import multiprocessing
import os

from hyperacc.hardware import limits
from hyperacc.hardware.topology import Cpus, format_cpus, parse_cpus
from hyperacc.runtime.edits import Edits

#: "<the job's CPUs>;<the CPUs that we bound to>". Lightning starts the other ranks from rank 0, and
#: they must divide the job's CPUs, not the share that they inherit.
_VARIABLE = "HYPERACC_CPUS"


def is_bound() -> bool:
    """True if the current mask is one that we set, here or in a parent."""
    _, _, bound = os.environ.get(_VARIABLE, "").partition(";")
    return parse_cpus(bound) == limits.allowed_cpus()


def job_cpus() -> Cpus:
    job, _, _ = os.environ.get(_VARIABLE, "").partition(";")
    return parse_cpus(job) if is_bound() else frozenset(limits.allowed_cpus())


def bind(cpus: Cpus, edits: Edits) -> None:
    """Move every thread, and the loader workers that are already running. Later ones inherit the mask."""
    before = frozenset(limits.allowed_cpus())
    edits.set_variable(_VARIABLE, f"{format_cpus(job_cpus())};{format_cpus(cpus)}")
    if "KMP_AFFINITY" not in os.environ:
        edits.set_variable("KMP_AFFINITY", "disabled")  # or Intel's OpenMP resets the mask after a fork
    edits.on_undo(lambda: _move(before))
    _move(cpus)


def _move(cpus: Cpus) -> None:
    os.sched_setaffinity(0, cpus)
    for pid in (os.getpid(), *(child.pid for child in multiprocessing.active_children() if child.daemon)):
        with contextlib.suppress(FileNotFoundError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cpus)
