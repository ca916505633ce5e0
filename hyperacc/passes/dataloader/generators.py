"""Random generators: the global ones, which are seeded for each batch, and the others, which are watched."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import pickle
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def _numpy() -> Any:
    return sys.modules.get("numpy.random")


def seed_globals(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        import numpy.random  # numpy loads it at its first use, which would seed it from the system

        # The third word keeps numpy's Mersenne Twister from yielding the same numbers as Python's.
        numpy.random.seed([seed % 2**32, seed >> 32, 1])


def _globals() -> list[Any]:
    shared = [random.random.__self__, torch.default_generator]  # type: ignore[attr-defined]
    return [*shared, _numpy().get_state.__self__] if _numpy() else shared


def global_states() -> list[Any]:
    return states(_globals())


@contextlib.contextmanager
def globals_seeded(seed: int) -> Iterator[None]:
    """Draw as a worker would, and leave this process's streams where they were."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := _numpy():
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        seed_globals(seed)
        yield


def states(generators: Iterable[Any]) -> list[Any]:
    """A value that changes whenever one of the generators is drawn from."""
    return [_state(generator) for generator in generators]


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, torch.Generator):
        if generator.device.type != "cpu":
            return None  # a draw from it fails in a worker
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())
    if isinstance(generator, _numpy().RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.bit_generator.state)


def _classes() -> tuple[type, ...]:
    numpy = _numpy()
    return (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))


def private_among(objects: Iterable[Any]) -> list[Any]:
    """The generators among these objects, apart from the global ones."""
    objects = list(objects)
    classes, shared = _classes(), {id(generator) for generator in _globals()}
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
