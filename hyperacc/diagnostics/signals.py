"""Acts on a signal or a C++ abort, even while the main thread waits in a collective and runs no handler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from hyperacc.runtime.edits import Edits
from hyperacc.runtime.forks import around_forks

#: Launchers end the other ranks with the first. The second only asks for a dump.
_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)
#: The action may itself hang on a broken device, and must not keep the process from ending.
_PATIENCE = 10.0
_SIGSET_BYTES = 128

_listening: list[Edits] = []
#: Never freed, because whoever replaces a handler may still call it.
_terminators: list[Any] = []


def _die_of(number: int) -> None:
    ctypes.CDLL(None).signal(number, ctypes.c_void_p(0))  # SIG_DFL, which only the main thread may set
    os.kill(os.getpid(), number)


def with_patience(action: Callable[[str], None], reason: str) -> None:
    """Run the action in a thread, which no signal's handler interrupts, and wait a while for it."""
    worker = threading.Thread(target=action, args=(reason,), name="hyperacc-dump", daemon=True)
    try:
        worker.start()
    except RuntimeError:  # the process is out of threads, or Python is shutting down
        action(reason)
    else:
        worker.join(_PATIENCE)


def before_terminate(action: Callable[[str], None], edits: Edits) -> None:
    """Call `action(reason)` before an uncaught C++ exception aborts the process.

    Gloo ends a rank so when its peer sends more than it expects, which is when the peer skipped a call.
    """
    try:
        set_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
    except (OSError, AttributeError):
        return
    set_terminate.argtypes, set_terminate.restype = [ctypes.c_void_p], ctypes.c_void_p
    procedure, owner = ctypes.CFUNCTYPE(None), [os.getpid()]

    def terminating() -> None:
        with contextlib.suppress(BaseException):
            if os.getpid() in owner:
                with_patience(action, "was aborted by a C++ exception")
        procedure(earlier)()  # prints the exception and aborts

    def restore() -> None:
        owner.clear()
        if (current := set_terminate(earlier)) != ours:
            set_terminate(current)

    _terminators.append(procedure(terminating))
    ours = ctypes.cast(_terminators[-1], ctypes.c_void_p).value
    earlier = set_terminate(ours)
    edits.on_undo(restore)


def listen(action: Callable[[str], None], edits: Edits) -> None:
    """Call `action(reason)` on SIGTERM and SIGUSR2. SIGTERM then does what it did before."""
    if threading.current_thread() is not threading.main_thread():
        return
    own = Edits()
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    # None is a handler from outside Python, which could not be put back.
    before = {number: found for number, found in before.items() if found not in (None, signal.SIG_IGN)}

    def act(number: int) -> None:
        if own in _listening:
            with_patience(action, f"received {signal.Signals(number).name}")
        # Lightning calls us from a handler of its own, and then ends the run in good order.
        fatal = number == signal.SIGTERM and before[signal.SIGTERM] == signal.SIG_DFL
        if fatal and signal.getsignal(number) is handler:
            _die_of(number)

    def handler(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM or not woken:
            act(number)
        if callable(earlier := before[signal.Signals(number)]):
            earlier(number, frame)

    def wait() -> None:
        with receiver:
            while received := receiver.recv(1):
                if received[0] in before:
                    act(received[0])

    def restore() -> None:
        for number, earlier in before.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, earlier)
        if woken and (current := signal.set_wakeup_fd(-1)) != sender.fileno():
            signal.set_wakeup_fd(current)
        sender.close()

    # Python's C handler writes each signal's number to this socket at once.
    receiver, sender = socket.socketpair()
    receiver.setblocking(True)
    sender.setblocking(False)
    taken = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    woken = taken == -1
    if not woken:
        signal.set_wakeup_fd(taken)  # an event loop's
    for number in before:
        signal.signal(number, handler)
    threading.Thread(target=wait, name="hyperacc-signals", daemon=True).start()
    if not _listening:
        _block_during_forks(own)
    own.on_undo(restore)
    own.append(_listening, own)
    edits.on_undo(own.undo)


def _block_during_forks(edits: Edits) -> None:
    """A forked child shares the socket, so until it has left, a signal to it would look like one to us."""
    libc = ctypes.PyDLL(None)  # keeps the GIL, so that no other thread forks in between
    blocked, before = (ctypes.create_string_buffer(_SIGSET_BYTES) for _ in range(2))
    for number in _SIGNALS:
        libc.sigaddset(blocked, number)
    unblock = functools.partial(libc.pthread_sigmask, int(signal.SIG_SETMASK), before, None)
    block = functools.partial(libc.pthread_sigmask, int(signal.SIG_BLOCK), blocked, before)
    around_forks(edits, block, unblock)
    owner = os.getpid()
    edits.on_undo(lambda: unblock() if os.getpid() != owner else None)


def _leave() -> None:
    for edits in _listening[::-1]:
        edits.undo()


os.register_at_fork(after_in_child=_leave)
