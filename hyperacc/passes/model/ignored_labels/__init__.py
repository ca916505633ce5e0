"""`ignored_labels`: the output layer and the loss run on labelled rows only, a chunk at a time."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import compiler, modes
from hyperacc.compat.torch.modules import has_hooks, is_scripted
from hyperacc.guard import Guard, Policy, probe, selftest
from hyperacc.hardware.backends import autocast_dtype, is_plain
from hyperacc.passes.base import Declined, Pass
from hyperacc.passes.model.ignored_labels.labelled import LabelledRows
from hyperacc.passes.model.ignored_labels.lazy import Family, Uses, defer
from hyperacc.passes.model.ignored_labels.losses import Scorer
from hyperacc.runtime import interception

#: An output layer may have a few classes more or fewer than there are tokens, as for a mask token.
_SLACK = 8
_LONGEST_PAUSE = 256


def _heads(model: nn.Module) -> list[nn.Linear]:
    """The Linear layers that give a score for each token of a vocabulary."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    tied = {id(p) for table in tables for p in table.parameters()}
    consumed = {layer.in_features for layer in layers.values()}
    found = []
    for position, (name, layer) in enumerate(layers.items(), start=1):
        matches = any(abs(layer.out_features - table.num_embeddings) <= _SLACK for table in tables)
        is_tied = any(id(p) in tied for p in layer.parameters())
        # A table may be as long as an inner layer is wide. Such a layer feeds another, or is in a block.
        is_inner = layer.out_features in consumed or any(map(str.isdigit, name.split(".")))
        is_final = position == len(layers) or is_tied or not is_inner
        if matches and is_final and type(layer).forward is nn.Linear.forward and layer.out_features > _SLACK:
            found.append(layer)
    return found


class _Thread(threading.local):
    #: How many of the modules around an output layer are being called, and the logits deferred within.
    depth = 0
    family: Family | None = None


_thread = _Thread()


class _Habit:
    """Where a job reads its logits at every step, deferring them only computes some rows twice."""

    def __init__(self) -> None:
        self.latest: Uses | None = None
        self._reads = self._pause = 0

    def defers(self) -> bool:
        latest, self.latest = self.latest, None
        if latest:
            self._reads = self._reads + 1 if latest.was_read else 0
            self._pause = min(2**self._reads, _LONGEST_PAUSE) if self._reads > 1 else 0
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        if self._pause and not torch.are_deterministic_algorithms_enabled():
            self._pause -= 1
            return False
        return True


class IgnoredLabels(Pass):
    def declines(self, target: nn.Module) -> str | None:
        if any(interception.is_intercepted(module, "linear_cross_entropy") for module in target.modules()):
            return "`linear_cross_entropy` computes the output layer"
        if self.auto and self.device.dispatch_key is None:
            return f"no gain is known on {self.device.kind}; set ignored_labels=True"
        return "the model is already compiled" if compiler.is_compiled(target) else None

    def apply(self, target: nn.Module) -> None:
        heads = _heads(target)
        if not heads:
            raise Declined("the model has no Linear layer over its vocabulary")
        if self.auto and all(head.out_features < head.in_features for head in heads):
            raise Declined("its vocabulary is too small to gain")
        policy = Policy.of("cross_entropy", self.report, self.device, self.options, self.fault)
        self._guard = Guard(policy, "chunks of the output layer") if policy.outcome.enabled else None
        if self._guard:
            selftest.expect(["cross_entropy"], policy)
        self._labelled = LabelledRows(self)
        #: Then a frozen layer's logits may be added to trained ones.
        self._has_adapter = len(heads) > 1
        ids = set(map(id, heads))
        for module in target.modules():
            if id(module) in ids:
                around = functools.partial(self._head, _Habit())
            elif not is_scripted(module) and any(id(inner) in ids for inner in module.modules()):
                around = functools.partial(self._around_head)
            else:
                continue
            if interception.can_intercept(module) and not interception.is_intercepted(module, self.name):
                interception.intercept(module, "forward", self.name, around, self.edits)
        self.outcome.count_rows(0, 0)
        self.outcome.default_reason = "no loss was computed from the output layer's lazy logits"
        self.outcome.waiting = True

    def _around_head(
        self, proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if compiler.is_running():
            return proceed(module, *args, **kwargs)
        _thread.depth += 1
        try:
            return proceed(module, *args, **kwargs)
        finally:
            _thread.depth -= 1
            _leave(module)

    def _head(
        self, habit: _Habit, proceed: Callable[..., Any], head: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if len(args) != 1 or kwargs or not self._may_defer(args[0]) or not habit.defers():
            return proceed(head, *args, **kwargs)
        x, weight, bias = args[0], head.weight, head.bias
        if not (is_plain((x, weight, bias)) or _are_meta(x, weight)):
            self.outcome.note("the output layer's tensors are not plain ones")
            return proceed(head, x)
        given = weight
        if (dtype := autocast_dtype(x)) and torch.float64 not in (x.dtype, weight.dtype):
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        is_valid = x.shape[-1] == weight.shape[1] and all(
            t is None or t.dtype == x.dtype for t in (weight, bias)
        )
        is_trained = x.requires_grad or weight.requires_grad or self._has_adapter
        if not (is_valid and x.is_floating_point() and is_trained):
            return proceed(head, *args)
        if _thread.family is None or _thread.family.uses.was_read:
            own_gemm = self.report.features["matmul"].enabled
            guard = None if x.is_meta else self._guard
            _thread.family = Family(
                Scorer(self.outcome, guard, self._labelled.finder(x), own_gemm, head.training)
            )
        family = _thread.family
        habit.latest = family.uses
        logits = defer(family, x, weight, bias, owns_weight=weight is not given)
        if not given.is_leaf:  # as under FSDP, which frees it in a wrapper that we do not see
            family.keep_weights()
        _leave(head)
        return logits

    def _may_defer(self, x: object) -> bool:
        if not torch.is_grad_enabled() or self.outcome.withdrawn or compiler.is_running():
            return False
        # A recomputation could not tell what its forward pass did.
        if modes.in_backward() or modes.in_checkpoint():
            return False
        # Meta tensors are there to be watched by a mode, which counts their memory.
        return isinstance(x, Tensor) and x.dim() > 1 and (x.is_meta or not probe.must_be_stock())

    def after_step(self) -> None:
        self.outcome.waiting = False
        if self.outcome.calls:
            self.outcome.backend = self.report.features["cross_entropy"].backend


def _are_meta(x: Tensor, weight: Tensor) -> bool:
    return type(x) is Tensor and x.is_meta and weight.is_meta


def _leave(module: nn.Module) -> None:
    """Logits that outlive the model's call keep their weights. FSDP frees those in a module's hooks."""
    if (family := _thread.family) is not None and (not _thread.depth or has_hooks(module)):
        family.keep_weights()
        if not _thread.depth:
            _thread.family = None


PASS = IgnoredLabels
