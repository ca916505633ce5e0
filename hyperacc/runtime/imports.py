"""Calls a function when a module has been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]

_waiting: dict[str, list[Callback]] = {}


class Finder:
    """Finds nothing itself. For names that it `wants`, it has `adjust` change what the other finders give."""

    def __init__(self, wants: Callable[[str], bool], adjust: Callable[[str, Any], ModuleSpec | None]) -> None:
        self._wants, self._adjust = wants, adjust

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._wants(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        return self._adjust(name, next(filter(None, specs), None))


class LoaderProxy:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)


class _Loader(LoaderProxy):
    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        super().exec_module(module)
        for callback in _waiting.pop(name, ()):
            callback(sys.modules[name])


def _tell_when_loaded(name: str, spec: Any) -> ModuleSpec | None:
    if spec is not None and hasattr(spec.loader, "exec_module"):
        spec.loader = _Loader(spec.loader)
    return spec


_finder = Finder(lambda name: bool(_waiting.get(name)), _tell_when_loaded)


def when_imported(name: str, callback: Callback) -> Callable[[], None]:
    """Call `callback(module)` now if the module is loaded, otherwise once it is. Returns a way to cancel."""

    def cancel() -> None:
        if callback in _waiting.get(name, ()):
            _waiting[name].remove(callback)

    # A module that is loaded and still has waiters is in the middle of its own import.
    if sys.modules.get(name) is not None and not _waiting.get(name):
        callback(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(callback)
        _finder.install()
    return cancel


def module_name(thing: object) -> str:
    """Of the module that defines a function or class. A built-in method, such as `[].append`, has none."""
    return getattr(thing, "__module__", None) or ""
