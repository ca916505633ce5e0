"""`numabind`: gives each rank its own cores, on the NUMA node of its device."""

import os
import sys
from typing import Any

import psutil

from hyperacc.hardware import affinity, limits, locate, topology
from hyperacc.hardware.topology import Cpus, Unsure
from hyperacc.options.resolve import THREADS_UNSET
from hyperacc.passes.base import Declined, Job, Pass, counted

#: Variables through which something else binds CPUs, each with its values that mean off.
_OTHER_BINDERS = {
    "ACCELERATE_CPU_AFFINITY": ("0", "false", "no"),
    "CPU_AFFINITY_CONF": ("0",),
    "GOMP_CPU_AFFINITY": (),
    "OMP_PLACES": (),
    "OMP_PROC_BIND": ("false",),
}
_LAUNCHERS = ("TORCHELASTIC_RUN_ID", "SLURM_LOCALID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def device_indices(job: Job, kind: str) -> list[int]:
    """The visible device of each rank on this host. An entry point may have given them all."""
    size, rank = job.ranks.local_size, job.ranks.local_rank
    if size is None and not locate.is_host(kind):
        size = min(job.ranks.world_size, len(locate.near_devices(kind)))
    elif size is None and os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1"):
        size = job.ranks.world_size
    if size is None or rank >= size:
        raise Unsure("the number of ranks on this host is not known; set LOCAL_WORLD_SIZE")
    if locate.is_host(kind):
        return list(range(size))
    if len(job.indices) == size:
        return list(job.indices)
    own_index = job.device.index if job.device else None
    if size == 1:
        return [own_index or 0]
    if own_index not in (None, rank):
        raise Unsure(f"local rank {rank} uses device {own_index}, so the other ranks' devices are not known")
    return list(range(size))


def _ask_parent(method: str, default: Any) -> Any:
    """Call a method of the parent's `psutil.Process`, which may be gone or hidden."""
    try:
        return getattr(psutil.Process().parent(), method)()
    except (psutil.Error, AttributeError):
        return default


def _one_thread_by_launcher() -> bool:
    """torchrun and `accelerate launch` default to one thread, which starves a CPU rank."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    if THREADS_UNSET in os.environ:
        return True
    return "TORCHELASTIC_RUN_ID" in os.environ and "OMP_NUM_THREADS" not in _ask_parent("environ", os.environ)


class NumaBind(Pass):
    def can_apply_at_import(self) -> bool:
        # Pages stay where they are first touched, so a rank that knows its place binds at once.
        return not self.auto and "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ

    def declines(self, target: object) -> str | None:
        if not hasattr(os, "sched_setaffinity"):
            return "this system cannot bind threads to CPUs"
        for variable, off in _OTHER_BINDERS.items():
            if os.environ.get(variable, "").strip().lower() not in ("", *off):
                return f"{variable} already binds CPUs"
        launched = self.job.ranks.world_size > 1 and any(name in os.environ for name in _LAUNCHERS)
        if launched and affinity.job_cpus() < set(_ask_parent("cpu_affinity", ())):
            return "the launcher has already given this rank its CPUs"
        return None

    def apply(self, target: object) -> None:
        kind = self.job.device.kind if self.job.device else locate.present()
        try:
            indices = device_indices(self.job, kind)
            if locate.is_host(kind) and len(indices) == 1 and not _one_thread_by_launcher():
                raise Unsure("a lone CPU process keeps all its cores")
            cpus = affinity.plan(kind, indices, affinity.job_cpus())[self.job.ranks.local_rank]
        except Unsure as reason:
            if affinity.is_bound():  # by the rank that started us, whose share is not ours
                affinity.bind(affinity.job_cpus(), self.edits)
                self.outcome.note(f"left the CPUs of its parent: {reason}")
                self.outcome.done = True
                return
            raise Declined(str(reason)) from None
        affinity.bind(cpus, self.edits)
        threads = self._set_thread_count(cpus, kind)
        self.outcome.note(f"CPUs {topology.format_cpus(cpus)}, {counted(threads, 'thread')}")
        self.outcome.done = True

    def _set_thread_count(self, cpus: Cpus, kind: str) -> int:
        """One thread a core, unless the user asked for fewer."""
        threads = len(topology.cores(cpus))
        if quota := limits.cpu_quota():
            threads = min(threads, max(1, quota // (self.job.ranks.local_size or 1)))
        asked = os.environ.get("OMP_NUM_THREADS", "")
        torch = sys.modules.get("torch")
        now = int(asked) if asked.isdecimal() else None
        if torch:
            now = torch.get_num_threads()
        if now is not None and not (locate.is_host(kind) and now == 1 and _one_thread_by_launcher()):
            threads = min(threads, now)
        if torch is None:
            self.edits.set_variable("OMP_NUM_THREADS", str(threads))
        elif threads != now:
            torch.set_num_threads(threads)
            self.edits.on_undo(lambda: torch.set_num_threads(now))
        return threads


PASS = NumaBind
