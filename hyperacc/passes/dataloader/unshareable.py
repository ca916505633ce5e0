"""Looks for what makes torch's workers repeat or lose a map-style dataset's samples, or fail outright."""

import collections
import gc
import io
import itertools
import logging
import os
import pickle
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from hyperacc.errors import summary
from hyperacc.runtime import random_state

_OPAQUE = (type, types.ModuleType, types.CodeType, logging.Logger, torch.Tensor, str, bytes, int, float)
#: Items that are followed in one container. A large one holds samples, which are alike.
_ITEMS = 64
_MOST_OBJECTS = 50_000


def _parts(value: Any) -> Any:
    cls = type(value)  # `isinstance` would read `__class__`, which wakes lazy proxies
    if cls is types.FunctionType:
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]
    if cls in (list, tuple, dict):
        return itertools.islice(value.values() if cls is dict else value, _ITEMS)
    # A method of a Lightning data module leads to its trainer, which holds the whole job.
    if issubclass(cls, _OPAQUE) or cls.__name__ == "Trainer":
        return ()
    # The globals that its own code names count as held.
    methods = [vars(base).get(name) for base in cls.__mro__ for name in ("__getitem__", "__call__")]
    return [*gc.get_referents(value)[:_ITEMS], *methods]


def _reachable(*roots: object) -> list[Any]:
    found, queue = {id(root): root for root in roots}, collections.deque(roots)
    while queue and len(found) < _MOST_OBJECTS:
        for part in _parts(queue.popleft()):
            if id(part) not in found:
                found[id(part)] = part
                queue.append(part)
    return list(found.values())


def why_unshareable(*roots: object) -> str | None:
    """Why copies of these objects in workers would not behave as the originals do."""
    generators: tuple[type, ...] = random.Random, torch.Generator
    if numpy_random := sys.modules.get("numpy.random"):
        generators += numpy_random.Generator, numpy_random.RandomState
    seeded_by_torch = set(map(id, random_state.global_generators()))
    for value in _reachable(*roots):
        cls = type(value)
        if issubclass(cls, generators) and id(value) not in seeded_by_torch:
            return "it holds its own random generator, whose numbers workers would repeat"
        if issubclass(cls, torch.Tensor) and not value.is_cpu:
            return f"it holds tensors on {value.device.type}"
        if issubclass(cls, Iterator) and not (issubclass(cls, io.IOBase) and _is_never_read(value)):
            return f"it holds an open {cls.__name__}, whose position workers cannot share"
    return None


def _is_never_read(file: io.IOBase) -> bool:
    try:
        return not file.readable()
    except ValueError:  # it is closed
        return True


def why_unpicklable(*objects: object) -> str | None:
    """For workers that are not forked."""
    try:
        with open(os.devnull, "wb") as nowhere:
            pickle.dump(objects, nowhere, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return f"it cannot be sent to a worker ({summary(error)})"
    return None
