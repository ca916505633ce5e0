"""Puts guarded replacements into a model. Each operator's `targets.find` says where."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar

import torch
from torch import nn

from hyperacc import swapping
from hyperacc.guard import Guard, Policy
from hyperacc.hardware import devices
from hyperacc.ops import native
from hyperacc.ops.deform_attn import targets as deform_attn
from hyperacc.ops.entropy import targets as cross_entropy
from hyperacc.ops.focal import targets as focal_loss
from hyperacc.ops.gated import targets as gated_mlp
from hyperacc.ops.gelu import targets as fast_gelu
from hyperacc.ops.linear_entropy import targets as linear_cross_entropy
from hyperacc.ops.masking import targets as dropout
from hyperacc.ops.replacement import FunctionSite, Site, Unknown
from hyperacc.ops.rmsnorm import targets as rmsnorm
from hyperacc.ops.rotary import targets as rope
from hyperacc.ops.routes import attention, bernoulli, convolution, linear
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass, Phase, counted
from hyperacc.patching import Edits, Shared

Found = Site | FunctionSite | Unknown

#: A function is patched once, however many models call it.
_functions: dict[tuple[int, str], Shared] = {}


class Fuse(Pass):
    phase = Phase.MODEL

    #: What is looked for, in the words of the report.
    sought: ClassVar[str]
    find: ClassVar[Callable[[nn.Module], Iterable[Found]]]
    #: torch's own functions, which are patched only when the feature is on.
    torch_functions: ClassVar[tuple[FunctionSite, ...]] = ()
    #: A feature whose kernel does this one's work too.
    absorbed_by: ClassVar[str | None] = None
    uses_kernels: ClassVar[bool] = True
    #: A pass in `perception` serves the same feature, so that finding nothing here may not matter.
    has_extensions: ClassVar[bool] = False

    def sites(self, model: nn.Module) -> Iterable[Found]:
        return *type(self).find(model), *(() if self.auto else self.torch_functions)

    def apply(self, target: nn.Module) -> None:
        self._policy = Policy(self.outcome, self.auto, self.options["shift_compare"], self.fault)
        self._guards: dict[Hashable, Guard] = {}
        modules, functions, left_alone = 0, set(), set()
        for site in self.sites(target):
            if isinstance(site, Unknown):
                left_alone.add(f"{site.name} (unknown variant)")
            elif isinstance(site, FunctionSite):
                self._patch(site)
                functions.add(site.label or site.name)
            elif not swapping.can_swap(site.module):
                left_alone.add(f"{type(site.module).__name__} (patched by other code)")
            elif not swapping.has_state(site.module, self.name):
                self._swap(site)
                modules += 1
        notes = [f"left alone: {', '.join(sorted(left_alone))}"] if left_alone else []
        found = ", ".join([counted(modules, "module")] * bool(modules) + sorted(functions))
        if not (found or (self.has_extensions and self.outcome.status in ("pending", "applied"))):
            raise Declined(notes[0] if notes else f"the model has no {self.sought}")
        for note in filter(None, (found, *notes)):
            self.outcome.note(note)
        self.outcome.waiting = True
        if self.uses_kernels and self.job.device == "cpu" and not native.available():
            self.outcome.note(f"only the reference is available: {native.describe()}")

    def _swap(self, site: Site) -> None:
        guard = Guard(site.replacement, self._policy, type(site.module).__name__)
        guard = self._guards.setdefault(site.variant, guard)
        self._rehearse(guard, site)
        swapping.swap(site.module, site.mixin, self.name, guard, self.edits)

    def _rehearse(self, guard: Guard, site: Site | FunctionSite) -> None:
        may_compile = self.options.is_on("compile") or (
            self.options.enabled("compile") and self.job.device != "cpu"
        )
        if site.rehearsal and may_compile:
            guard.rehearse(site.rehearsal, devices.adapter(self.job.device, self.job.index).device)

    def _patch(self, site: FunctionSite) -> None:
        guard, key = Guard(None, self._policy, site.label or site.name), (id(site.owner), site.name)
        self._rehearse(guard, site)
        traced = site.traced if guard.rehearsed else None

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                result = site.intercept(guard, original, args, kwargs)
            else:
                result = None if traced is None else traced(args, kwargs)
            return original(*args, **kwargs) if result is None else result

        def install(edits: Edits) -> None:
            edits.on_undo(lambda: _functions.pop(key))
            edits.wrap(site.owner, site.name, around)

        _functions.setdefault(key, Shared(install)).acquire(self.edits)

    def after_step(self) -> None:
        if self.absorbed_by and self.outcome.status == "pending":
            other = self.report.features[self.absorbed_by]
            if other.calls:
                self.outcome.done, self.outcome.backend = True, other.backend
                self.outcome.note(f"computed inside {self.absorbed_by}")


class RMSNorm(Fuse):
    name = "rmsnorm"
    sought = "RMSNorm"
    find = rmsnorm.find


class Rope(Fuse):
    name = "rope"
    sought = "function that applies rotary embeddings"
    find = rope.find


class GatedMlp(Fuse):
    name = "gated_mlp"
    sought = "SwiGLU or GeGLU block"
    find = gated_mlp.find


class FastGelu(Fuse):
    name = "fast_gelu"
    sought = "GELU module of the tanh form"
    find = fast_gelu.find
    torch_functions = fast_gelu.FUNCTIONS
    absorbed_by = "gated_mlp"


class Dropout(Fuse):
    name = "dropout"
    sought = "Dropout module"
    find = dropout.find
    torch_functions = dropout.FUNCTIONS

    def declines(self, target: nn.Module) -> str | None:
        return DETERMINISTIC if self.must_keep_random_draws else None

    def apply(self, target: nn.Module) -> None:
        super().apply(target)
        self.outcome.note("draws other masks than torch does")


class CrossEntropy(Fuse):
    name = "cross_entropy"
    sought = "causal-LM loss or CrossEntropyLoss module"
    find = cross_entropy.find
    torch_functions = cross_entropy.FUNCTIONS
    absorbed_by = "linear_cross_entropy"


class LinearCrossEntropy(Fuse):
    name = "linear_cross_entropy"
    sought = "causal-LM loss behind a plain Linear layer"
    find = linear_cross_entropy.find


class DeformAttn(Fuse):
    name = "deform_attn"
    sought = "deformable attention"
    find = deform_attn.find
    has_extensions = True


class FocalLoss(Fuse):
    name = "focal_loss"
    sought = "use of torchvision's focal loss"
    has_extensions = True

    def sites(self, model: nn.Module) -> Iterable[FunctionSite]:
        return list(focal_loss.find(model, everywhere=not self.auto))


class _CpuRoute(Fuse):
    uses_kernels = False

    def declines(self, target: nn.Module) -> str | None:
        return None if self.job.device == "cpu" else "it applies to CPU training only"


class Matmul(_CpuRoute):
    name = "matmul"
    sought = "Linear layer that is large enough to gain"

    def sites(self, model: nn.Module) -> Iterable[Site]:
        return list(linear.find(model, even_small=not self.auto))


class Conv(_CpuRoute):
    name = "conv"
    sought = "1x1, depthwise or wide convolution"
    find = convolution.find


class Attention(_CpuRoute):
    name = "attention"
    sought = "module that calls scaled_dot_product_attention"
    find = attention.find


class Bernoulli(_CpuRoute):
    name = "bernoulli"
    sought = "dropout"
    find = bernoulli.find

    def declines(self, target: nn.Module) -> str | None:
        if self.report.features["dropout"].status in ("pending", "applied"):
            return "`dropout` draws the masks"
        return super().declines(target) or bernoulli.obstacle()
