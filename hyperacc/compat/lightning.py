"""Lightning's private names, which `pytorch_lightning` has too."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hyperacc.compat import Private
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import module_name, when_imported

#: The plugin with which a strategy converts BatchNorm layers. Without it, `syncbn` does not see those layers.
LAYER_SYNC = Private("lightning.pytorch.strategies", "ParallelStrategy._layer_sync")
#: Found by its name in a collective's stack.
SIGTERM_HANDLER = Private(
    "lightning.pytorch.trainer.connectors.signal_connector", "_SignalConnector._sigterm_notifier_fn"
)
_BACKWARD_CHECK = Private("lightning.fabric.wrappers", "_backward_hook")
_LAUNCHER = "strategies.launchers.subprocess_script"
_KILL_RANKS = Private(f"lightning.fabric.{_LAUNCHER}", "_ChildProcessObserver._terminate_all")
_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"
_LOGGER_CONNECTOR = Private(f"lightning.pytorch.{_CONNECTOR}", "_LoggerConnector")


def after_reducing_metrics(
    package: str, action: Callable[[Any, str, dict[str, Any]], None], edits: Edits
) -> None:
    """Call `action(trainer, event, metrics)` after each batch and epoch, with what `self.log` has come to."""

    def wrap(owner: type, event: str) -> None:
        def around(original: Callable[[Any], None], connector: Any) -> None:
            original(connector)
            metrics = connector.metrics  # Lightning has just computed and cached them
            action(connector.trainer, event, {**metrics["pbar"], **metrics["log"], **metrics["callback"]})

        edits.wrap(owner, event, around)

    owner = _LOGGER_CONNECTOR.of(importlib.import_module(f"{package}.{_CONNECTOR}"))
    for event in ("on_batch_end", "on_epoch_end"):
        if hasattr(owner, event):
            wrap(owner, event)


def is_fabrics(hook: object) -> bool:
    """Fabric's hook on a model's outputs checks who has called backward. It looks at no gradient."""
    function = getattr(hook, "func", None)
    is_in_fabric = module_name(function).endswith("fabric.wrappers")
    return is_in_fabric and getattr(function, "__name__", "") == _BACKWARD_CHECK.name


def before_killing_ranks(action: Callable[[], None], edits: Edits) -> None:
    """Once a rank has died, a thread of the first rank ends them all with SIGKILL, which no handler sees."""

    def around(kill: Callable[[Any], None], observer: Any) -> None:
        action()
        kill(observer)

    def patch(launcher: ModuleType) -> None:
        if _KILL_RANKS.of(observer := getattr(launcher, "_ChildProcessObserver", None)):
            edits.wrap(observer, _KILL_RANKS.name, around)

    for package in ("lightning.fabric", "lightning_fabric"):
        edits.on_undo(when_imported(f"{package}.{_LAUNCHER}", patch))
