"""Puts guarded replacements into a model. Each operator's `targets.find` says where."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import ClassVar

from torch import nn

from hyperacc import swapping
from hyperacc.guard import Guard, Policy
from hyperacc.ops import native
from hyperacc.ops.replacement import Site, Unknown
from hyperacc.ops.rmsnorm import targets as rmsnorm
from hyperacc.ops.routes import convolution, linear
from hyperacc.passes.base import Declined, Pass, Phase, counted


class Fuse(Pass):
    phase = Phase.MODEL

    #: What is looked for, in the words of the report.
    sought: ClassVar[str]
    find: ClassVar[Callable[[nn.Module], Iterable[Site | Unknown]]]
    uses_kernels: ClassVar[bool] = True

    def sites(self, model: nn.Module) -> Iterable[Site | Unknown]:
        return type(self).find(model)

    def apply(self, target: nn.Module) -> None:
        policy = Policy(self.outcome, self.auto, self.options["shift_compare"], self.fault)
        guards: dict[Hashable, Guard] = {}
        replaced, left_alone = 0, set()
        for site in list(self.sites(target)):
            if isinstance(site, Unknown):
                left_alone.add(f"{site.name} (unknown variant)")
            elif swapping.has_state(site.module, self.name):
                continue
            elif not swapping.can_swap(site.module):
                left_alone.add(f"{type(site.module).__name__} (patched by other code)")
            else:
                guard = guards.setdefault(
                    site.variant, Guard(site.replacement, policy, type(site.module).__name__)
                )
                swapping.swap(site.module, site.mixin, self.name, guard, self.edits)
                replaced += 1
        notes = [f"left alone: {', '.join(sorted(left_alone))}"] if left_alone else []
        if not replaced:
            raise Declined(notes[0] if notes else f"the model has no {self.sought}")
        for note in (counted(replaced, "module"), *notes):
            self.outcome.note(note)
        self.outcome.waiting = True
        if self.uses_kernels and self.job.device == "cpu" and not native.available():
            self.outcome.note(f"only the reference is available: {native.describe()}")


class RMSNorm(Fuse):
    name = "rmsnorm"
    sought = "RMSNorm"
    find = rmsnorm.find


class _CpuRoute(Fuse):
    uses_kernels = False

    def declines(self, target: nn.Module) -> str | None:
        return None if self.job.device == "cpu" else "it applies to CPU training only"


class Matmul(_CpuRoute):
    name = "matmul"
    sought = "Linear layer that is large enough to gain"

    def sites(self, model: nn.Module) -> Iterable[Site]:
        return linear.find(model, even_small=not self.auto)


class Conv(_CpuRoute):
    name = "conv"
    sought = "1x1, depthwise or wide 3x3 convolution"
    find = convolution.find
