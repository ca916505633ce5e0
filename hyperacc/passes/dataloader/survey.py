"""Finds the objects that a dataset can reach, and those among them that a worker cannot have."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import itertools
import logging
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn

from hyperacc.passes.dataloader import generators

OWN_GENERATOR = "it holds its own random generator, whose numbers workers would repeat"

#: Items followed in one container. Large ones hold samples, which are alike.
ITEMS = 64
ATOMS = (int, float, complex, str, bytes, range, type(None))
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
#: A path fills in caches as it is used, and never changes.
OPAQUE = (*ATOMS, PurePath, type, types.ModuleType, logging.Logger, Tensor)
_MAX_OBJECTS = 50_000
#: Items of one container that are searched for one of another type than the first ones.
_SCANNED = 10_000


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _is_installed(path: str) -> bool:
    return "-packages" in path or "/lib/python" in path or path.startswith("<frozen")


def _is_users(module: Any) -> bool:
    """Whether a module is the job's own. A library's globals are its own affair."""
    space = object.__getattribute__(module, "__dict__") if isinstance(module, types.ModuleType) else {}
    if space.get("__file__"):
        return not _is_installed(space["__file__"])
    top = space.get("__name__", "").partition(".")[0]
    if top == space.get("__name__", ""):
        return top not in sys.builtin_module_names
    return _is_users(sys.modules.get(top))


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[tuple[str, str], ...]:
    """The names in a function and the functions within it, each with the instruction that uses it."""
    found = [(i.opname, i.argval) for i in dis.get_instructions(code) if i.opcode in dis.hasname]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found += _names(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            found.append(("LOAD_CONST", constant))  # perhaps for `getattr`
    return tuple(dict.fromkeys(found))


def slots(value: Any) -> list[str]:
    members = (m for cls in type(value).__mro__ if "__slots__" in vars(cls) for m in vars(cls).values())
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def _items(container: Any) -> list[Any]:
    base: Any = next(cls for cls in CONTAINERS if isinstance(container, cls))
    items = iter(dict.values(container)) if base is dict else base.__iter__(container)
    first = list(itertools.islice(items, ITEMS))
    kinds = set(map(type, first))
    return first + [item for item in itertools.islice(items, _SCANNED) if type(item) not in kinds]


class Survey:
    """The objects that the roots hold, and that their own code names, nearest first."""

    def __init__(self, *roots: Any, without: Any = None) -> None:
        #: Globals, and attributes of modules and classes, each as its namespace and its name.
        self.variables: list[tuple[Mapping[str, Any], str]] = []
        self._modules: list[Any] = []
        self._attributes: dict[str, None] = {}
        found = {id(root): root for root in roots}
        queue = collections.deque(roots)
        while queue and len(found) < _MAX_OBJECTS:
            for part in self._parts(queue.popleft()):
                if id(part) not in found and part is not without:
                    found[id(part)] = part
                    queue.append(part)
        self.objects = list(found.values())

    def _read(self, space: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        names = list(names)
        self.variables += ((space, name) for name in names)
        return [space.get(name) for name in names]

    def _module_attributes(self, module: Any, names: Iterable[str]) -> list[Any]:
        return self._read(vars(module), (n for n in names if n in vars(module) and not n.startswith("__")))

    def _function_parts(self, function: Any) -> list[Any]:
        parts = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if _is_installed(function.__code__.co_filename):
            return parts
        names = _names(function.__code__)
        parts.append(vars(function))
        parts += self._read(function.__globals__, (name for use, name in names if use.endswith("_GLOBAL")))
        for imported in (name for use, name in names if use == "IMPORT_NAME"):
            parts += (sys.modules.get(name) for name in (imported, f"{_package(function)}.{imported}"))
        new = [name for name in dict.fromkeys(name for _, name in names) if name not in self._attributes]
        self._attributes.update(dict.fromkeys(new))
        for module in self._modules:
            parts += self._module_attributes(module, new)
        if "environ" in new or "getenv" in new:
            parts.append(os.environ)
        return parts

    def _class_parts(self, cls: type) -> list[Any]:
        if not _is_users(sys.modules.get(cls.__module__)):
            return [*cls.__bases__, *generators.private_among(vars(cls).values())]
        members = vars(cls).items()
        names = [
            n for n, m in members if n != "__init__" and (callable(m) or not n.startswith(("__", "_abc")))
        ]
        return [*cls.__bases__, *self._read(vars(cls), names)]

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, types.ModuleType) and _is_users(value):
            self._modules.append(value)
            return self._module_attributes(value, self._attributes)
        if isinstance(value, OPAQUE) or is_array(value):
            return ()
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, types.CellType):
            return (contents(value),)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            return (value.__self__,)
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, functools.cached_property):
            return (value.func,)
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        parts = _items(value) if isinstance(value, CONTAINERS) else []
        parts += getattr(value, "__dict__", {}).values()
        return [*parts, *(getattr(value, slot, None) for slot in slots(value)), type(value)]


def _package(function: Any) -> str:
    return function.__globals__.get("__package__") or ""


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _is_native_handle(value: Any) -> bool:
    """Files, sockets, database connections and locks are the objects that refuse to be pickled."""
    if isinstance(value, (*OPAQUE, dict, list, tuple, types.CellType, types.MappingProxyType)):
        return False
    if inspect.isroutine(value) or hasattr(type(value), "__get__") or is_array(value):
        return False
    if type(value).__module__.startswith(("pyarrow", "tokenizers", "pandas")):
        return False  # safe across fork, and costly to serialise
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


def hazard(objects: list[Any], *, handles: bool = True) -> str | None:
    """Why these objects cannot be copied into workers without changing the samples."""
    if generators.private_among(objects):
        return OWN_GENERATOR
    for value in objects:
        if isinstance(value, Tensor) and value.device.type != "cpu":
            return f"it holds tensors on {value.device.type}"
        if isinstance(value, nn.Parameter) and value.requires_grad:
            return "it refers to trainable weights, which would freeze in a worker"
        if handles and (isinstance(value, Iterator) or _is_native_handle(value)):
            return f"it holds an open {type(value).__name__}, which workers cannot share"
    return None
