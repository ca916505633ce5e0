"""The Lightning callback."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from hyperacc.callbacks import flavours
from hyperacc.callbacks.discovery import FrozenModels
from hyperacc.compat.lightning import LAYER_SYNC
from hyperacc.diagnostics.control import as_pause
from hyperacc.diagnostics.metrics import metrics
from hyperacc.engine import PROCESS, Engine
from hyperacc.errors import CheckpointError
from hyperacc.hardware.devices import adapter
from hyperacc.options import Options, resolve
from hyperacc.options.keywords import Keywords
from hyperacc.outcomes import CHECKPOINT, VALIDATION
from hyperacc.passes import Job, Phase, vetoes_under
from hyperacc.runtime.log import logger
from hyperacc.runtime.ranks import Ranks

if TYPE_CHECKING:
    from torch import nn

    from hyperacc.diagnostics.training_loop import Loop


class _Callback(flavours.Flavourless):
    """Derives from the `Callback` of each of Lightning's two packages that the program imports."""


flavours.inherit(_Callback, "callbacks", "Callback")

#: When a Trainer has several of our callbacks, the one with the lowest number acts.
BY_USER, BY_STRATEGY, BY_FLAG = range(3)

_KNOWN_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
_CONVERTING_STRATEGIES = {"DDPStrategy", "FSDPStrategy"}
_UNKNOWN_ENGINES = ("DeepSpeed", "XLA", "Megatron")


