"""Switches the frameworks' loggers and uploads off for a trial, and their checkpoints unless it may save.

The sandbox is what protects files. That output is off because it would upload, take time, and end the trial
under Landlock.
"""

import importlib
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hyperacc.callbacks.flavours import PACKAGES
from hyperacc.compat.transformers import SAVE_CHECKPOINT
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import module_name, when_imported
from hyperacc.tools.harness.protocol import (
    BEGAN_SAVING,
    PAST_TRAINING,
    REMOTE_SAVE,
    VALIDATION_BATCHES,
    Channel,
)

Call = Callable[..., Any]

#: Enough for a scheduler or a callback that needs a validation metric.
_FEW_BATCHES = 2
_LIGHTNINGS_OWN = ("lightning", "lightning_fabric", "pytorch_lightning")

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


def _stays_local(path: object, strategy: Any) -> bool:
    """No sandbox protects a checkpoint that goes to a URL, or wherever the job's own plugin sends it."""
    try:
        writer = strategy.checkpoint_io
    except NotImplementedError:  # the strategy writes its shards itself
        writer = strategy
    return "://" not in str(path) and module_name(type(writer)).partition(".")[0] in _LIGHTNINGS_OWN


def _save_naming_file(save: Call, obj: object, f: object, *args: Any, **kwargs: Any) -> None:
    """torch's message for a file that it may not write does not say which file."""
    try:
        save(obj, f, *args, **kwargs)
    except RuntimeError as error:
        if "open file failed" not in str(error):
            raise
        raise RuntimeError(f"{error}: '{f}'") from None


class Frameworks:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._spec, self._edits = channel, channel.spec, Edits()
        #: For whatever insists on a folder. It is deleted with the trial.
        self._outputs = str(channel.outputs)

    def silence(self) -> None:
        for package in PACKAGES:
            when_imported(package, self._lightning)
        for package in ("lightning.fabric", "lightning_fabric"):
            when_imported(package, self._fabric)
        when_imported("accelerate", self._accelerate)
        when_imported("transformers.trainer", self._transformers)
        when_imported("torch", lambda torch: self._edits.wrap(torch, "save", _save_naming_file))

    def _skip(self, owner: type, *names: str) -> None:
        for name in names:
            if hasattr(owner, name):
                self._edits.wrap(owner, name, lambda *args, **kwargs: None)

    def _saving(
        self, owner: type, *names: str, is_local: Callable[..., bool] = lambda *_, **__: True
    ) -> None:
        """These methods run only in a trial that may save. `is_local` gets a call's arguments."""

        def save(original: Call, /, *args: Any, **kwargs: Any) -> Any:
            if not self._spec.saves:
                return None
            if not is_local(*args, **kwargs):
                return self._channel.mark(REMOTE_SAVE)
            self._channel.mark(BEGAN_SAVING)
            return original(*args, **kwargs)

        for name in names:
            if hasattr(owner, name):
                self._edits.wrap(owner, name, save)

    def _end_after(self, cls: type, name: str, length: Callable[[Any], float]) -> None:
        def train(original: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            _trainers.append((trainer, length))
            result = original(trainer, *args, **kwargs)
            if self._channel.allowed() <= self._spec.past_training_within:
                self._channel.mark(PAST_TRAINING)
                return result
            for callback in before_exit:
                callback()
            os._exit(0)  # what follows in the script may publish the model

        self._edits.wrap(cls, name, train)

    def _lightning(self, package: ModuleType) -> None:
        outputs, most = self._outputs, VALIDATION_BATCHES if self._spec.trace else _FEW_BATCHES
        dummy = importlib.import_module(f"{package.__name__}.loggers.logger").DummyLogger
        dummy.save_dir = dummy.log_dir = dummy.root_dir = outputs

        def init(original: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
            os.makedirs(outputs, exist_ok=True)
            if not kwargs.get("barebones"):
                if kwargs.get("logger") is not False:  # callbacks and `self.logger.experiment` need one
                    kwargs["logger"] = dummy()
                own = kwargs.get("limit_val_batches")
                kwargs["limit_val_batches"] = min(own, most) if isinstance(own, int) or own == 0 else most
                kwargs |= {"profiler": None, "num_sanity_val_steps": 0}
            original(trainer, *args, **kwargs | {"default_root_dir": outputs})

        def hook(original: Call, saver: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._spec.saves and _stays_local(saver.dirpath, trainer.strategy):
                return original(saver, trainer, *args, **kwargs)
            return self._channel.mark(REMOTE_SAVE) if self._spec.saves else None

        def is_local(trainer: Any, /, filepath: object, *_: Any, **__: Any) -> bool:
            return _stays_local(filepath, trainer.strategy)

        self._edits.wrap(package.Trainer, "__init__", init)
        self._end_after(
            package.Trainer, "fit", lambda trainer: trainer.estimated_stepping_batches - trainer.global_step
        )
        self._saving(package.Trainer, "save_checkpoint", is_local=is_local)
        # The callback itself stays, because scripts refer to it.
        checkpoint = package.callbacks.ModelCheckpoint
        for name in [name for name in vars(checkpoint) if name.startswith("on_")]:
            self._edits.wrap(checkpoint, name, hook)

    def _fabric(self, package: ModuleType) -> None:
        def is_local(fabric: Any, /, path: object, *_: Any, **__: Any) -> bool:
            return _stays_local(path, fabric.strategy)

        self._skip(package.Fabric, "log_dict")
        self._saving(package.Fabric, "save", is_local=is_local)

    def _accelerate(self, package: ModuleType) -> None:
        self._skip(package.Accelerator, "init_trackers")
        self._saving(package.Accelerator, "save_state", "save_model", "save")

    def _transformers(self, module: ModuleType) -> None:
        def init(
            original: Call, trainer: Any, /, model: Any = None, args: Any = None, *rest: Any, **kwargs: Any
        ) -> None:
            settings = args or module.TrainingArguments(self._outputs)
            settings.push_to_hub = False
            try:
                os.makedirs(settings.output_dir, exist_ok=True)
            except OSError:  # the Trainer insists on this folder, and Landlock refuses to make it
                settings.output_dir = self._outputs
            original(trainer, model, settings, *rest, **kwargs)
            for callback in list(trainer.callback_handler.callbacks):
                if any(c.__module__.startswith("transformers.integrations") for c in type(callback).__mro__):
                    trainer.remove_callback(callback)

        self._edits.wrap(module, "get_reporting_integration_callbacks", lambda *args, **kwargs: [])
        self._edits.wrap(module.Trainer, "__init__", init)
        self._end_after(
            module.Trainer, "train", lambda trainer: trainer.state.max_steps - trainer.state.global_step
        )
        self._skip(module.Trainer, "push_to_hub")
        self._skip(module.PreTrainedModel, "push_to_hub")
        self._saving(module.Trainer, SAVE_CHECKPOINT.name, "save_model", "save_state")
