"""Seeds a trial, and turns its randomness off when two trials can only be compared that way."""

from __future__ import annotations

import itertools
import pickle
import random
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported

Call = Callable[..., Any]

_edits = Edits()
_RATE = re.compile(r"dropout|drop_?(prob|path|rate)|layerdrop|p?drop$")
_DROPS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def seed(derandomize: bool) -> None:
    """Seed each library as it is imported. A seed that the script sets later wins."""
    number = ranks.current().rank
    numbers = itertools.count(1000 * number)

    def numpy(module: Any) -> None:
        module.seed(number)
        _edits.wrap(
            module, "default_rng", lambda make, seed=None: make(next(numbers) if seed is None else seed)
        )

    random.seed(number)
    when_imported("numpy.random", numpy)
    when_imported("torch", lambda torch: torch.manual_seed(number))
    if derandomize:
        when_imported("torch", _seed_batches)


def _generators() -> list[tuple[Call, Call, Call]]:
    """For each global generator of the host, the functions that get, set and seed its state."""
    torch = sys.modules["torch"].default_generator
    found = [
        (random.getstate, random.setstate, random.seed),
        (torch.get_state, torch.set_state, torch.manual_seed),
    ]
    if numpy := sys.modules.get("numpy.random"):
        found.append((numpy.get_state, numpy.set_state, numpy.seed))
    return found


def fingerprint(device: Any) -> int:
    """A number that changes whenever a random number is drawn."""
    states = [get() for get, _, _ in _generators()]
    runtime = getattr(sys.modules["torch"], device.type, None)
    if runtime is not None and hasattr(runtime, "get_rng_state"):
        states.append(runtime.get_rng_state(device))
    return zlib.crc32(pickle.dumps([s.tolist() if hasattr(s, "tolist") else s for s in states]))


def _seed_batches(_: Any) -> None:
    """Make a batch's augmentation depend on its indices alone, whichever process loads it."""
    from hyperacc.compat.torch.dataloader import map_fetcher

    def fetch(original: Call, fetcher: Any, indices: Any) -> Any:
        saved = [(restore, get()) for get, restore, _ in _generators()]
        for _, _, reseed in _generators():
            reseed(zlib.crc32(repr(indices).encode()))
        try:
            return original(fetcher, indices)
        finally:
            for restore, state in saved:
                restore(state)

    if fetcher := map_fetcher():
        _edits.wrap(fetcher, "fetch", fetch)


def derandomize_functions() -> None:
    """Dropout drops nothing, and other noise no longer depends on the layout or the compiler."""
    import torch
    from torch.nn import functional

    from hyperacc.compat.torch.compiler import inductor_config

    def drop(original: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
        return input

    def attend(original: Call, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return original(*args[:4], 0.0, *args[5:], **kwargs)
        return original(*args, **{**kwargs, "dropout_p": 0.0})

    def noise(original: Call, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "memory_format": torch.contiguous_format})

    arounds: dict[str, Call] = dict.fromkeys(_DROPS, drop)
    for name, around in (arounds | {"scaled_dot_product_attention": attend}).items():
        _edits.wrap(functional, name, around)
    for name in ("rand_like", "randn_like"):
        _edits.wrap(torch, name, noise)
    inductor_config().fallback_random = True


def derandomize_modules(model: Any) -> None:
    for module in model.modules():
        drops = any(word in type(module).__name__ for word in ("Drop", "StochasticDepth"))
        for name, value in vars(module).items():
            if isinstance(value, float) and (_RATE.search(name) or (drops and name == "p")):
                vars(module)[name] = 0.0
