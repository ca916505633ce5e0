"""Random generators: the global ones, which are seeded for each batch, and the others, which are watched."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import random
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from hyperacc.runtime import random_state


def seed_globals(seed: int) -> None:
    if "numpy" in sys.modules:
        import numpy.random  # noqa: F401  # NumPy would load it at its first use, and seed it from the system
    random_state.seed(seed)


def states(generators: Iterable[object]) -> list[object]:
    """A value that changes whenever one of the generators is drawn from."""
    host = torch.default_generator.device
    # A draw from an accelerator's generator fails in a worker, so it needs no watching.
    on_host = [g for g in generators if not isinstance(g, torch.Generator) or g.device == host]
    return [random_state.state_of(generator) for generator in on_host]


def _classes() -> tuple[type, ...]:
    classes = random.Random, torch.Generator
    if numpy_random := sys.modules.get("numpy.random"):
        return *classes, numpy_random.Generator, numpy_random.RandomState
    return classes


def private_among(objects: Iterable[Any]) -> list[Any]:
    """The generators among these objects, apart from the global ones."""
    objects = list(objects)
    classes, shared = _classes(), {id(generator) for generator in random_state.global_generators()}
    # By type, because `isinstance` reads `__class__`, which wakes lazy proxies.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, classes)}
    found = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    return list({id(generator): generator for generator in found if id(generator) not in shared}.values())


def in_modules(names: Iterable[str]) -> list[Any]:
    modules = [sys.modules.get(name) for name in names]
    spaces = [
        object.__getattribute__(m, "__dict__") for m in modules if issubclass(type(m), types.ModuleType)
    ]
    return private_among(itertools.chain.from_iterable(list(space.values()) for space in spaces))


def in_process() -> list[Any]:
    """Generators that anything may hold. The collector lists neither torch's nor frozen objects."""
    return private_among(private_among(gc.get_objects()) + in_modules(list(sys.modules)))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def reset_native() -> None:
    """Put the generators of C and OpenCV in a known state, because their state cannot be read."""
    _libc().srand(12345)
    if hasattr(opencv := sys.modules.get("cv2"), "setRNGSeed"):
        opencv.setRNGSeed(12345)  # type: ignore[union-attr]


def draw_native() -> list[Any]:
    """The next numbers of those generators, which show whether anything drew since `reset_native`."""
    drawn = [_libc().rand()]
    if hasattr(opencv := sys.modules.get("cv2"), "setRNGSeed"):
        drawn.append(opencv.randu(sys.modules["numpy"].zeros(2), 0, 1).tobytes())  # type: ignore[union-attr]
    return drawn
