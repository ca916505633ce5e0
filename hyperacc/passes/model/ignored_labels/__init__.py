"""`ignored_labels`: the output layer and the loss run on labelled rows only, a chunk at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat import trl
from hyperacc.compat.torch import compiler, modes, steps
from hyperacc.compat.torch.distributed import is_managed_by_fsdp
from hyperacc.compat.torch.modules import has_backward_hooks
from hyperacc.forward_context import is_checkpointed, needs_original_ops
from hyperacc.guard import Guard, Policy, selftest
from hyperacc.hardware.backends import is_plain
from hyperacc.outcomes import Outcome
from hyperacc.passes.base import Declined, Pass
from hyperacc.passes.model.capture import hints
from hyperacc.passes.model.deferred import addresses, rows
from hyperacc.passes.model.deferred.snapshots import Keeper
from hyperacc.passes.model.deferred.tensor import as_plain
from hyperacc.passes.model.ignored_labels import lazy
from hyperacc.passes.model.ignored_labels.labelled import LabelledRows
from hyperacc.passes.model.ignored_labels.lazy import Logits
from hyperacc.passes.model.ignored_labels.losses import Scorer
from hyperacc.runtime import interception
from hyperacc.runtime.backoff import BackOff

#: An output layer may have a few classes more or fewer than there are tokens, as for a mask token.
_SLACK = 8
#: All lazy logits together may hold this many bytes more than stock's would.
_ALLOWANCE = 1 << 20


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


class _HeadHistory:
    """Where a job reads its logits at every step, deferring them only computes some rows twice."""

    def __init__(self) -> None:
        self.latest: Logits | None = None
        self._back_off, self._was_compiled = BackOff(), False

    def defers(self) -> bool:
        latest, self.latest = self.latest, None
        if latest:
            self._back_off.record(has_paid=not latest.was_read)
            # A compiled function that took the logits would compile again whenever their type changed.
            self._was_compiled = latest.was_compiled and not torch.are_deterministic_algorithms_enabled()
        return not self._was_compiled and self._back_off.is_due()


class IgnoredLabels(Pass):
    def declines(self, target: nn.Module) -> str | None:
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
        self._guard = (
            Guard(policy, "chunks of the output layer") if self.options.enabled("cross_entropy") else None
        )
        if self._guard:
            selftest.expect(["cross_entropy"], policy)
        self._labelled = LabelledRows(self.device)
        #: Then a frozen layer's logits may be added to trained ones.
        self._has_adapter = len(heads) > 1
        #: Those whose values may not exist yet, oldest first.
        self._families: list[Logits] = []
        self._keeper = Keeper()
        steps.subscribe(self.edits, lambda _: None, optimizer_begins=self._keeper.before_update)
        self._follow_trl()
        addresses.patches.acquire(self.edits)
        self.edits.on_undo(self._compute_survivors)
        ids = set(map(id, heads))
        for module in target.modules():
            if any(id(inner) in ids for inner in module.modules()):
                # A graph around the output layer would compute all the logits.
                hints.trains_eagerly.add(module, self.edits)
        for head in filter(interception.can_intercept, heads):
            if not interception.is_intercepted(head, self.name):
                around = functools.partial(self._head, {False: _HeadHistory(), True: _HeadHistory()})
                interception.intercept(head, "forward", self.name, around, self.edits)
        self.outcome.count_rows(0, 0)
        self.outcome.default_reason = "no loss was computed from the output layer's lazy logits"
        self.outcome.waiting = True

    def _follow_trl(self) -> None:
        def takes_labelled_rows(stock: Callable[..., bool], /, *args: Any) -> bool:
            is_stocks = stock(*args)
            if not is_stocks and self.device.is_host:
                self.outcome.calls += 1
                self.outcome.default_reason = "TRL's own output layer gets the labelled rows only"
            return is_stocks or self.device.is_host

        trl.wrap_choice_of_rows(self.edits, takes_labelled_rows)

    def _head(
        self,
        histories: dict[bool, _HeadHistory],
        proceed: Callable[..., Any],
        head: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if len(args) != 1 or kwargs or not self._may_defer(args[0]) or has_backward_hooks(head):
            return proceed(head, *args, **kwargs)
        x, weight, bias = args[0], head.weight, head.bias
        x = x if rows.stored(x) else as_plain(x)
        if not (is_plain((weight, bias) if rows.stored(x) else (x, weight, bias)) or _are_meta(x, weight)):
            self.outcome.note("the output layer's tensors are not plain ones")
            return proceed(head, x)
        self._bound_memory()
        history = histories[torch.is_grad_enabled()]  # validation often reads what training does not
        is_trained = x.requires_grad or weight.requires_grad or self._has_adapter or _is_scored(x)
        if not (is_trained and _fit(x, weight, bias) and self._saves_memory(x, weight) and history.defers()):
            return proceed(head, x)
        own_gemm = self.options.enabled("matmul")
        guard = None if x.is_meta else self._guard
        scorer = Scorer(self.outcome, guard, self._labelled.finder(x), own_gemm, head.training)
        history.latest = family = Logits(scorer, self._was_read)
        self._families.append(family)
        clone = functools.partial(self._keeper.clone, may_share=not is_managed_by_fsdp(head))
        return lazy.linear(family, x, weight, bias, clone)

    def _may_defer(self, x: object) -> bool:
        if not (torch.is_grad_enabled() or _is_scored(x)) or self.outcome.withdrawn or compiler.in_dynamo():
            return False
        # A recomputation could not tell what its forward pass did, and a CUDA graph's replay runs no Python.
        if is_checkpointed() or self.device.is_capturing():
            return False
        # Meta tensors are there to be watched by a mode, which counts their memory.
        return isinstance(x, Tensor) and x.dim() > 1 and (x.is_meta or not needs_original_ops())

    def _saves_memory(self, x: Tensor, weight: Tensor) -> bool:
        """Lazy logits hold copies of the layer's input, weight and bias. Those must not outweigh them."""
        (classes, width), count = weight.shape, x.shape[:-1].numel()
        held = (count + classes) * width + classes
        if held <= count * classes or (not self.auto and held * x.itemsize <= _ALLOWANCE):
            return True
        if not self.outcome.calls:
            self.outcome.default_reason = "the logits are smaller than the output layer's weight and input"
        return False

    def _bound_memory(self) -> None:
        """Computes the logits of which the job has kept so little that their values take less room."""
        self._families = [f for f in self._families if not f.was_read and f.members()]
        excess = 0
        for family in reversed(self._families):
            excess += max(0, family.excess_bytes())
            if excess > _ALLOWANCE and family.excess_bytes() > 0:
                family.compute()

    def _compute_survivors(self) -> None:
        """Logits that outlive the run must not depend on its patches."""
        self.outcome = Outcome(self.name)  # the job has read nothing, so its report stays as it is
        while self._families:
            self._families.pop().compute()

    def _was_read(self, family: Logits) -> None:
        self.outcome.count_rows(0, -family.skipped)

    def after_step(self) -> None:
        self._bound_memory()
        self.outcome.waiting = False
        if self.outcome.calls and self._guard:
            self.outcome.backend = self._guard.backend


def _is_scored(x: object) -> bool:
    """Whether logits without a gradient are likely to be scored, and not read in full.

    A model that gets one prompt with several answers mostly does that, as the reference in DPO does.
    """
    return rows.merging_of(x) is not None and not (
        torch.is_inference_mode_enabled() or modes.in_custom_function()
    )


def _are_meta(x: Tensor, weight: Tensor) -> bool:
    return type(x) is Tensor and x.is_meta and weight.is_meta


def _fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Otherwise torch's own call decides, and raises its own error."""
    tensors = [t for t in (x, weight, bias) if t is not None]
    if not all(t.is_floating_point() and t.numel() and t.device == x.device for t in tensors):
        return False
    return weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])


PASS = IgnoredLabels
