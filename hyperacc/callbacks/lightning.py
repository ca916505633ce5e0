"""The Lightning callback."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from hyperacc import outcomes, swapping
from hyperacc.callbacks import flavours
from hyperacc.engine import PROCESS, Engine
from hyperacc.options import Options, resolve
from hyperacc.passes import Job, Phase
from hyperacc.ranks import Ranks

if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", flavours.classes("callbacks", "Callback"), {})


def _job(trainer: Any) -> Job:
    local_size = max(1, trainer.world_size // trainer.num_nodes)
    return Job(
        device=trainer.strategy.root_device,
        ranks=Ranks(trainer.global_rank, trainer.world_size, trainer.local_rank, local_size),
        half_precision="16" in str(trainer.precision),
    )


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.layout is torch.strided and not tensor.is_nested else tensor


class HyperAccCallback(_Callback):
    """Speeds up `fit`, `validate`, `test` and `predict`, and takes every change back when they end.

    `config` is a YAML or TOML file, and every option can be given as a keyword.
    """

    def __init__(self, config: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._use(resolve(options, config))

    def _use(self, options: Options) -> None:
        self.options = options
        self._engine = Engine(options)
        self._running = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self.options)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ours = [callback for callback in trainer.callbacks if isinstance(callback, HyperAccCallback)]
        if self is not min(ours, key=lambda callback: isinstance(callback, AutomaticCallback), default=self):
            return
        engine, strategy = self._engine, trainer.strategy
        engine.close()  # in case the last run was killed before its teardown
        engine.start()
        self._running = True
        if not self.options.any_enabled:
            return
        if self.options.enabled("lightning"):
            outcome = outcomes.current().features["lightning"]
            outcome.done = True
            outcome.note("attached to the Trainer")
        job = _job(trainer)

        # No callback hook lies between `configure_model` and the DDP or FSDP wrap, but this call does.
        def setup(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            engine.run(Phase.PROCESS, PROCESS, job)
            engine.run(Phase.MODEL, pl_module, job)
            return original(*args, **kwargs)

        def setup_optimizers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            with swapping.stock_classes(pl_module):
                original(*args, **kwargs)
            for optimizer in strategy.optimizers:
                engine.run(Phase.OPTIMIZER, optimizer, job)

        # Every loader passes through here, from the first epoch, with its distributed sampler in place.
        def process_dataloader(original: Callable[..., Any], loader: Any) -> Any:
            return original(engine.tuned(loader, job))

        # Predictions outlive the patch that lets `.view` work on channels_last tensors.
        def predict_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not outcomes.current().features["channels_last"].calls:
                return result
            return apply_to_collection(result, torch.Tensor, _contiguous, allow_frozen=True)

        for around in (setup, setup_optimizers, process_dataloader, predict_step):
            engine.edits.wrap(strategy, around.__name__, around)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._running:
            self._engine.step_ended()

    on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not trainer.sanity_checking:
            self.on_train_batch_end()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        try:
            if self._running:
                self._engine.demand_effects()
        finally:
            self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        self._running = False
        self._engine.close()


class AutomaticCallback(HyperAccCallback):
    """Added by a flag. It stands back when the Trainer has a callback of the user's own."""

    def __init__(self, options: Options) -> None:
        self._use(options)
