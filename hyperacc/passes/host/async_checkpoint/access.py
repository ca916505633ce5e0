"""Tells of the program's use of files just before it happens, so that it can wait for a checkpoint first.

A script that reads a checkpoint, adds a file to it or deletes an older one then finds what stock would have.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hyperacc.runtime.edits import Edits

TOUCHES, LISTS, REMOVES, STARTS = "touches", "lists", "removes", "starts a program"
#: `listener(how, path)`, with an absolute path that has no link in its folders.
Listener = Callable[[str, Path], None]

#: Python's audit events, each with how it uses its first arguments.
_EVENTS = {
    **dict.fromkeys(("open", "os.mkdir", "os.chmod", "os.utime", "os.chdir"), (TOUCHES,)),
    **dict.fromkeys(("os.link", "os.symlink"), (TOUCHES, TOUCHES)),
    **dict.fromkeys(("os.listdir", "os.scandir"), (LISTS,)),
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), (REMOVES,)),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec"), (STARTS,)),
    "os.rename": (REMOVES, TOUCHES),
}

_listeners: list[Listener] = []
_thread = threading.local()
os.register_at_fork(after_in_child=_listeners.clear)


def unheard(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call it without telling anybody of its use of files."""
    before, _thread.is_ours = getattr(_thread, "is_ours", False), True
    try:
        return function(*args)
    finally:
        _thread.is_ours = before


def real_path(path: str | bytes | os.PathLike[Any]) -> Path:
    return Path(unheard(os.path.realpath, os.fsdecode(path)))


def entry(path: str | os.PathLike[str]) -> Path:
    """What removing or replacing acts on: the link itself, if the path ends in one."""
    folder, last = os.path.split(os.path.abspath(path))
    return real_path(folder) / last


def _tell(how: str, path: object) -> None:
    if not isinstance(path, str | bytes | os.PathLike | None) or "\0" in (name := os.fsdecode(path or ".")):
        return
    paths = {entry(name)} if how == REMOVES else {entry(name), real_path(name)}
    for listener, real in itertools.product(_listeners[:], paths):
        listener(how, real)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _listeners and event in _EVENTS and not getattr(_thread, "is_ours", False):
        for how, path in zip(_EVENTS[event], arguments, strict=False):
            unheard(_tell, how, path)


def _opens(position: int, keyword: str) -> Callable[..., Any]:
    def around(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _listeners:
            _audit("open", (args[position] if len(args) > position else kwargs.get(keyword),))
        return function(*args, **kwargs)

    return around


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)


def install(edits: Edits) -> None:
    """Native code raises no audit event. Nor does `os.stat`, which is behind each test that a file exists."""
    _add_audit_hook()
    edits.wrap(torch, "save", _opens(1, "f"))
    for name, position in {"safe_open": 0, "serialize_file": 1}.items():
        if hasattr(safetensors := sys.modules.get("safetensors.torch"), name):
            edits.wrap(safetensors, name, _opens(position, "filename"))
    original = os.stat
    edits.wrap(os, "stat", _opens(0, "path"))
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in functions:  # shutil looks there
            functions.add(os.stat)
            edits.on_undo(functools.partial(functions.discard, os.stat))


def listen(listener: Listener, edits: Edits) -> None:
    _listeners.append(listener)
    edits.on_undo(lambda: listener in _listeners and _listeners.remove(listener))  # type: ignore[func-returns-value]
