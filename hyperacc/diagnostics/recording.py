"""Records the operators of a few calls, in the main thread and in bounded memory.

torch keeps a profiler in the thread's state, and autograd restores that state after each node. A profiler
that is stopped in another thread, or inside a backward pass, therefore goes on recording. So the caller
starts a recording before a call and stops it in a `finally` after that call.
"""

from __future__ import annotations

import ctypes
import os
import threading
from time import monotonic, sleep

from hyperacc.compat.torch import modes, profiler
from hyperacc.compat.torch.compiler import COMPILER, never_compiled, skip_frames
from hyperacc.diagnostics import operators
from hyperacc.hardware import limits
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported

#: A recording is given up once the process's peak memory has risen by this much: about 50,000 operators.
_MOST_BYTES = 32 << 20
_SECONDS_BETWEEN_CHECKS = 0.005

#: The recording whose profiler is on.
_running: list[Recording] = []


def is_possible() -> bool:
    return threading.current_thread() is threading.main_thread() and not profiler.is_profiling()


class Recording:
    """It gives up after `seconds`. Undo `edits` only once `stop` has returned True."""

    def __init__(self, edits: Edits, seconds: float) -> None:
        made = monotonic()
        self.operators = operators.Operators()
        self._thread = threading.get_ident()
        self.is_whole = True
        self._started = 0.0
        self._was_stopped_in_backward = False
        operators.mark_our_kernels(edits)
        profiler.before_any_profiler(edits.wrap, self._make_way)
        edits.on_undo(when_imported(COMPILER, lambda _: skip_frames(_Muter.__bool__)))
        bounds = monotonic() + seconds, limits.peak_resident() + _MOST_BYTES
        watcher = threading.Thread(target=self._watch, args=bounds, name="hyperacc-recording", daemon=True)
        watcher.start()
        edits.on_undo(watcher.join)
        edits.on_undo(self.give_up)
        #: The time spent on setting up and on adding up the events, which is no part of the job's step.
        self.own_seconds = monotonic() - made

    def give_up(self) -> None:
        self.is_whole = False

    def _may_switch(self) -> bool:
        return threading.get_ident() == self._thread and not modes.in_backward()

    def start(self) -> None:
        if _running or not self._may_switch():
            return
        _running.append(self)  # first, so that the watcher cannot leave between the check and the start
        if self.is_whole and not profiler.is_profiling():
            asked = monotonic()
            profiler.record_operators()
            self._started = monotonic()
            self.own_seconds += self._started - asked
        else:
            self.give_up()
            _running.clear()

    def stop(self) -> bool:
        """Stops the profiler where that is safe. Returns whether it is off."""
        if self not in _running:
            return True
        if not self._may_switch():
            return False
        try:
            self._stop_profiler()
        finally:
            _running.clear()
        return True

    def _stop_profiler(self) -> None:
        profiler.report_operators(True)
        if not profiler.is_recording_operators():
            return
        stopped = monotonic()
        events = profiler.stop_recording_operators()
        if self._was_stopped_in_backward:
            profiler.drop_callbacks()
        elif self.is_whole:
            operators.add_on_host(self.operators, events)
        self.operators.recorded += stopped - self._started
        self.own_seconds += monotonic() - stopped

    def _make_way(self) -> None:
        """The program is about to start a profiler, and a thread can have only one."""
        if self not in _running or not profiler.is_recording_operators():
            return
        self.give_up()
        if not self.stop() and modes.in_backward():
            # This lasts until the node ends. Autograd then brings our profiler back, and `stop` ends it.
            self._stop_profiler()
            self._was_stopped_in_backward = True

    def _watch(self, deadline: float, most_bytes: int) -> None:
        while self.is_whole or self in _running:
            if not self.is_whole:
                _mute_soon()  # again and again, because each node of a backward pass begins unmuted
            elif monotonic() > deadline or limits.peak_resident() > most_bytes:
                self.give_up()
                continue
            sleep(_SECONDS_BETWEEN_CHECKS)


class _Muter:
    """Taking its truth value keeps further operators out of a recording that has been given up."""

    @never_compiled
    def __bool__(self) -> bool:
        if any(not recording.is_whole for recording in _running) and profiler.is_recording_operators():
            profiler.report_operators(False)
        return False


_MUTER = _Muter()


def _mute_soon() -> None:
    """Has the main thread mute itself between two bytecodes, even in a loop that calls nothing of ours.

    Unlike a ctypes callback, `PyObject_IsTrue` passes an exception such as Ctrl-C on to the program.
    """
    ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_MUTER))


def _stop_in_child() -> None:
    """A child that is forked during a recorded call never returns from that call."""
    for recording in _running[:]:
        recording.give_up()
        recording.stop()


os.register_at_fork(after_in_child=_stop_in_child)
