"""One run of a command, which advances only as far as it is told to."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from hyperacc.hardware import limits
from hyperacc.options.resolve import DISABLE, LAUNCHED
from hyperacc.runtime import startup_hook
from hyperacc.tools.harness import processes, protocol
from hyperacc.tools.harness.protocol import ControlChannel, Facts, Plan, Result, Spec, Trace, TrialError
from hyperacc.tools.harness.sandbox import Sandbox

_SECONDS_BETWEEN_CHECKS = 0.1
_LAST_LINES, _LONGEST_PATH = 25, 4096
#: A command that has started no Python with our hook by then is training for real.
_SECONDS_TO_LOAD = 30
#: A trial is ended before it takes the last of the job's memory.
_LAST_MEMORY = 0.02
_NO_MEMORY_LEFT = "it was about to take the last of the host's memory"
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)(?:: .*)?)$", re.M)
#: A line that tells of a write which Landlock, a read-only mount or an overlay has refused.
_REFUSAL = re.compile(
    "Permission denied|Read-only file system|Value too large for defined|Invalid cross-device link"
    "|readonly database|File .* cannot be opened",
    re.I,
)
_NOT_LOADED = (
    "the command did not load hyperacc. It must run the Python of an environment that hyperacc is installed "
    "in, on this host, with the variables that it is given."
)


def recording_variables() -> dict[str, str]:
    """The environment in which any training command reports its steps and has its options pinned."""
    ours = {LAUNCHED: "1", protocol.RECORDER_VARIABLE: "1", DISABLE: "", "WANDB_MODE": "disabled"}
    return {"PYTHONHASHSEED": "0"} | os.environ | ours | startup_hook.variables()


def turn_order(trials: Sequence[Trial], turn: int) -> Sequence[Trial]:
    """Alternating the order cancels drift, and whatever a trial leaves in the caches."""
    return trials[::-1] if turn % 2 else trials


class Trial:
    """`folder` must lie in a `processes.workspace()`, and `close` must be called."""

    def __init__(
        self,
        command: list[str],
        variables: Mapping[str, str],
        plan: Plan,
        spec: Spec,
        folder: Path,
        sandbox: Sandbox | None = None,
    ) -> None:
        self.result = Result(plan)
        self.steps = 0
        self.is_live = True
        #: Receives stdout and stderr.
        self.log = folder / "output"
        self._channel = ControlChannel(folder, spec)
        self._loaded = False
        #: The process that reports the steps, and its process group. None until start-up is over.
        self._reporter: int | None = None
        self._group: int | None = None
        #: The ranks that send traces.
        self._ranks = 0
        #: The process that traces each rank. A script may start another training after the first.
        self._tracers: dict[int, int] = {}
        self._is_finishing = False
        self._sandbox = sandbox or Sandbox(folder.parent)
        with self.log.open("wb") as log:
            try:
                self._process = self._sandbox.start(
                    command,
                    {**variables, protocol.FOLDER_VARIABLE: str(folder)},
                    folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                self._channel.close()
                raise TrialError(f"cannot run {command[0]!r}: {error.strerror}.") from None
        self._started = time.monotonic()
        self._reaper = threading.Thread(target=self._ring_at_exit, daemon=True)
        self._reaper.start()

    def _ring_at_exit(self) -> None:
        self._process.wait()
        self._channel.ring()

    def advance(self, steps: int, tick: Callable[[], None] | None = None, timeout: float = math.inf) -> None:
        """Run until that many steps are done, or for 0 until start-up is. A failure closes the trial.

        With `tick`, wake up regularly to call it, to watch the host's memory, and to end the trial after
        `timeout` seconds of silence. Without it, sleep until the trial reports or exits.
        """
        if not self.is_live:
            return
        self._channel.allow(steps)
        heard = time.monotonic()
        while True:
            code = self._process.returncode  # read first, so that no record of an ended trial is missed
            for record in self._channel.receive():
                self._take(record)
                heard = time.monotonic()
            if self._reporter is not None and min(self.steps, self._traced_steps()) >= steps:
                return
            if self._is_finishing and all(trace.ended for trace in self.result.traces.values()):
                return self._exited(0)
            if code is not None:
                return self._exited(code)
            if tick:
                tick()
                if not self._loaded and time.monotonic() - self._started > _SECONDS_TO_LOAD:
                    raise TrialError(_NOT_LOADED)
                if time.monotonic() - heard > timeout:
                    return self._fail(protocol.HUNG, f"no step for {timeout:.0f} s")
                total, available = limits.memory()
                if available < _LAST_MEMORY * total:
                    return self._fail(protocol.OUT_OF_MEMORY, _NO_MEMORY_LEFT)
            if self._channel.spec.freeze and self._group is not None:
                # Each time, because the trial may stop itself just after it has been allowed to go on.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._group, signal.SIGCONT)
            self._channel.sleep(_SECONDS_BETWEEN_CHECKS if tick or self._channel.spec.freeze else None)

    def finish(self, tick: Callable[[], None], timeout: float) -> None:
        """Let a traced job that has made its last step run to its end. A further step stops it too."""
        if self.is_live:
            self._measure_memory()  # while its workers are still there
            self._is_finishing = True
            self.advance(self.steps + 1, tick, timeout)

    def _take(self, record: dict[str, Any]) -> None:
        result = self.result
        self._loaded = True
        if record["kind"] == "ready" and self._reporter is None:
            self._reporter, self._group = record["pid"], record["group"]
            result.start_up = time.monotonic() - self._started
        elif record["kind"] == "steps" and record["pid"] == self._reporter:
            times = result.warm_up if self.steps < self._channel.spec.warm_up else result.turns
            times.append(record["seconds_per_step"])
            self.steps = record["steps"]
            result.losses += record["losses"]
            if "norms" in record:
                result.norms.append(record["norms"])
            if "facts" in record:
                result.facts = Facts(**record["facts"])
        elif record["kind"] == "mark":
            result.marks.add(record["event"])
        elif record["kind"] == "trace":
            self._ranks = record["ranks"]
            if self._tracers.setdefault(record["rank"], record["pid"]) == record["pid"]:
                result.traces.setdefault(record["rank"], Trace()).extend(record)

    def _traced_steps(self) -> float:
        """The steps that every rank has traced."""
        traces = self.result.traces.values()
        if len(traces) < self._ranks:
            return 0
        return min((len(trace.losses) for trace in traces), default=math.inf)

    def _exited(self, code: int) -> None:
        if code == 0:
            self.result.ended = True
            self.close()
            if not self._loaded:
                raise TrialError(_NOT_LOADED)
            return
        log = self._end_of_log()
        errors = _ERROR.findall(log)
        # Where Python did not fail itself, a program has told why shortly before the end.
        by_program = not errors or "CalledProcessError" in errors[0]
        refusals = list(filter(_REFUSAL.search, log.splitlines()[-_LAST_LINES:] if by_program else errors))
        if refusals and code > 0 and self._sandbox.advice:
            self.result.advice = self._sandbox.advice
            return self._fail(protocol.CRASHED, refusals[0], longest=_LONGEST_PATH)
        if errors:
            cause = errors[0]  # launchers add their own after it
        elif code < 0:
            cause = signal.strsignal(-code) or ""
        else:
            cause = f"exit status {code}"
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # as the kernel does when memory runs out
        out_of_memory = killed or any(map(limits.OUT_OF_MEMORY.search, errors))
        self._fail(protocol.OUT_OF_MEMORY if out_of_memory else protocol.CRASHED, cause)

    def _end_of_log(self) -> str:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 50_000))
            return log.read().decode(errors="replace")

    def _fail(self, failure: str, cause: str, longest: int = 200) -> None:
        self.result.failure, self.result.cause = failure, cause.strip()[:longest]
        self.result.failed_by = self._channel.allowed()
        self.close()

    def _measure_memory(self) -> None:
        result = self.result
        result.memory = result.facts.peak_bytes
        if result.facts.is_host and result.facts.workers:
            with contextlib.suppress(psutil.Error):
                workers = psutil.Process(self._reporter).children()
                result.memory += sum(worker.memory_full_info().uss for worker in workers)

    def close(self) -> None:
        if not self.is_live:
            return
        if not self._is_finishing:
            self._measure_memory()
        processes.kill(self._channel.folder, self._process.pid)
        self._reaper.join()
        self._sandbox.discard(self._channel.folder)
        processes.remove(self._channel.outputs)
        self._channel.close()
        self.is_live = False
        self.result.output = "\n".join(self._end_of_log().splitlines()[-_LAST_LINES:])
