"""Finds the objects that a dataset can reach, and those among them that a worker cannot have."""

import collections
import dis
import functools
import gc
import inspect
import itertools
import logging
import os
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.runtime import random_state

#: Items followed in one container. Large ones hold samples, which are alike.
ITEMS = 64
ATOMS = (int, float, complex, str, bytes, range, type(None))
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
#: Not searched. A path is among them because it fills in caches as it is used, yet never changes.
OPAQUE = (*ATOMS, PurePath, type, types.ModuleType, logging.Logger, Tensor)
_MAX_OBJECTS = 50_000
#: Further items of a container that are scanned, and followed if their type is not among the first ones.
_SCANNED = 10_000


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _is_installed(path: str) -> bool:
    return "-packages" in path or "/lib/python" in path or path.startswith("<frozen")


def _is_user_module(module: object) -> bool:
    """Whether a module is the job's own. A library's globals are not followed."""
    if not isinstance(module, types.ModuleType):
        return True
    namespace = object.__getattribute__(module, "__dict__")  # `vars` would wake a lazy module
    if namespace.get("__file__"):
        return not _is_installed(namespace["__file__"])
    package, dot, _ = namespace.get("__name__", "").partition(".")
    return _is_user_module(sys.modules.get(package)) if dot else package not in sys.builtin_module_names


@functools.lru_cache(4096)
def _names_used(code: types.CodeType) -> tuple[tuple[str, str], ...]:
    """The names in a function and the functions within it, each with the instruction that uses it."""
    found = [(i.opname, i.argval) for i in dis.get_instructions(code) if i.opcode in dis.hasname]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found += _names_used(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            found.append(("LOAD_CONST", constant))  # perhaps for `getattr`
    return tuple(dict.fromkeys(found))


def slots(value: object) -> list[str]:
    members = (m for cls in type(value).__mro__ if "__slots__" in vars(cls) for m in vars(cls).values())
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def _items(container: Any) -> list[Any]:
    base: Any = next(cls for cls in CONTAINERS if isinstance(container, cls))
    items = iter(dict.values(container)) if base is dict else base.__iter__(container)
    first = list(itertools.islice(items, ITEMS))
    kinds = set(map(type, first))
    return first + [item for item in itertools.islice(items, _SCANNED) if type(item) not in kinds]


class ObjectGraph:
    """The objects that the roots hold, and that their own code names, nearest first."""

    def __init__(self, *roots: object, excluding: object = None) -> None:
        #: Globals, and attributes of modules and classes, each as its namespace and its name.
        self.variables: list[tuple[Mapping[str, Any], str]] = []
        self._modules: list[types.ModuleType] = []
        #: Every name that the code met so far uses, as an ordered set. Each may be a module's attribute.
        self._attributes: dict[str, None] = {}
        found = {id(root): root for root in roots}
        queue = collections.deque(roots)
        while queue and len(found) < _MAX_OBJECTS:
            for part in self._parts(queue.popleft()):
                if id(part) not in found and part is not excluding:
                    found[id(part)] = part
                    queue.append(part)
        self.objects = list(found.values())

    def why_unsafe_in_workers(self, *, allow_handles: bool = False) -> str | None:
        """Why the objects cannot be copied into workers without changing the samples."""
        if local_generators(self.objects):
            return "it holds its own random generator, whose numbers workers would repeat"
        for value in self.objects:
            if isinstance(value, Tensor) and not value.is_cpu:
                return f"it holds tensors on {value.device.type}"
            if isinstance(value, nn.Parameter) and value.requires_grad:
                return "it refers to trainable weights, which would freeze in a worker"
            if not allow_handles and (isinstance(value, Iterator) or _is_native_handle(value)):
                return f"it holds an open {type(value).__name__}, which workers cannot share"
        return None

    def _read(self, namespace: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        names = list(names)
        self.variables += ((namespace, name) for name in names)
        return [namespace.get(name) for name in names]

    def _module_attributes(self, module: types.ModuleType, names: Iterable[str]) -> list[Any]:
        return self._read(vars(module), (n for n in names if n in vars(module) and not n.startswith("__")))

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        parts: list[object] = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if _is_installed(function.__code__.co_filename):
            return parts
        names = _names_used(function.__code__)
        parts.append(vars(function))
        parts += self._read(function.__globals__, (name for use, name in names if use.endswith("_GLOBAL")))
        package = function.__globals__.get("__package__") or ""
        for imported in (name for use, name in names if use == "IMPORT_NAME"):
            parts += (sys.modules.get(name) for name in (imported, f"{package}.{imported}"))
        new = [name for name in dict.fromkeys(name for _, name in names) if name not in self._attributes]
        self._attributes.update(dict.fromkeys(new))
        for module in self._modules:
            parts += self._module_attributes(module, new)
        if "environ" in new or "getenv" in new:
            parts.append(os.environ)
        return parts

    def _class_parts(self, cls: type) -> list[Any]:
        if not _is_user_module(sys.modules.get(cls.__module__)):
            return [*cls.__bases__, *local_generators(vars(cls).values())]
        members = vars(cls).items()
        names = [
            n for n, m in members if n != "__init__" and (callable(m) or not n.startswith(("__", "_abc")))
        ]
        return [*cls.__bases__, *self._read(vars(cls), names)]

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, types.ModuleType) and _is_user_module(value):
            self._modules.append(value)
            return self._module_attributes(value, self._attributes)
        if isinstance(value, OPAQUE) or is_array(value):
            return ()
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, types.CellType):
            return (cell_contents(value),)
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


def cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _is_native_handle(value: object) -> bool:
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


def local_generators(objects: Iterable[object]) -> list[object]:
    """The random generators among these objects, apart from the global ones."""
    objects = list(objects)
    classes: tuple[type, ...] = random.Random, torch.Generator
    if numpy_random := sys.modules.get("numpy.random"):
        classes += numpy_random.Generator, numpy_random.RandomState
    # By type, because `isinstance` reads `__class__`, which wakes lazy proxies.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, classes)}
    # Without a Python loop, because these may be all the objects of the process.
    found = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    global_ids = set(map(id, random_state.global_generators()))
    return list({id(generator): generator for generator in found if id(generator) not in global_ids}.values())


def generators_in_modules(names: Iterable[str]) -> list[object]:
    values: list[object] = []
    for module in map(sys.modules.get, names):
        if issubclass(type(module), types.ModuleType):
            values += object.__getattribute__(module, "__dict__").values()
    return local_generators(values)


def generators_in_process() -> list[object]:
    """Those that anything may hold. The collector lists neither torch's generators nor frozen objects."""
    return local_generators(local_generators(gc.get_objects()) + generators_in_modules(list(sys.modules)))
