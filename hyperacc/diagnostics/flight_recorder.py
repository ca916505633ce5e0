"""Dumps the flight recorder where the library would not: for Gloo, and from a rank stuck elsewhere."""

from __future__ import annotations

import functools
import logging
import os
import pickle
import re
import shlex
import sys
import threading
import traceback
from datetime import timedelta
from time import monotonic, time
from typing import Any

import psutil

from hyperacc.compat.lightning import SIGTERM_HANDLER, before_killing_ranks
from hyperacc.compat.torch.distributed import (
    collective_logger,
    process_groups,
    recorded_collectives,
    set_collective_timeouts,
)
from hyperacc.diagnostics import folders, signals
from hyperacc.diagnostics.training_loop import Instrument
from hyperacc.errors import summary
from hyperacc.hardware import hccl
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger


def _recorded() -> dict[str, Any]:
    record: dict[str, Any] = {"version": "2.4", "entries": []}
    for part in (pickle.loads(data) for data in recorded_collectives()):
        # Lightning broadcasts from its SIGTERM handler, which would look like joining the stuck call.
        entries = [
            entry
            for entry in part.get("entries", ())
            if all(frame["name"] != SIGTERM_HANDLER.name for frame in entry.get("frames", ()))
        ]
        if entries:
            record |= part | {"entries": record["entries"] + entries}
    return record


def _stacks(error: BaseException | None, raised_in: str) -> dict[str, traceback.StackSummary]:
    """Each thread's frames, outermost first. The main thread comes first. One that raised is at its error."""
    frames = sys._current_frames()
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith("hyperacc")]
    stacks = {t.name: traceback.extract_stack(frames[t.ident]) for t in threads if t.ident in frames}
    if error is not None and error.__traceback__ is not None:
        callers = traceback.extract_stack(error.__traceback__.tb_frame)[:-1]
        whole = traceback.StackSummary.from_list([*callers, *traceback.extract_tb(error.__traceback__)])
        stacks[raised_in or threading.current_thread().name] = whole
    return stacks


def _explain_hccl_timeout() -> None:
    given = os.environ.get(hccl.EXEC, "")
    default = 1091 if os.environ.get(hccl.MODE) == "AIV" else 1836
    seconds = int(given) if given.isdecimal() else default
    logger.info(
        "[flight recorder] HCCL dumps by itself %s: 60 s before %s (%s), and at least after 60 s. Lower "
        "that variable to dump sooner. Its monitor may then end the process.",
        f"when a collective has waited for {max(60, seconds - 60)} s" if seconds else "late or never",
        hccl.EXEC,
        seconds if given else f"{default} by default",
    )


class CollectiveTimeout(Instrument):
    """As in torchtitan, the shorter timeout waits for the first step, which compiles and warms up."""

    name = "train_timeout_seconds"
    _due = True

    def step_ended(self) -> None:
        if self._due:
            self._due = False
            timeout = timedelta(seconds=self.options["comm.train_timeout_seconds"])
            self.edits.on_undo(set_collective_timeouts(timeout))


class FlightRecorder(Instrument):
    name = "flight recorder"

    def start(self) -> None:
        self._folder = folders.make(self.options, folders.DUMPS)
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._dumped: object = None
        self._had_group = self._stepped = False
        self.edits.on_undo(self._stopped.set)
        signals.listen(self.dump, self.edits)
        signals.before_terminate(self.dump, self.edits)
        before_killing_ranks(lambda: signals.with_patience(self.dump, "outlived another rank"), self.edits)
        self._watch_collectives()
        self.watch_uncaught_errors()
        if self.options["comm.train_timeout_seconds"]:
            threading.Thread(target=self._watch_steps, name="hyperacc-watchdog", daemon=True).start()
        if hccl.is_present() and ranks.current().rank == 0:
            _explain_hccl_timeout()

    def step_ended(self) -> None:
        self._stepped = True

    def failed(self, error: BaseException) -> None:
        gist = re.sub(r"\[\S+:\d+\] ", "", summary(error)).split(". ")[0]  # without the C++ source line
        dump = functools.partial(self.dump, error=error, raised_in=threading.current_thread().name)
        signals.with_patience(dump, f"raised {gist}")

    def _watch_collectives(self) -> None:
        """torch logs a failed collective while it handles the error, even one that the program catches."""

        def look(record: logging.LogRecord) -> bool:
            error = sys.exc_info()[1]
            if isinstance(record.msg, dict) and "error" in record.msg and isinstance(error, RuntimeError):
                self.failed(error)
            return True

        if source := collective_logger():
            source.addFilter(look)
            self.edits.on_undo(lambda: source.removeFilter(look))

    def _watch_steps(self) -> None:
        usual, dumped_for = self.options["comm.train_timeout_seconds"], None
        while True:
            limit = usual if self._stepped else self.options["comm.init_timeout_seconds"] or usual
            since = self.loop.progressed
            left = since + limit - monotonic()
            if left <= 0 and since != dumped_for:
                dumped_for = since
                self.dump(f"ended no step for {limit} s")
            if self._stopped.wait(min(left, 1.0) if left > 0 else 0.25):
                return

    def dump(self, reason: str, error: BaseException | None = None, raised_in: str = "") -> None:
        """Never raises. Not for the main thread, where SIGTERM's handler would wait for the lock it holds."""
        if not self._lock.acquire(timeout=30):
            return
        try:
            # Once the group is destroyed, a dump would say less than the one that it replaces.
            if ranks.has_group() or not self._had_group:
                self._had_group, stacks, record = ranks.has_group(), _stacks(error, raised_in), _recorded()
                # The first dump of a stall shows its cause, and later ones only how the job was ended.
                moment = self.loop.progressed, [entry.get("record_id") for entry in record["entries"][-2:]]
                if moment != self._dumped or reason.endswith("SIGUSR2"):
                    self._write(record, reason, stacks)
                    self._dumped = moment
        except Exception as problem:
            logger.warning("[flight recorder] Could not dump: %s", summary(problem))
        finally:
            self._lock.release()

    def _write(self, record: dict[str, Any], reason: str, stacks: dict[str, traceback.StackSummary]) -> None:
        place = ranks.current()
        # Gloo files every group under the empty name, on which torchfrtrace fails.
        record["pg_config"] = {
            name: {"name": name, "desc": description, "ranks": str(members)}
            for name, description, members in process_groups()
        }
        record["hyperacc"] = {
            "world_size": place.world_size,
            "reason": reason,
            "step": self.loop.step + 1,
            "time": time(),
            "started": psutil.Process().create_time(),
            "stacks": {
                thread: [{"name": f.name, "filename": f.filename, "line": f.lineno} for f in stack[::-1]]
                for thread, stack in stacks.items()
            },
        }
        path = self._folder / f"{self.options['comm.save_traces_file_prefix']}{place.rank}"
        if folders.save(path, pickle.dumps(record)):
            # Also as text, because NCCL or HCCL may yet replace the dump with its own.
            text = "".join(f"\n{thread}:\n{''.join(stack.format())}" for thread, stack in stacks.items())
            data = f"Rank {place.rank} {reason}\n{text}".encode(errors="replace")
            folders.save(self._folder / f"stacks.{place.rank}.txt", data)
            folder = shlex.quote(str(self._folder))
            logger.warning("[flight recorder] This rank %s. Run: hyperacc trace %s", reason, folder)
