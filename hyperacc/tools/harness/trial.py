"""One run of the user's command, which advances only as far as it is told to."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from hyperacc.hardware import limits
from hyperacc.options.resolve import DISABLE, LAUNCHED
from hyperacc.tools.harness import processes
from hyperacc.tools.harness.protocol import VARIABLE, Channel, Spec
from hyperacc.tools.tune.plans import Plan
from hyperacc.tools.tune.results import CRASHED, HUNG, OUT_OF_MEMORY, Result, TuneError

_POLL = 0.01
#: A command that has started no Python with our hook by then is training for real.
_SECONDS_TO_LOAD = 30
#: A trial is ended before it takes the last of the job's memory.
_LAST_MEMORY = 0.02
_NO_MEMORY = re.compile(
    r"out ?of ?memory|MemoryError|can(no|')t allocate memory|bad_alloc|insufficient shared memory|Bus error",
    re.I,
)
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)(?:: .*)?)$", re.M)
_NOT_LOADED = (
    "the command did not load hyperacc. It must run the Python of an environment that hyperacc is installed "
    "in, on this host, with the variables that it is given."
)


class Trial:
    def __init__(self, command: list[str], plan: Plan, spec: Spec, folder: Path) -> None:
        self.result = Result(plan)
        self._spec, self._channel, self._log = spec, Channel(folder), folder / "output"
        self._channel.create(spec)
        self._loaded = self._closed = False
        self._recorder: int | None = None
        self._group: int | None = None
        self._started = time.monotonic()
        variables = {"PYTHONHASHSEED": "0"} | os.environ | {LAUNCHED: "1", VARIABLE: str(folder)}
        variables |= {DISABLE: "", "WANDB_MODE": "disabled"}
        with self._log.open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=variables,
                    start_new_session=True,
                )
            except OSError as error:
                raise TuneError(f"cannot run {command[0]!r}: {error.strerror}.") from None

    @property
    def steps(self) -> int:
        return len(self.result.losses)

    @property
    def is_live(self) -> bool:
        return not self._closed

    def advance(self, steps: int, patience: float, tick: Callable[[], None]) -> None:
        """Run until that many steps are done, or for 0 until start-up is. `patience` bounds a silence."""
        if self._closed:
            return
        self._channel.allow(steps)
        heard = memory_checked = time.monotonic()
        while True:
            code = self._process.poll()
            now = time.monotonic()
            for record in self._channel.receive():
                self._take(record)
                heard = now
            if self._group is not None and self.steps >= steps:
                return
            if code is not None:
                return self._exited(code)
            if not self._loaded and now - self._started > _SECONDS_TO_LOAD:
                raise TuneError(_NOT_LOADED)
            if now - heard > patience:
                return self._fail(HUNG, f"no step for {patience:.0f} s")
            if now - memory_checked > 0.25:
                memory_checked, (total, available) = now, limits.memory()
                if available < _LAST_MEMORY * total:
                    return self._fail(OUT_OF_MEMORY, "it was about to take the last of the host's memory")
            if self._spec.freeze and self._group is not None:
                # Each time, because the trial may stop itself just after it has been allowed to go on.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._group, signal.SIGCONT)
            tick()
            time.sleep(_POLL)

    def _take(self, record: dict[str, Any]) -> None:
        result = self.result
        self._loaded = True
        if record["kind"] == "ready" and self._recorder is None:
            self._recorder, self._group = record["pid"], record["group"]
            result.start_up = time.monotonic() - self._started
        elif record["kind"] == "steps" and record["pid"] == self._recorder:
            times = result.warm_up if self.steps < self._spec.warm_up else result.turns
            times.append(record["seconds"] / len(record["losses"]))
            result.losses += record["losses"]
            result.norms += [record["norms"]] if "norms" in record else []
            result.facts = record.get("facts", result.facts)

    def _exited(self, code: int) -> None:
        if code == 0:
            self.result.ended = True
            self.close()
            if not self._loaded:
                raise TuneError(_NOT_LOADED)
            return
        output = self._output()
        # The first error is the cause. Launchers add their own after it.
        errors = _ERROR.findall(output)
        cause = errors[0] if errors else signal.strsignal(-code) if code < 0 else f"exit status {code}"
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # as the kernel does when memory runs out
        self._fail(OUT_OF_MEMORY if killed or any(map(_NO_MEMORY.search, errors)) else CRASHED, cause or "")

    def _output(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 50_000))
            return log.read().decode(errors="replace")

    def _fail(self, failure: str, cause: str) -> None:
        self.result.failure, self.result.cause = failure, cause.strip()[:200]
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        result = self.result
        result.memory = result.facts.get("peak", 0)
        if result.facts.get("device") == "cpu" and result.facts.get("workers"):
            with contextlib.suppress(psutil.Error):
                result.memory += sum(
                    w.memory_full_info().uss for w in psutil.Process(self._recorder).children()
                )
        processes.kill(self._channel.folder, self._process.pid)
        self._process.wait()
        self._closed = True
        result.output = "\n".join(self._output().splitlines()[-25:])
