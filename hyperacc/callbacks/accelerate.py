"""The Accelerate plugin, which also serves `transformers.Trainer`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from typing_extensions import Unpack

from hyperacc import engine
from hyperacc.callbacks import trainer
from hyperacc.callbacks.discovery import FrozenModels
from hyperacc.compat.accelerate import is_prepared
from hyperacc.diagnostics.control import as_pause
from hyperacc.diagnostics.metrics import metrics
from hyperacc.hardware.devices import adapter
from hyperacc.options import Options, resolve
from hyperacc.options.keywords import Keywords
from hyperacc.outcomes import CHECKPOINT
from hyperacc.passes import Job, Phase, vetoes_under
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.weak import WeakIdDict, WeakIdSet

Call = Callable[..., Any]
AnyAccelerator = TypeVar("AnyAccelerator")

_KNOWN = ("NO", "FSDP", "MULTI_")

_attached: WeakIdDict[Any, HyperAccPlugin] = WeakIdDict()
_has_logged: WeakIdSet[Any] = WeakIdSet()
#: Plugins for every Accelerator. The last one acts, and one that a flag added stands first.
_installed: list[HyperAccPlugin] = []


class HyperAccPlugin:
    """Speeds up the models, optimizers and DataLoaders that Accelerate's `prepare` is given.

    Call `attach` or `install` before `prepare`. The changes stay until `hyperacc.undo()`.

    - `config`: the path of a YAML or TOML file of options.
    - `options`: any option as a keyword, such as `compile=False`. Keywords override the file.
    """

    def __init__(self, config: str | os.PathLike[str] | None = None, **options: Unpack[Keywords]) -> None:
        self._engine = engine.Engine(resolve(options, config))
        self._engine.diagnostics.prepare()  # an Accelerator makes the process group as it is made

    @property
    def options(self) -> Options:
        """The options in effect, by name: `plugin.options["compile"]` is "on", "off" or "auto"."""
        return self._engine.options

    def attach(self, accelerator: AnyAccelerator) -> AnyAccelerator:
        """Act on what this `accelerator` prepares from now on. Returns the same Accelerator."""
        if not isinstance(accelerator, _accelerator_class()):
            raise TypeError(f"attach takes an accelerate.Accelerator, got {type(accelerator).__name__}")
        self._engine.start()
        _patch.acquire(self._engine.edits)
        _attached[accelerator] = self
        self._engine.edits.on_undo_with(accelerator, lambda alive: _attached.pop(alive, None))
        return accelerator

    def install(self) -> HyperAccPlugin:
        """Act on every Accelerator, such as the one inside `transformers.Trainer`. Returns the plugin."""
        self._engine.start()
        self._install(len(_installed), self._engine.edits)
        return self

    def _install(self, position: int, edits: Edits) -> None:
        _patch.acquire(edits)
        _installed.insert(position, self)
        edits.on_undo(lambda: _installed.remove(self))

    def _take(self, accelerator: Any, phase: Phase, target: Any) -> Any:
        if is_prepared(target):
            return target
        self._engine.attached("accelerate", "attached to the Accelerator")
        self._engine.follow_loop()
        job = _job(accelerator)
        if phase is Phase.LOADER:
            return self._engine.tuned_loader(target, job)
        if phase is Phase.OPTIMIZER:
            self._engine.run(phase, target, job)
        elif not self._engine.was_given(target):
            self._engine.take_model(target, job)
            # After the passes, so that the wait for a background write counts as saving too.
            _pauses.acquire(self._engine.diagnostics.edits)
            trainer.follow(self.options, self._engine.diagnostics.edits)
            FrozenModels(self._engine, job).watch()
        return target


def install_by_flag(options: Options, edits: Edits) -> None:
    plugin = HyperAccPlugin.__new__(HyperAccPlugin)
    plugin._engine = engine.Engine(options)
    plugin._install(0, edits)


def _accelerator_class() -> Any:
    try:
        from accelerate import Accelerator
    except ImportError as error:
        raise ImportError("HyperAccPlugin needs Accelerate: pip install accelerate") from error
    return Accelerator


def _job(accelerator: Any) -> Job:
    kind = accelerator.distributed_type.name
    vetoes = {} if kind.startswith(_KNOWN) else vetoes_under(kind.replace("_", "-").title())
    if accelerator.state.dynamo_plugin.backend.name != "NO":
        vetoes["compile"] = "Accelerate compiles the model, because its dynamo backend is set"
    if accelerator.use_stateful_dataloader:
        vetoes["dataloader"] = "the saved state of a stateful loader depends on its worker count"
    size = accelerator.num_processes
    local_size = 1 if size == 1 else ranks.current().local_size
    place = ranks.Ranks(accelerator.process_index, size, accelerator.local_process_index, local_size)
    half_precision = accelerator.mixed_precision != "no"
    return Job(
        adapter(accelerator.device),
        ranks=place,
        half_precision=half_precision,
        framework="accelerate",
        vetoes=vetoes,
    )


def _plugin_for(accelerator: Any) -> HyperAccPlugin | None:
    return _attached.get(accelerator) or (_installed[-1] if _installed else None)


def _before(phase: Phase, argument: str) -> Call:
    def around(original: Call, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        plugin = _plugin_for(accelerator)
        if plugin is None or not (args or argument in kwargs):
            return original(accelerator, *args, **kwargs)
        target = args[0] if args else kwargs.pop(argument)
        return original(accelerator, plugin._take(accelerator, phase, target), *args[1:], **kwargs)

    return around


def _prepare(original: Call, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    # FSDP2 and DeepSpeed never call `prepare_model`. Models also come first because binding decides
    # how many workers a loader can have.
    if plugin := _plugin_for(accelerator):
        for model in (target for target in args if isinstance(target, nn.Module)):
            plugin._take(accelerator, Phase.MODEL, model)
    return original(accelerator, *args, **kwargs)


def _log(original: Call, accelerator: Any, /, values: Any, *args: Any, **kwargs: Any) -> Any:
    # Within the script's own calls, because some trackers drop whatever comes with a step that is past.
    if (plugin := _plugin_for(accelerator)) and plugin.options["log_metrics"]:
        _has_logged.add(accelerator)
        values = {**values, **metrics(plugin._engine.report)}
    return original(accelerator, values, *args, **kwargs)


def _end_training(original: Call, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if plugin := _plugin_for(accelerator):
        loop = plugin._engine.diagnostics.loop
        if plugin.options["log_metrics"] and loop and accelerator not in _has_logged:
            accelerator.log({}, step=loop.step)
        plugin._engine.write_report()
    return original(accelerator, *args, **kwargs)


def _install(edits: Edits) -> None:
    # On the class, because transformers.Trainer makes its own Accelerator.
    cls = _accelerator_class()
    edits.wrap(cls, "prepare", _prepare)
    edits.wrap(cls, "prepare_model", _before(Phase.MODEL, "model"))
    edits.wrap(cls, "prepare_optimizer", _before(Phase.OPTIMIZER, "optimizer"))
    edits.wrap(cls, "prepare_data_loader", _before(Phase.LOADER, "data_loader"))
    edits.wrap(cls, "log", _log)
    edits.wrap(cls, "end_training", _end_training)


def _time_saving(edits: Edits) -> None:
    for name in ("save_state", "save_model"):
        edits.wrap(_accelerator_class(), name, as_pause(CHECKPOINT))


_patch, _pauses = Shared(_install), Shared(_time_saving)
