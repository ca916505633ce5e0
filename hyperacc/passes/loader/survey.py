"""Looks through a dataset for anything that would behave differently in a worker process."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import logging
import random
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc import compat

_MAX_OBJECTS = 50_000
#: Items looked at in one container. Large ones hold samples, which are alike.
_ITEMS = 64
_ATOMS = (int, float, complex, str, bytes, range, type(None))
#: A path fills in caches as it is used, and never changes.
_OPAQUE = (*_ATOMS, PurePath, type, types.ModuleType, logging.Logger, Tensor)
_NUMPY_GENERATORS = ("Generator", "RandomState", "BitGenerator")


def _is_array(value: Any) -> bool:
    return any(cls.__name__ == "ndarray" for cls in type(value).__mro__)


def _is_installed(function: Any) -> bool:
    return "-packages" in function.__code__.co_filename or "/lib/python" in function.__code__.co_filename


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _function_parts(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    yield from function.__defaults__ or ()
    if not _is_installed(function):  # a library's globals are its own affair
        yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _OPAQUE) or _is_array(value):
        return ()
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType):
        return (value.__self__,)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    parts: list[Any] = []
    if isinstance(value, dict):
        parts += itertools.islice(dict.values(value), _ITEMS)
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        parts += itertools.islice(value, _ITEMS)
    parts += getattr(value, "__dict__", {}).values()
    for cls in type(value).__mro__:
        members = vars(cls).values()
        methods = [
            getattr(m, "__func__", m) if isinstance(m, staticmethod | classmethod) else m for m in members
        ]
        if "__slots__" in vars(cls):
            slots = (m.__name__ for m in members if isinstance(m, types.MemberDescriptorType))
            parts += (getattr(value, slot, None) for slot in slots)
        if any(isinstance(m, types.FunctionType) and not _is_installed(m) for m in methods):
            names = vars(cls).keys()
            parts += (
                m
                for n, m in zip(names, methods, strict=True)
                if callable(m) or not n.startswith(("__", "_abc"))
            )
    return parts


def reachable(*roots: Any) -> list[Any]:
    """The objects that the roots hold, and that their own code names, nearest first."""
    found = {id(root): root for root in roots}
    queue = collections.deque(roots)
    while queue and len(found) < _MAX_OBJECTS:
        for part in _parts(queue.popleft()):
            if id(part) not in found:
                found[id(part)] = part
                queue.append(part)
    return list(found.values())


def _is_native_handle(value: Any) -> bool:
    """Files, sockets, database connections and locks are the objects that refuse to be pickled."""
    if (
        isinstance(value, (*_OPAQUE, types.FunctionType, dict, list, tuple))
        or inspect.isroutine(value)
        or _is_array(value)
    ):
        return False
    if isinstance(
        value, property | types.MemberDescriptorType | types.MappingProxyType | functools.cached_property
    ):
        return False
    if type(value).__module__.startswith(("pyarrow", "tokenizers", "pandas")):
        return False  # safe across fork, and costly to serialise
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


def hazard(objects: Iterable[Any], *, handles: bool = True) -> str | None:
    """Why these objects cannot be copied into workers without changing the samples."""
    for value in objects:
        cls = type(value)
        numpy_generator = cls.__module__.startswith("numpy.random") and cls.__name__ in _NUMPY_GENERATORS
        if (numpy_generator or isinstance(value, random.Random | torch.Generator)) and not _is_global(value):
            return "it holds its own random generator, whose numbers workers would repeat"
        if isinstance(value, Tensor) and value.device.type != "cpu":
            return f"it holds tensors on {value.device.type}"
        if isinstance(value, nn.Parameter) and value.requires_grad:
            return "it refers to trainable weights, which would freeze in a worker"
        if handles and (isinstance(value, Iterator) or _is_native_handle(value)):
            return f"it holds an open {cls.__name__}, which workers cannot share"
    return None


def _is_global(generator: Any) -> bool:
    """The global generators, which torch seeds anew in every worker."""
    numpy = sys.modules.get("numpy")
    shared = [random.random.__self__, torch.default_generator]  # type: ignore[attr-defined]
    return any(generator is g for g in (*shared, numpy and numpy.random.get_state.__self__))


def state(objects: Iterable[Any]) -> list[Any]:
    """A value that changes when one of the objects is changed in place."""
    marks: list[Any] = []
    for value in objects:
        if isinstance(value, Tensor):
            marks.append((id(value), compat.version(value)))
        elif _is_array(value):
            marks.append((id(value), value.flat[:4096].tobytes()))
        elif isinstance(value, dict | list | set | collections.deque):
            marks.append((id(value), len(value), [id(part) for part in _parts(value)]))
        else:
            marks.append([id(part) for part in _parts(value)])
    return marks
