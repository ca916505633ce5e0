"""Hooks the libraries that the flags concern, each when it is imported."""

from __future__ import annotations

import gc
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from hyperacc.callbacks.flavours import FRAMEWORKS, PACKAGES
from hyperacc.errors import StrictError, summary
from hyperacc.options import FEATURES, resolve
from hyperacc.options.resolve import for_framework, is_launched
from hyperacc.runtime.imports import when_imported

if TYPE_CHECKING:
    from hyperacc.engine import Engine

_logger = logging.getLogger("hyperacc.auto")


def activate() -> None:
    options = resolve(default_set=is_launched())
    if not (options.active or options.warnings):
        return
    from hyperacc import engine, passes

    runner = engine.Engine(options)
    runner.start()
    if not options.active:
        runner.close()  # it has warned about the mistyped flag
        return
    runner.run(passes.Phase.PROCESS, engine.PROCESS, passes.Job())
    shim = _Shim(runner)
    shim.register()
    done = [name for name, outcome in runner.report.features.items() if outcome.done]
    active = len(shim.registered) - len(shim.failed)
    applied = [name for name in shim.registered if name in shim.hooked or name in done]
    message = "HyperAcc ready: %d/%d hooks active. registered=%s, applied=%s"
    _logger.info(message, active, len(shim.registered), shim.registered, applied)


class _Shim:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.options = engine, engine.options
        self.registered = [f.name for f in FEATURES if self.options.enabled(f.name)]
        self.hooked: set[str] = set()
        self.failed: set[str] = set()

    def register(self) -> None:
        self._name_what_is_too_late()
        plain = [name for name in self.registered if name not in FRAMEWORKS]
        self._when("torch", plain, self._hook_torch)
        if for_framework("accelerate"):
            self._when("accelerate", ["accelerate"], self._hook_accelerate)
        if for_framework("lightning"):
            # Lightning asks for our callback itself, through an entry point.
            for package in PACKAGES:
                self._when(package, ["lightning"], lambda module: {"lightning": f"{module.__name__}.Trainer"})

    def _when(self, library: str, features: list[str], hook: Callable[[ModuleType], dict[str, str]]) -> None:
        def run(module: ModuleType) -> None:
            try:
                targets = hook(module)
            except Exception as error:
                self.failed.update(features)
                problem = f"Could not hook {library}: {summary(error)}"
                if self.options["strict"]:
                    raise StrictError(problem) from error
                _logger.warning("%s", problem)
                return
            self.hooked.update(targets.keys() & features)
            for name in features:
                if name in targets and not self.options["hooks_silent"]:
                    _logger.info("[%s] Hooked %s", name, targets[name])

        self.engine.edits.on_undo(when_imported(library, run))
        if not self.options["hooks_lazy"] and importlib.util.find_spec(library.split(".")[0]):
            importlib.import_module(library)

    def _hook_torch(self, _: ModuleType) -> dict[str, str]:
        from hyperacc.callbacks.plain import PlainLoop

        PlainLoop(self.engine).install()
        special = {"optimizer": "torch.optim.Optimizer.step", "dataloader": "torch.utils.data.DataLoader"}
        return {f.name: special.get(f.name, "torch.nn.Module") for f in FEATURES if f.hook}

    def _hook_accelerate(self, _: ModuleType) -> dict[str, str]:
        from hyperacc.callbacks.accelerate import install_by_flag

        if options := for_framework("accelerate"):
            install_by_flag(options, self.engine.edits)
        return {"accelerate": "accelerate.Accelerator"}

    def _name_what_is_too_late(self) -> None:
        if "torch" not in sys.modules:
            return
        late = {
            "lightning": ("Trainer", "it gets no callback; flags reach its model at the first call"),
            "accelerate": ("Accelerator", "what it has prepared is reached only as in a plain loop"),
        }
        kinds = {type(thing) for thing in gc.get_objects()}
        classes = {
            (str(cls.__module__).split(".")[0], cls.__name__) for kind in kinds for cls in kind.__mro__
        }
        for feature, (name, consequence) in late.items():
            if any((package, name) in classes for package in FRAMEWORKS[feature]):
                note = f"a {name} was made before `import hyperacc.auto`: {consequence}"
                self.engine.report.features[feature].note(note)
                _logger.warning("Too late: %s.", note)
        if self.options.enabled("dataloader") and any(name.endswith("DataLoaderIter") for _, name in classes):
            note = "a loader was already running at `import hyperacc.auto`; it is tuned from its next epoch"
            self.engine.report.features["dataloader"].note(note)
            _logger.warning("Too late: %s.", note)
