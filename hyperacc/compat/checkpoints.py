"""The private names through which Lightning and `transformers.Trainer` save their checkpoints."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from hyperacc.compat import Private
from hyperacc.compat.transformers import SAVE_CHECKPOINT
from hyperacc.runtime.edits import Edits

# `pytorch_lightning` has these three too.
CALL_CALLBACKS = Private("lightning.pytorch.trainer.call", "_call_callback_hooks", "async_checkpoint")
CALL_MODULE = Private("lightning.pytorch.trainer.call", "_call_lightning_module_hook", "async_checkpoint")
SAVE_ON_SCHEDULE = Private(
    "lightning.pytorch.callbacks", "ModelCheckpoint._save_checkpoint", "async_checkpoint"
)

_TRAINER = "transformers.trainer"
RUN_FOLDER = Private(_TRAINER, "Trainer._get_output_dir")
RUN_EPOCH = Private(_TRAINER, "Trainer._run_epoch", since="5.27")
#: `train` always asks for its run's folder before it ends, in order to delete checkpoints there.
MAY_READ_CHECKPOINTS = (
    RUN_FOLDER,
    Private(_TRAINER, "Trainer._evaluate"),
    Private(_TRAINER, "Trainer._load_best_model"),
)
_ROTATE = Private(_TRAINER, "Trainer._rotate_checkpoints", until="5.0").name

#: For each of these loggers and callbacks, the setting that makes it upload checkpoints.
_UPLOADS = {
    "WandbLogger": Private("lightning.pytorch.loggers", "WandbLogger._log_model"),
    "MLFlowLogger": Private("lightning.pytorch.loggers", "MLFlowLogger._log_model"),
    "WandbCallback": Private("transformers.integrations", "WandbCallback._log_model"),
    "MLflowCallback": Private("transformers.integrations", "MLflowCallback._log_artifacts"),
}


def uploads_nothing(logger: object) -> bool:
    setting = _UPLOADS.get(type(logger).__name__)
    return setting is not None and setting.of(logger, True) in (False, "false")


def _rotation() -> tuple[Any, str] | None:
    """What deletes older checkpoints: a function, or in earlier releases a method."""
    module = sys.modules[_TRAINER]
    places = (module, "rotate_checkpoints"), (module.Trainer, _ROTATE)
    return next((place for place in places if hasattr(*place)), None)


def can_defer_trainer() -> bool:
    return all(name.exists for name in (SAVE_CHECKPOINT, *MAY_READ_CHECKPOINTS)) and _rotation() is not None


def collect_rotations(edits: Edits, rotations: list[Callable[[], object]]) -> None:
    """Until undone, the Trainer deletes no older checkpoint. The calls that would have go to `rotations`."""

    def collect(rotate: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        rotations.append(functools.partial(rotate, *args, **kwargs))

    if rotation := _rotation():
        edits.wrap(*rotation, collect)
