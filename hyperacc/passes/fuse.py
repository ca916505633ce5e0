"""Puts guarded replacements into a model. Each operator's `targets.find` says where."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hyperacc.compat import modes
from hyperacc.guard import Guard, Policy
from hyperacc.guard.proof import FunctionProof, Proof
from hyperacc.hardware import devices
from hyperacc.ops import native, probe
from hyperacc.ops.deform_attn import targets as deform_attn
from hyperacc.ops.entropy import targets as cross_entropy
from hyperacc.ops.focal import targets as focal_loss
from hyperacc.ops.gated import targets as gated_mlp
from hyperacc.ops.gelu import targets as fast_gelu
from hyperacc.ops.linear_entropy import targets as linear_cross_entropy
from hyperacc.ops.masking import targets as dropout
from hyperacc.ops.replacement import FunctionSite, OperatorSite, Site, Unknown
from hyperacc.ops.rmsnorm import targets as rmsnorm
from hyperacc.ops.rotary import targets as rope
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass, Phase, counted
from hyperacc.passes.model.overrides import Override
from hyperacc.patching import Edits, Shared
from hyperacc.runtime import interception
from hyperacc.runtime.interception import Around

Found = Site | FunctionSite | OperatorSite | Unknown

#: A function is patched once, however many models call it.
_functions: dict[tuple[int, str], Shared] = {}


class _Composite:
    """Serves an `OperatorSite`."""

    def __init__(self, site: OperatorSite, guard: Guard) -> None:
        self._site, self._guard = site, guard
        self.has_served = False

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The forward pass of a recomputation may have run while the override was out.
        is_free = self.has_served or not modes.in_backward()
        may_serve = is_free and type(args[0]) in (Tensor, nn.Parameter) and not probe.must_be_stock()
        result = self._site.intercept(self._guard, *args, **kwargs) if may_serve else None
        if result is None:
            return stock(*args, **kwargs)
        self.has_served = True
        return result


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

    def own_overrides(self, policy: Policy) -> list[Override]:
        return []

    def apply(self, target: nn.Module) -> None:
        self._policy = Policy.of(self.outcome, self.options, self.fault)
        self._guards: dict[object, Guard] = {}
        self._overrides = self.own_overrides(self._policy)
        modules, functions, left_alone = set(), set(), set()
        for site in probe.apart(lambda: list(self.sites(target))):
            if isinstance(site, Unknown):
                left_alone.add(f"{site.name} (unknown variant)")
            elif isinstance(site, OperatorSite):
                server = _Composite(site, Guard(None, self._policy, site.name))
                self._overrides.append(Override(site.name, server, below_autograd=False))
            elif isinstance(site, FunctionSite):
                self._patch(site)
                functions.add(site.label or site.name)
            elif not interception.can_intercept(site.module, site.interceptor.method):
                left_alone.add(f"{type(site.module).__name__} (patched by other code)")
            elif not interception.is_intercepted(site.module, self.name, site.interceptor.method):
                self._intercept(site)
                modules.add(id(site.module))
        for override in self._overrides:
            self.edits.on_undo(override.remove)
            override.install()
        notes = [f"left alone: {', '.join(sorted(left_alone))}"] if left_alone else []
        found = ", ".join([counted(len(modules), "module")] * bool(modules) + sorted(functions))
        has_others = self._overrides or (
            self.has_extensions and self.outcome.status in ("pending", "applied")
        )
        if not (found or has_others):
            raise Declined(notes[0] if notes else f"the model has no {self.sought}")
        for note in filter(None, (found, *notes)):
            self.outcome.note(note)
        self._awaits_modules = bool(found)
        self.outcome.waiting = True
        if self.uses_kernels and self.job.device == "cpu" and not native.available():
            self.outcome.note(f"only the reference is available: {native.describe()}")

    def _guard(self, site: Site) -> Guard:
        if site.variant not in self._guards:
            self._guards[site.variant] = Guard(site.replacement, self._policy, type(site.module).__name__)
        return self._guards[site.variant]

    def _intercept(self, site: Site) -> None:
        guard = self._guard(site)
        self._rehearse(guard, site)
        around: Around = functools.partial(site.interceptor.around, guard)
        if site.expires:
            around = Proof(site.module, around, self._examine_again, self._policy)
        traced = site.interceptor.traced if guard.rehearsed or not site.rehearsal else None
        interception.intercept(site.module, site.interceptor.method, self.name, around, self.edits, traced)

    def _examine_again(self, module: nn.Module) -> Around | None:
        try:
            sites = probe.apart(lambda: list(self.sites(module)))
        except Exception:  # whatever it has become, it runs as it is
            return None
        site = next((site for site in sites if isinstance(site, Site) and site.module is module), None)
        return None if site is None else functools.partial(site.interceptor.around, self._guard(site))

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
        proof = FunctionProof(site.label or site.name, self._policy)

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                result = site.intercept(guard, original, args, kwargs) if proof.holds(original) else None
            else:
                result = None if traced is None else traced(args, kwargs)
            return original(*args, **kwargs) if result is None else result

        def install(edits: Edits) -> None:
            edits.on_undo(lambda: _functions.pop(key))
            original = getattr(site.owner, site.name)
            edits.wrap(site.owner, site.name, around)
            if inspect.isfunction(original):
                getattr(site.owner, site.name).__prepare_scriptable__ = lambda: original

        _functions.setdefault(key, Shared(install)).acquire(self.edits)

    def after_step(self) -> None:
        if self.auto:
            for override in self._overrides:
                override.after_step()
        if self._overrides and not self._awaits_modules and not self.report.features["compile"].calls:
            self.outcome.waiting = False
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

    def sites(self, model: nn.Module) -> Iterable[Found]:
        if self.job.device != "cpu":
            return super().sites(model)
        return *cross_entropy.find(model, loss_modules=False), cross_entropy.OPERATOR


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
