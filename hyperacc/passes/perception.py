"""Patches the perception operators' extensions as they are imported, and supplies those that are missing.

It runs before the program imports torch, so an operator's code is loaded only when its extension is.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from types import ModuleType
from typing import Any, ClassVar

from hyperacc import supplying
from hyperacc.errors import StrictError, summary
from hyperacc.log import logger
from hyperacc.passes.base import Pass, Phase

_MMCV = "mmcv._ext"


def _locate(module: ModuleType, path: str) -> tuple[Any, str]:
    holder, _, name = path.rpartition(".")
    return (vars(module).get(holder) if holder else module), name


class Extensions(Pass):
    phase = Phase.PROCESS

    #: The folders in `hyperacc.ops` whose `targets.EXTENSIONS` have the adapters.
    folders: ClassVar[tuple[str, ...]]
    #: Compiled modules, which are supplied when the feature is on.
    compiled: ClassVar[tuple[str, ...]]
    #: Python modules, which are only patched.
    wrappers: ClassVar[tuple[str, ...]] = ()

    def apply(self, target: Any) -> None:
        self.outcome.default_reason = (
            f"nothing has imported {' or '.join(n.lstrip('.') for n in self.compiled)}"
        )
        watch = supplying.Watch(
            self.compiled + self.wrappers, () if self.auto else self.compiled, self._loaded
        )
        self.edits.on_undo(supplying.start(watch))

    def _loaded(self, module: ModuleType) -> None:
        try:
            for folder in self.folders:
                for extension in importlib.import_module(f"hyperacc.ops.{folder}.targets").EXTENSIONS:
                    if supplying.matches(module.__name__, [extension.module]):
                        if isinstance(module, supplying.StandIn) and not self.auto:
                            self._supply(module, extension)
                        self._patch(module, extension)
        except StrictError:
            raise
        except Exception as error:
            self.fault(f"left {module.__name__} alone, because patching it raised {summary(error)}")

    def _supply(self, module: supplying.StandIn, extension: Any) -> None:
        from hyperacc.ops.extension import Serve

        self.outcome.note(f"supplied {module.__name__}, which {module.__reason__}")
        self.irreversible(f"the stand-in for {module.__name__} stays imported, and runs on references")
        for name, member in extension.members().items():
            vars(module).setdefault(name, member)
        for path, adapter in extension.functions.items():
            owner, name = _locate(module, path)
            if name not in vars(owner):
                setattr(owner, name, _bound(adapter, Serve(module)))

    def _patch(self, module: ModuleType, extension: Any) -> None:
        from hyperacc.guard import Guard, Policy
        from hyperacc.ops.extension import guarded

        policy = Policy.of(self.outcome, self.options, self.fault)
        guard, patched = Guard(None, policy, module.__name__), False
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
            if not isinstance(module, supplying.StandIn):
                self.outcome.note(module.__name__)
            if not self.options["hooks_silent"]:
                logger.info("[%s] Hooked %s", self.name, module.__name__)


def _bound(adapter: Any, serve: Any) -> Any:
    """A true function, which unlike a partial also works as a method."""

    @functools.wraps(adapter, assigned=("__name__", "__doc__"))
    def function(*args: Any, **kwargs: Any) -> Any:
        return adapter(serve, *args, **kwargs)

    del function.__wrapped__
    return function


class Voxel(Extensions):
    name = "voxel"
    folders = ("voxel", "scatter")
    compiled = (_MMCV, ".voxel_layer")


class DeformAttn(Extensions):
    name = "deform_attn"
    folders = ("deform_attn",)
    compiled = (_MMCV, "MultiScaleDeformableAttention")


class DeformAgg(Extensions):
    name = "deform_agg"
    folders = ("deform_agg",)
    compiled = (".deformable_aggregation_ext",)


class FocalLoss(Extensions):
    name = "focal_loss"
    folders = ("focal",)
    compiled = (_MMCV,)
    wrappers = ("mmcv.ops.focal_loss",)


class Rasterizer(Extensions):
    name = "rasterizer"
    folders = ("polygon", "gaussians")
    compiled = ("native_rasterizer", "diff_gaussian_rasterization")
