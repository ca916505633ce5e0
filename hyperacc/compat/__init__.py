"""Every private name of another library that hyperacc uses, in one module or folder for each library.

Declare a name at the top of its library's module, and reach it through the declaration:

    _WORLD = Private("torch.distributed.distributed_c10d", "_world")
    _BASE_SEED = Private("torch.utils.data.dataloader", "_BaseDataLoaderIter._base_seed", "dataloader")

    _WORLD.get()  # the object, or None
    _BASE_SEED.of(iterator)  # an instance's attribute, or None

Any release may drop such a name, so its absence must be safe. Either the default gives the cautious answer,
or `require` raises, or the declaration lists the features, phases or diagnostics that `missing` turns away.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from typing import Any

#: tests/test_compat.py checks that each of them exists in the installed libraries.
DECLARED: list[Private] = []


class Private:
    """The name at the dotted `path` within `module`. Declaring it imports nothing.

    For an attribute of instances, `path` goes through the class whose methods set or read it. `since` is the
    oldest release known to have the name, where a supported one lacks it, and `until` the first that may not.
    """

    def __init__(
        self, module: str, path: str, *needed_by: str, since: str | None = None, until: str | None = None
    ) -> None:
        self.until = until
        self.module, self.path, self.needed_by, self.since = module, path, needed_by, since
        self.library = module.partition(".")[0]
        self.name = path.rpartition(".")[2]
        DECLARED.append(self)

    def __repr__(self) -> str:
        return f"{self.module}.{self.path}"

    def owner(self) -> Any:
        """The module or class that should have the name, or None. Imports the module."""
        try:
            return functools.reduce(getattr, self.path.split(".")[:-1], importlib.import_module(self.module))
        except (ImportError, AttributeError):
            return None

    def get(self, default: Any = None) -> Any:
        """Imports the module. A hot path keeps the result."""
        return getattr(self.owner(), self.name, default)

    def require(self) -> Any:
        """For callers whose failure stops only their own feature."""
        if (found := self.get()) is None and not self.exists:
            raise AttributeError(_lacking([self]))
        return found

    def of(self, instance: object, default: Any = None) -> Any:
        return getattr(instance, self.name, default)

    @functools.cached_property
    def exists(self) -> bool:
        owner = self.owner()
        if isinstance(owner, type):
            return hasattr(owner, self.name) or _is_used_by(owner, self.name)
        return owner is not None and hasattr(owner, self.name)


def _is_used_by(cls: type, attribute: str) -> bool:
    """A class does not list its instances' attributes, but the code of its methods names them."""
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    methods = filter(inspect.isfunction, (m.__func__ if isinstance(m, staticmethod) else m for m in members))
    codes = [getattr(inspect.unwrap(method), "__code__", method.__code__) for method in methods]
    return any(attribute in code.co_names + code.co_varnames + code.co_consts for code in codes)


def _lacking(names: list[Private]) -> str:
    return f"it needs {', '.join(map(repr, names))}, which the installed release lacks"


def missing(*features: str) -> str | None:
    """Why these features must decline, or None. A library that the job has not imported lacks nothing."""
    needed = [name for name in DECLARED if not set(features).isdisjoint(name.needed_by)]
    absent = [name for name in needed if name.library in sys.modules and not name.exists]
    return _lacking(absent) if absent else None