def _job(trainer: Any) -> Job:
    strategy = trainer.strategy
    names = {cls.__name__ for cls in type(strategy).__mro__}
    known = names & _KNOWN_STRATEGIES and not any(word in name for word in _UNKNOWN_ENGINES for name in names)
    local_size = max(1, trainer.world_size // trainer.num_nodes)
    indices = tuple(device.index for device in getattr(strategy, "parallel_devices", None) or ())
    return Job(
        adapter(strategy.root_device),
        indices=() if None in indices else indices,
        ranks=Ranks(trainer.global_rank, trainer.world_size, trainer.local_rank, local_size),
        half_precision="16" in str(trainer.precision),
        framework="lightning",
        vetoes={} if known else vetoes_under(type(strategy).__name__),
    )


def _steps(trainer: Any) -> float:
    """The run's optimizer steps. Infinite where the module steps by itself, or may get other loaders."""
    if not trainer.lightning_module.automatic_optimization or trainer.reload_dataloaders_every_n_epochs:
        return math.inf
    return trainer.estimated_stepping_batches


class HyperAccCallback(_Callback):
    """A Lightning callback that speeds up `fit`, `validate`, `test` and `predict`.

    Use it as `Trainer(callbacks=[HyperAccCallback()])`. It undoes its changes when the run ends or fails.

    - `config`: the path of a YAML or TOML file of options.
    - `options`: any option as a keyword, such as `compile=False`. Keywords override the file.
    """

    precedence = BY_USER

    def __init__(self, config: str | os.PathLike[str] | None = None, **options: Unpack[Keywords]) -> None:
        self._use(resolve(options, config))

    def _use(self, options: Options) -> None:
        self.options = options
        self._engine = Engine(options)
        self._running = False
        self._logged_step = 0
        self._engine.diagnostics.prepare()  # Lightning makes the process group before it calls any callback

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self.options)

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        ours = [callback for callback in trainer.callbacks if isinstance(callback, HyperAccCallback)]
        if self is not min(ours, key=lambda callback: callback.precedence, default=self):
            return
        engine, strategy = self._engine, trainer.strategy
        if self._running:  # the last run was killed before its teardown
            engine.close()
        engine.start()
        self._running = True
        engine.attached("lightning", "attached to the Trainer")
        engine.diagnostics.start_flight_recorder()
        job = _job(trainer)

        # No callback hook lies between `configure_model` and the DDP or FSDP wrap, but this call does.
        def setup(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            sync = LAYER_SYNC.of(strategy) if stage == "fit" else None
            if sync is None or not _CONVERTING_STRATEGIES & {cls.__name__ for cls in type(strategy).__mro__}:
                engine.take_model(pl_module, job)
                return original(*args, **kwargs)
            engine.run(Phase.PROCESS, PROCESS, job)
            engine.edits.wrap(sync, "apply", convert)
            result = original(*args, **kwargs)
            if not engine.was_given(pl_module):  # a subclass that converts nothing
                engine.run(Phase.MODEL, pl_module, job)
            return result

        # `sync_batchnorm=True` builds new layers inside `setup`, just before the wrap.
        def convert(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            converted = original(*args, **kwargs)
            engine.run(Phase.MODEL, pl_module, job)
            return converted

        def setup_optimizers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            for optimizer in strategy.optimizers:
                engine.run(Phase.OPTIMIZER, optimizer, job)

        # Every loader passes through here, from the first epoch, with its distributed sampler in place.
        def process_dataloader(original: Callable[..., Any], loader: Any) -> Any:
            return original(engine.tuned_loader(loader, job))

        for around in (setup, setup_optimizers, process_dataloader):
            engine.edits.wrap(strategy, around.__name__, around)

    @property
    def _loop(self) -> Loop | None:
        return self._engine.diagnostics.loop if self._running else None

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if not self._running:
            return
        engine = self._engine
        # A module that steps by itself may end several steps in a batch, as a GAN does. Passes must see
        # the whole batch before they judge what the model uses, so they hear only of its end.
        if self.options.active and pl_module.automatic_optimization:
            engine.follow_steps()
        is_wrapped = trainer.strategy.model is not pl_module
        FrozenModels(engine, _job(trainer), runs_step=pl_module if is_wrapped else None).watch()
        engine.diagnostics.check_window(lambda: _steps(trainer))
        engine.diagnostics.begin(_job(trainer), engine.report, pl_module, step=trainer.global_step)
        if loop := self._loop:
            # Every training batch comes through this class, whatever kind of iterable made it.
            for combined in flavours.classes("utilities", "CombinedLoader"):
                loop.time_loading(combined, engine.edits)
            engine.edits.wrap(trainer, "save_checkpoint", as_pause(CHECKPOINT))

    def on_train_batch_start(
        self, trainer: Any, pl_module: nn.Module, batch: Any, batch_idx: int, *args: Any, **kwargs: Any
    ) -> None:
        if loop := self._loop:
            loop.batch_begins(trainer.train_dataloader, batch_idx, batch)

    def on_validation_start(self, *args: Any) -> None:
        if loop := self._loop:
            loop.pause(VALIDATION)

    def on_validation_end(self, *args: Any) -> None:
        if loop := self._loop:
            loop.pause(None)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._running:
            self._engine.batch_ended()
            if (
                self.options["log_metrics"]
                and trainer.global_step % (trainer.log_every_n_steps or math.inf) == 0
            ):
                self._log_metrics(trainer)

    def on_train_end(self, trainer: Any, pl_module: nn.Module) -> None:
        if self._running and self.options["log_metrics"]:
            self._log_metrics(trainer)

    def _log_metrics(self, trainer: Any) -> None:
        """Straight to the loggers. `self.log` would also put them into `callback_metrics`."""
        if trainer.global_step != self._logged_step and (figures := metrics(self._engine.report)):
            self._logged_step = trainer.global_step
            for each in trainer.loggers:
                each.log_metrics(figures, step=trainer.global_step - 1)  # as Lightning numbers its own

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if loop := self._loop:
            loop.progress()
        if self._running and not trainer.sanity_checking:
            self._engine.batch_ended()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def teardown(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        try:
            if self._running:
                self._engine.demand_effects()
        finally:
            self._stop()

    def on_exception(self, trainer: Any, pl_module: nn.Module, exception: BaseException) -> None:
        if loop := self._loop:
            loop.failed(exception)
        try:
            self._stop()
        except CheckpointError as error:  # it must not take the place of the job's own exception
            logger.error("%s", error)

    def _stop(self) -> None:
        self._running = False
        self._engine.close()


class AddedCallback(HyperAccCallback):
    """Added by a flag or by the strategy. It stands back when the user has passed a callback."""

    def __init__(self, options: Options, precedence: int) -> None:
        self._use(options)
        self.precedence = precedence
