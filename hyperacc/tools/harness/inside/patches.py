"""Patches the job for a trial: no checkpoints or loggers, fixed seeds, and if asked no randomness at all.

The sandbox is what protects files. The frameworks' output is off because it would upload, take time, and
end the trial under Landlock.
"""

import functools
import importlib
import itertools
import math
import os
import random
import re
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from hyperacc.callbacks.flavours import PACKAGES
from hyperacc.compat.transformers import SAVE_CHECKPOINT
from hyperacc.runtime import random_state, ranks
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported

Call = Callable[..., Any]

_RATE = re.compile(r"dropout|drop_?(prob|path|rate)|layerdrop|p?drop$")
_DROPS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")

_edits = Edits()
#: Each trainer that has begun to train, and a function of it that gives its remaining steps.
_trainers: list[tuple[Any, Callable[[Any], float]]] = []
#: Called when a trainer's end ends the process, which `atexit` does not see.
before_exit: list[Callable[[], None]] = []


def job_length() -> int | None:
    """The number of optimizer steps still to come, where a framework knows it."""
    steps = next((length(trainer) for trainer, length in reversed(_trainers)), math.inf)
    return int(steps) if 0 < steps < math.inf else None


def trainers_models() -> list[Any]:
    """A LightningModule has state of its own, but is often never called."""
    return [trainer.model for trainer, _ in _trainers]


def silence(outputs: Path) -> None:
    """What insists on a folder gets `outputs`, which is deleted with the trial."""
    for package in PACKAGES:
        when_imported(package, functools.partial(_lightning, str(outputs)))
    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(package, lambda fabric: _skip(fabric.Fabric, "save", "log_dict"))
    when_imported("accelerate", _accelerate)
    when_imported("transformers.trainer", functools.partial(_transformers, str(outputs)))
    when_imported("torch", lambda torch: _edits.wrap(torch, "save", _save_naming_file))


def _save_naming_file(save: Call, obj: object, f: object, *args: Any, **kwargs: Any) -> None:
    """torch's message for a file that it may not write does not say which file."""
    try:
        save(obj, f, *args, **kwargs)
    except RuntimeError as error:
        if "open file failed" not in str(error):
            raise
        raise RuntimeError(f"{error}: '{f}'") from None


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


def _skip(owner: type, *names: str) -> None:
    for name in names:
        if hasattr(owner, name):
            _edits.wrap(owner, name, lambda *args, **kwargs: None)


def _end_after(cls: type, name: str, length: Callable[[Any], float]) -> None:
    def train(original: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        _trainers.append((trainer, length))
        original(trainer, *args, **kwargs)
        for callback in before_exit:
            callback()
        os._exit(0)  # what follows in the script would save or publish a half-trained model

    _edits.wrap(cls, name, train)


def _lightning(outputs: str, package: ModuleType) -> None:
    dummy = importlib.import_module(f"{package.__name__}.loggers.logger").DummyLogger
    dummy.save_dir = dummy.log_dir = dummy.root_dir = outputs

    def init(original: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        os.makedirs(outputs, exist_ok=True)
        if not kwargs.get("barebones"):
            # Callbacks and `self.logger.experiment` need a logger, and schedulers a validation metric.
            if kwargs.get("logger") is not False:
                kwargs["logger"] = dummy()
            kwargs["limit_val_batches"] = 0 if kwargs.get("limit_val_batches") == 0 else 2
            kwargs |= {"profiler": None, "num_sanity_val_steps": 0}
        original(trainer, *args, **kwargs | {"default_root_dir": outputs})

    _edits.wrap(package.Trainer, "__init__", init)
    _end_after(
        package.Trainer, "fit", lambda trainer: trainer.estimated_stepping_batches - trainer.global_step
    )
    _skip(package.Trainer, "save_checkpoint")
    # The callback stays, because scripts refer to it.
    checkpoint = package.callbacks.ModelCheckpoint
    _skip(checkpoint, *(name for name in vars(checkpoint) if name.startswith("on_")))


def _accelerate(package: ModuleType) -> None:
    _skip(package.Accelerator, "save_state", "save_model", "save", "init_trackers")


def _transformers(outputs: str, module: ModuleType) -> None:
    def init(
        original: Call, trainer: Any, /, model: Any = None, args: Any = None, *rest: Any, **kwargs: Any
    ) -> None:
        settings = args or module.TrainingArguments(outputs)
        settings.push_to_hub = False
        try:
            os.makedirs(settings.output_dir, exist_ok=True)
        except OSError:  # the Trainer insists on this folder, and Landlock refuses to make it
            settings.output_dir = outputs
        original(trainer, model, settings, *rest, **kwargs)
        for callback in list(trainer.callback_handler.callbacks):
            if any(cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__):
                trainer.remove_callback(callback)

    _edits.wrap(module, "get_reporting_integration_callbacks", lambda *args, **kwargs: [])
    _edits.wrap(module.Trainer, "__init__", init)
    _end_after(module.Trainer, "train", lambda trainer: trainer.state.max_steps - trainer.state.global_step)
    _skip(module.Trainer, SAVE_CHECKPOINT.name, "save_model", "save_state", "push_to_hub")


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
