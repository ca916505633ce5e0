"""What `transformers.Trainer` does past its Accelerator: it evaluates, saves and logs by itself."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from hyperacc import outcomes
from hyperacc.compat.transformers import SAVE_CHECKPOINT
from hyperacc.diagnostics.control import as_pause
from hyperacc.diagnostics.metrics import PREFIX, metrics
from hyperacc.options import Options
from hyperacc.outcomes import CHECKPOINT, VALIDATION
from hyperacc.runtime.edits import Edits, Shared

Call = Callable[..., Any]


def follow(options: Options, edits: Edits) -> None:
    if hasattr(sys.modules.get("transformers.trainer"), "Trainer"):
        _pauses.acquire(edits)
        if options["log_metrics"]:
            _logging.acquire(edits)


def _time_pauses(edits: Edits) -> None:
    trainer = sys.modules["transformers.trainer"].Trainer
    edits.wrap(trainer, "evaluate", as_pause(VALIDATION))
    if SAVE_CHECKPOINT.exists:
        edits.wrap(trainer, SAVE_CHECKPOINT.name, as_pause(CHECKPOINT))


def _add_metrics(edits: Edits) -> None:
    # Here and not in `Trainer.log`, whose history goes into every checkpoint.
    def on_log(tell: Call, handler: Any, args: Any, state: Any, control: Any, logs: dict[str, Any]) -> Any:
        is_training = "loss" in logs or "train_loss" in logs
        return tell(
            handler, args, state, control, logs | metrics(outcomes.current()) if is_training else logs
        )

    def rewrite_logs(add_train_prefix: Call, logs: dict[str, Any]) -> dict[str, Any]:
        ours = {name: value for name, value in logs.items() if name.startswith(PREFIX)}
        return add_train_prefix({name: value for name, value in logs.items() if name not in ours}) | ours

    edits.wrap(sys.modules["transformers.trainer_callback"].CallbackHandler, "on_log", on_log)
    if integrations := sys.modules.get("transformers.integrations.integration_utils"):
        edits.wrap(integrations, "rewrite_logs", rewrite_logs)


_pauses, _logging = Shared(_time_pauses), Shared(_add_metrics)
