"""Patches the perception operators' extensions as they are imported, and supplies those that are missing.

It runs before the program imports torch, so an operator's code is loaded only when its extension is.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hyperacc.errors import StrictError, summary
from hyperacc.options.table import MMCV, OPENMMLAB
from hyperacc.passes.base import Pass
from hyperacc.runtime import supplying
from hyperacc.runtime.log import logger

if TYPE_CHECKING:
    from hyperacc.ops.perception.extension import Dispatch, Extension


def _locate(module: ModuleType, path: str) -> tuple[Any, str]:
    holder, _, name = path.rpartition(".")
    return (vars(module).get(holder) if holder else module), name


class Extensions(Pass):
    def apply(self, target: object) -> None:
        compiled = self.feature.supplies
        self.outcome.default_reason = f"nothing has imported {' or '.join(n.lstrip('.') for n in compiled)}"
        supplied = () if self.auto else compiled + (OPENMMLAB if MMCV in compiled else ())
        watch = supplying.Watch(compiled + supplied + self.feature.patches, supplied, self._loaded)
        self.edits.on_undo(supplying.start(watch))

    def _loaded(self, module: ModuleType) -> None:
        try:
            for extension in supplying.extensions_of(self.feature):
                if supplying.matches(module.__name__, [extension.module]):
                    if isinstance(module, supplying.StubModule) and not self.auto:
                        self._supply(module, extension)
                    self._patch(module, extension)
                    for path, around in () if self.auto else extension.repairs.items():
                        self.edits.wrap(*_locate(module, path), around)
        except StrictError:
            raise
        except Exception as error:
            self.fault(f"left {module.__name__} alone, because patching it raised {summary(error)}")

    def _supply(self, module: supplying.StubModule, extension: Extension) -> None:
        from hyperacc.ops.perception.extension import Dispatch

        self.outcome.note(f"supplied {module.__name__}, which {module.__reason__}")
        self.irreversible(f"the stand-in for {module.__name__} stays imported, and runs on references")
        for name, member in extension.members().items():
            vars(module).setdefault(name, member)
        for path, adapter in extension.functions.items():
            owner, name = _locate(module, path)
            if name not in vars(owner):
                setattr(owner, name, _bound(adapter, Dispatch(module)))

    def _patch(self, module: ModuleType, extension: Extension) -> None:
        from hyperacc.guard import Guard, Policy
        from hyperacc.hardware import devices
        from hyperacc.ops.perception.extension import guarded

        device = self.job.device or devices.host()
        policy = Policy.of(self.name, self.report, device, self.options, self.fault)
        guard, patched = Guard(policy, module.__name__), False
        # A package's own modules may have imported the functions by name.
        package = f"{module.__name__.rpartition('.')[0]}."
        siblings = [m for name, m in list(sys.modules.items()) if m and f"{name}.".startswith(package)]
        for path, adapter in extension.functions.items():
            owner, name = _locate(module, path)
            if owner is None or name not in vars(owner):
                continue
            stock, around = inspect.unwrap(getattr(owner, name)), guarded(adapter, module, guard)
            copies = [m for m in siblings if name in vars(m) and inspect.unwrap(vars(m)[name]) is stock]
            for holder in dict.fromkeys([owner, *copies]):
                self.edits.wrap(holder, name, around)
            patched = True
        if patched:
            self.outcome.waiting = True
            if not isinstance(module, supplying.StubModule):
                self.outcome.note(module.__name__)
            if not self.options["hooks_silent"]:
                logger.info("[%s] Hooked %s", self.name, module.__name__)


def _bound(adapter: Callable[..., object], dispatch: Dispatch) -> Callable[..., object]:
    """A true function, which unlike a partial also works as a method."""

    @functools.wraps(adapter, assigned=("__name__", "__doc__"))
    def function(*args: Any, **kwargs: Any) -> object:
        return adapter(dispatch, *args, **kwargs)

    del function.__wrapped__
    return function
