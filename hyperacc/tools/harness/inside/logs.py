"""Hands the witness each figure that the job logs, whether or not a logger or tracker would receive it."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hyperacc.callbacks.flavours import PACKAGES
from hyperacc.compat.lightning import after_reducing_metrics
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported
from hyperacc.tools.harness.inside.witness import Witness
from hyperacc.tools.harness.protocol import CUT_VALIDATION, FIGURES, VALIDATION, VALIDATION_BATCHES

Call = Callable[..., Any]

_edits = Edits()


def watch(witness: Witness) -> None:
    def mapping_of(owner: type, method: str, keyword: str) -> None:
        """For a method whose first argument holds the figures by name."""

        def log(original: Call, logger: object, /, *args: Any, **kwargs: Any) -> Any:
            witness.logged(f"{owner.__name__}.{method}", args[0] if args else kwargs.get(keyword))
            return original(logger, *args, **kwargs)

        _edits.wrap(owner, method, log)

    def transformers(module: ModuleType) -> None:
        def predict(original: Call, /, *args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            witness.logged("Trainer.predict", output.metrics, VALIDATION)
            return output

        mapping_of(module.Trainer, "log", "logs")  # `evaluate` logs its results
        _edits.wrap(module.Trainer, "predict", predict)

    def add_scalar(original: Call, writer: object, /, tag: str, scalar_value: Any, *a: Any, **k: Any) -> Any:
        witness.logged("SummaryWriter.add_scalar", {tag: scalar_value})
        return original(writer, tag, scalar_value, *a, **k)

    for package in PACKAGES:
        when_imported(package, functools.partial(_lightning, witness))
    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(package, lambda fabric: mapping_of(fabric.Fabric, "log_dict", "metrics"))
    when_imported("accelerate", lambda package: mapping_of(package.Accelerator, "log", "values"))
    when_imported("transformers.trainer", transformers)
    when_imported(
        "torch.utils.tensorboard", lambda board: _edits.wrap(board.SummaryWriter, "add_scalar", add_scalar)
    )


def _lightning(witness: Witness, package: ModuleType) -> None:
    """`self.log` shows each value at once. Means over an epoch, and torchmetrics' results, come later."""
    names: set[str] = set()

    def note(trainer: Any, source: str, values: dict[str, Any], in_step: bool = False) -> None:
        names.update(values)
        if trainer.validating and VALIDATION_BATCHES in trainer.num_val_batches:
            witness.channel.mark(CUT_VALIDATION)
        kind = VALIDATION if trainer.evaluating else FIGURES
        witness.logged(source, values, kind, in_step and kind == FIGURES)

    def log(original: Call, module: Any, /, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        original(module, name, value, *args, **kwargs)
        try:
            trainer = module.trainer
        except RuntimeError:  # Lightning drops what a module without a trainer logs
            return
        if module.fabric is None:  # or Fabric has logged it
            note(trainer, "LightningModule.log", {name: value}, in_step=True)

    def log_metrics(original: Call, logger: object, /, metrics: Any, *args: Any, **kwargs: Any) -> None:
        witness.logged("Logger.log_metrics", {name: metrics[name] for name in metrics if name not in names})
        original(logger, metrics, *args, **kwargs)

    _edits.wrap(package.LightningModule, "log", log)
    # In a trial, this class stands in for the job's loggers.
    dummy = importlib.import_module(f"{package.__name__}.loggers.logger").DummyLogger
    _edits.wrap(dummy, "log_metrics", log_metrics)
    after_reducing_metrics(package.__name__, note, _edits)
