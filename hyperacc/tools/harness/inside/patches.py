"""Patches the job for a trial: fixed seeds, no randomness if asked, and the guard's shared verdicts."""

import itertools
import random
import re
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from hyperacc.runtime import random_state, ranks
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported

Call = Callable[..., Any]

_RATE = re.compile(r"dropout|drop_?(prob|path|rate)|layerdrop|p?drop$")
_DROPS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")

_edits = Edits()


def share_verdicts(folder: str) -> None:
    """The guard reads its own cache as in a real run, and keeps new verdicts where later trials find them."""

    def patch(module: ModuleType) -> None:
        shared = module.Cache(Path(folder, "verdicts"))

        def get(original: Call, cache: object, /, *key: Any) -> bool | None:
            verdict = original(cache, *key)
            return original(shared, *key) if verdict is None else verdict

        _edits.wrap(module.Cache, "get", get)
        _edits.wrap(module.Cache, "put", lambda original, _, *entry: original(shared, *entry))

    when_imported("hyperacc.guard.cache", patch)


def seed(batches: bool) -> None:
    """Seed each library as it is imported. A seed that the script sets later wins."""
    number = ranks.current().rank
    numbers = itertools.count(1000 * number)

    def numpy(module: ModuleType) -> None:
        module.seed(number)
        _edits.wrap(
            module, "default_rng", lambda make, seed=None: make(next(numbers) if seed is None else seed)
        )

    random.seed(number)
    when_imported("numpy.random", numpy)
    when_imported("torch", lambda torch: torch.manual_seed(number))
    if batches:
        when_imported("torch", _seed_batches)


def _seed_batches(_: ModuleType) -> None:
    """Make a batch's augmentation depend on its indices alone, whichever process loads it."""
    from hyperacc.compat.torch.dataloader import map_fetcher

    def fetch(original: Call, fetcher: object, indices: object) -> object:
        with random_state.preserved():
            random_state.seed(zlib.crc32(repr(indices).encode()))
            return original(fetcher, indices)

    if fetcher := map_fetcher():
        _edits.wrap(fetcher, "fetch", fetch)


def derandomize_functions() -> None:
    """Dropout drops nothing, and other noise no longer depends on the layout or the compiler."""
    import torch
    from torch.nn import functional

    from hyperacc.compat.torch.compiler import inductor_config

    def attend(original: Call, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:  # dropout_p is the fifth
            return original(*args[:4], 0.0, *args[5:], **kwargs)
        return original(*args, **{**kwargs, "dropout_p": 0.0})

    def noise(original: Call, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "memory_format": torch.contiguous_format})

    for name in _DROPS:
        _edits.wrap(functional, name, lambda original, input, *args, **kwargs: input)
    _edits.wrap(functional, "scaled_dot_product_attention", attend)
    for name in ("rand_like", "randn_like"):
        _edits.wrap(torch, name, noise)
    inductor_config().fallback_random = True


def derandomize_modules(modules: Iterable[object]) -> None:
    for module in modules:
        drops = any(word in type(module).__name__ for word in ("Drop", "StochasticDepth"))
        for name, value in vars(module).items():
            if isinstance(value, float) and (_RATE.search(name) or (drops and name == "p")):
                vars(module)[name] = 0.0
