"""Calls a function when a module has been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]

_waiting: dict[str, list[Callback]] = {}


def find_after(finder: Any, name: str, path: Any, target: Any) -> Any:
    """The spec that the finders behind this one give."""
    later = [f for f in sys.meta_path[sys.meta_path.index(finder) + 1 :] if hasattr(f, "find_spec")]
    return next(filter(None, (other.find_spec(name, path, target) for other in later)), None)


class _Finder:
    """Finds nothing itself. It only makes the real loader tell us when it has finished."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if not _waiting.get(name):
            return None
        spec = find_after(cls, name, path, target)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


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
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
    return cancel
