"""Follows a model's calls, and runs each row-wise layer and each attention on the rows that a batch needs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Size, Tensor, nn

from hyperacc.compat.torch import compiler, modes, steps
from hyperacc.compat.torch.modules import children_of, is_scripted
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.guard import Policy, probe
from hyperacc.hardware.backends import is_plain
from hyperacc.passes.base import Pass
from hyperacc.passes.model.skipping import inputs, rowwise
from hyperacc.passes.model.skipping.batch import Batch, Context, Frame, Site, decided, recomputation, thread
from hyperacc.passes.model.skipping.masks import Advice, Claim, Masks
from hyperacc.passes.model.skipping.pace import Pace
from hyperacc.passes.model.skipping.plan import Check, Plan, layouts, slot_axes
from hyperacc.passes.model.skipping.prefixes import RANDOM, Prefixes, Sharing
from hyperacc.passes.model.skipping.readback import Readback
from hyperacc.runtime import interception
from hyperacc.runtime.edits import Edits

T = TypeVar("T")
Function = Callable[..., Any]

_SETTINGS = (bool, int, float, str, type(None))
#: Its name among a module's interceptors.
_FEATURE = "skipping"


class Layer(NamedTuple):
    """How one call of a row-wise layer runs."""

    #: How many leading axes of its tensors are the slots.
    axes: int
    #: None if it computes every slot.
    plan: Plan | None
    check: Check
    #: Gets which slots of its output are zero, and its gradient, where that is evidence.
    watch: Callable[[Tensor | None, Tensor], None] | None


def has_matrix(module: nn.Module) -> bool:
    """Whether it has a weight of its own that may multiply rows: a matrix, or a stack of them."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.Conv1d | nn.ConvTranspose1d):
        return False
    return any(not nn.parameter.is_lazy(p) and p.dim() in (2, 3) for p in module.parameters(recurse=False))


def _methods(module: nn.Module) -> Iterator[str]:
    """`forward`, and each method that joins several of the module's layers, as a feed-forward block does."""
    yield "forward"
    layers = {name for name, child in children_of(module).items() if child is not None and _has_layer(child)}
    if len(layers) > 1 and (forward := inspect.unwrap(type(module).forward)) and inspect.isfunction(forward):
        for name in forward.__code__.co_names:
            method = inspect.getattr_static(type(module), name, None)
            if inspect.isfunction(method) and len(layers & set(inspect.unwrap(method).__code__.co_names)) > 1:
                yield name


def _has_layer(module: nn.Module) -> bool:
    return any(map(has_matrix, module.modules()))


def _latest(kind: str, x: Tensor, key: Hashable, make: Callable[[], T]) -> T:
    """Queries, keys and values are made from one tensor, which need be looked at only once."""
    key = key, version_counter(x), torch.is_grad_enabled(), x.requires_grad
    known = thread.frame.latest.get(kind)
    # Selective checkpointing would count other operators in a recomputation, which starts without it.
    if known is None or known[0] is not x or known[1] != key or modes.has_dispatch_mode():
        known = thread.frame.latest[kind] = x, key, make()
    return known[2]


class Skipper:
    """One for each model. It holds no module."""

    def __init__(self, work: Pass, model: nn.Module, edits: Edits) -> None:
        self.report, self.device = work.report, work.device
        self.readback = Readback(self.device)
        self.masks: Masks | None = None
        self.prefixes: Prefixes | None = None
        #: Called before the first batch that may skip rows.
        self.on_first_use: Callable[[], None] | None = None
        policy = Policy.of(work.name, work.report, work.device, work.options, work.fault)
        shapes = [p.shape for p in model.parameters() if not nn.parameter.is_lazy(p)]
        self._verdicts, self._pace, self._steps = rowwise.Verdicts(), Pace(policy, shapes), 0
        recomputation.acquire(edits)
        steps.subscribe(edits, self._step_ended)
        edits.on_undo(self.readback.read)
        for module in model.modules():
            if _has_layer(module) and not is_scripted(module):
                for name in dict.fromkeys(_methods(module)):
                    is_free = not interception.is_intercepted(module, _FEATURE, name)
                    if is_free and interception.can_intercept(module, name):
                        interception.intercept(
                            module, name, _FEATURE, functools.partial(self._call, name), edits
                        )

    def _step_ended(self, _: object) -> None:
        self._steps += 1

    def _call(self, name: str, proceed: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if compiler.is_running():
            return proceed(module, *args, **kwargs)
        if (context := thread.context) is None:
            if not torch.is_grad_enabled() or type(module) is nn.Linear or _is_out_of_reach():
                return proceed(module, *args, **kwargs)
            return self._outermost(name, proceed, module, args, kwargs)
        if context.in_layer or probe.is_running():
            return proceed(module, *args, **kwargs)
        return context.skipper._inner(context, name, proceed, module, args, kwargs)

    # A batch

    def _outermost(self, name: str, proceed: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
        tensors = inputs.named_tensors(getattr(type(module), name), args, kwargs)
        batch = Batch(tensors, self.readback, self._steps + 1)
        sharing = self.prefixes.find(batch) if self.prefixes and not _is_off(self.prefixes.work) else None
        if sharing and (not sharing.acts or self._is_allowed(batch, sharing.first_row)):
            batch.sharing = sharing
            self._prepare()
        stop = self.device.start_timer() if self._pace.is_timing else None
        thread.context = Context(self, batch, is_active=batch.sharing is not None)
        try:
            result = self._inner(thread.context, name, proceed, module, args, kwargs)
            if stop and batch.allowance:
                self._pace.record(batch.allowance[0], stop(), batch.allowance[1])
            batch.collect()
            if batch.has_read:
                self.readback.patience.waited(batch.has_gained or batch.sharing is not None)
            self._count(batch)
            return result
        finally:
            thread.context = None
            batch.close()

    def _works(self) -> list[Pass]:
        return [part.work for part in (self.masks, self.prefixes) if part]

    def _prepare(self) -> None:
        prepare, self.on_first_use = self.on_first_use, None
        if prepare:
            prepare()

    def _is_allowed(self, batch: Batch, slots: Tensor) -> bool:
        """Whether a batch that could skip rows does, on the strength of the timings."""
        if not all(work.auto for work in self._works()) or torch.are_deterministic_algorithms_enabled():
            return True
        if batch.allowance is None:
            batch.allowance = self._pace.allows(), slots.numel()
            if self._pace.verdict is False:
                for work in self._works():
                    work.outcome.note("left off, because batches that skip rows measured slower")
        return batch.allowance[0]

    def _count(self, batch: Batch) -> None:
        offered = max((len(t) * t.shape[-1] for t in batch.grids.values()), default=0)
        if self.masks:
            outcome = self.masks.work.outcome
            if batch.masked:
                outcome.calls, outcome.default_reason = outcome.calls + 1, "masked positions"
            slots, masked = (sum(pair[i] for pair in batch.masked.values()) for i in (0, 1))
            outcome.count_rows(max(slots, offered), masked)
            Masks.latest_rows = max(slots, offered), masked
        if self.prefixes:
            sharing, outcome = batch.sharing, self.prefixes.work.outcome
            skipped = sharing.skipped if sharing and not sharing.has_failed else 0
            if skipped:
                outcome.calls, outcome.default_reason = outcome.calls + 1, "equal beginnings of sequences"
            outcome.count_rows(offered, skipped)

    # A module

    def _inner(
        self, context: Context, name: str, proceed: Function, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        site = id(module), name
        found = decided(context.batch, site, lambda: self._decide(context, site, module, args, kwargs))
        if isinstance(found, Layer):
            return run_layer(context, found, functools.partial(proceed, module), args, kwargs)
        outer = thread.frame
        thread.frame = Frame(site)
        if found:
            thread.context = context._replace(claims=context.claims + found, is_active=True)
        try:
            result = proceed(module, *args, **kwargs)
        finally:
            thread.context, thread.frame = context, outer
        for claim in found or ():
            claim.evidence.is_refuted |= not claim.evidence.has_layers
        return result

    def _decide(
        self, context: Context, site: tuple[int, str], module: nn.Module, args: Any, kwargs: Any
    ) -> Layer | tuple[Claim, ...]:
        if context.is_active and (layer := self._module_layer(context, site, module, args, kwargs)):
            return layer
        if type(module) is nn.Linear or not self.masks or _is_off(self.masks.work) or not _may_skip():
            return ()
        tensors = inputs.named_tensors(getattr(type(module), site[1]), args, kwargs)
        found = [*self.masks.claims(context.batch, context.claims, site, module.training, tensors)]
        context.batch.has_gained |= bool(found)
        claims = tuple(c for c in found if not c.evidence.holds or self._is_allowed(context.batch, c.keep))
        if claims:
            self._prepare()
        return claims

    def _module_layer(
        self, context: Context, site: tuple[int, str], module: nn.Module, args: Any, kwargs: Any
    ) -> Layer | None:
        values = [*args, *kwargs.values()]
        tensors = [value for value in values if isinstance(value, Tensor)]
        others = [value for value in values if not isinstance(value, Tensor)]
        if not all(type(value) in _SETTINGS for value in others) or not (axes := slots_in(context, tensors)):
            return None
        if _defers_logits(module):
            return None

        def call(twin: nn.Module, samples: Sequence[Tensor]) -> Any:
            new_args, new_kwargs = _with_tensors(args, kwargs, samples)
            return getattr(twin, site[1])(*new_args, **new_kwargs)

        form = site[1], *kwargs, *[Tensor if isinstance(value, Tensor) else value for value in values]
        verdict = self._verdicts.of(site, form, call, module, tensors, axes)
        if verdict is None or (verdict.has_dropout and not all(t.is_contiguous() for t in tensors)):
            return None
        return self.layer(context, site, tensors, axes, verdict.has_dropout)

    # A layer

    def advise(self, context: Context, site: Site, shape: Size) -> Advice:
        if not self.masks or _is_off(self.masks.work):
            return Advice()
        return self.masks.advise(context.batch, context.claims, site, shape)

    def layer(
        self, context: Context, site: Site, tensors: Sequence[Tensor], axes: int, has_dropout: bool = False
    ) -> Layer:
        x = _first_float(tensors)
        advice = self.advise(context, site, x.shape)
        plan = None
        if sharing := live_sharing(context.batch, advice, x, has_dropout):
            plan = self._shared_plan(context.batch, sharing, advice, tensors, axes)
        if plan is None and advice.keep is not None:
            plan = context.batch.plan(
                advice.keep, None, advice.time_major, x.device, advice.computes_one_masked
            )
        if plan:
            self._pace.layer_saves((plan.slots - plan.count) * x.shape[-1] ** 2)
        return self.with_plan(context.batch, site, advice, plan, axes)

    def with_plan(self, batch: Batch, site: Site, advice: Advice, plan: Plan | None, axes: int) -> Layer:
        if plan and plan.masked_count:
            batch.masked[id(plan.keep)] = plan.slots, plan.masked_count
        if plan and plan.copy_count and batch.sharing:
            batch.sharing.skipped = plan.copy_count
        if not self.masks:
            return Layer(axes, plan, lambda grad: None, None)
        watch = functools.partial(self.masks.watch, advice.watched, site, axes) if advice.watched else None
        return Layer(axes, plan, self.masks.check(batch.step), watch)

    def _shared_plan(
        self, batch: Batch, sharing: Sharing, advice: Advice, tensors: Sequence[Tensor], axes: int
    ) -> Plan | None:
        x = _first_float(tensors)
        keep = sharing.everything if advice.keep is None else advice.keep
        orders = layouts(x.shape, keep.shape) if advice.keep is None else [advice.time_major]
        for time_major in orders if self.readback.is_immediate else orders[:1]:
            plan = batch.plan(keep, sharing.first_row, time_major, x.device, advice.computes_one_masked)
            agree = [
                _latest("copies", t, plan, functools.partial(plan.has_true_copies, t, axes)) for t in tensors
            ]
            if not self.readback.is_immediate or all(agree):
                break
        return plan if all(map(sharing.demand, agree)) and sharing.acts else None


def _is_out_of_reach() -> bool:
    """The recomputation of a region around the whole call could not be told what the call decided."""
    return modes.in_backward() or modes.in_checkpoint() or probe.must_be_stock()


def _may_skip() -> bool:
    """A reentrant checkpoint runs its forward pass without gradients, inside a custom function."""
    return (torch.is_grad_enabled() or modes.in_custom_function()) and not probe.must_be_stock()


def _defers_logits(module: nn.Module) -> bool:
    """Spreading its result over the padded shape would compute them."""
    # At the output layer itself, `ignored_labels` has already decided to let the call through.
    is_around_head = type(module) is not nn.Linear and interception.is_intercepted(module, "ignored_labels")
    return is_around_head or interception.is_intercepted(module, "linear_cross_entropy")


def _is_off(work: Pass) -> bool:
    return work.outcome.withdrawn


def _first_float(tensors: Sequence[Tensor]) -> Tensor:
    return next((t for t in tensors if t.is_floating_point()), tensors[0])


def slots_in(context: Context, tensors: Sequence[Tensor]) -> int:
    """How many leading axes of all the tensors hold the slots of a mask or of the batch. 0 if none do."""
    if not tensors or not (x := _first_float(tensors)).is_floating_point():
        return 0
    grids = [claim.keep for claim in context.claims]
    if (sharing := context.batch.sharing) and not sharing.has_failed:
        grids.append(sharing.everything)
    axes = max((slot_axes(x.shape, t.shape, major) for t in grids for major in (False, True)), default=0)
    fits = axes and all(t.shape[:axes] == x.shape[:axes] for t in tensors)
    return axes if fits and is_plain(tensors) and _may_skip() else 0


def live_sharing(batch: Batch, advice: Advice, x: Tensor, has_dropout: bool) -> Sharing | None:
    """The batch's shared prefixes, if a layer with this input may still use them."""
    sharing = batch.sharing
    if sharing is None or sharing.has_failed or not layouts(x.shape, sharing.everything.shape):
        return None
    if has_dropout:
        sharing.fail(RANDOM)
    fits = advice.keep is None or advice.keep.shape == sharing.everything.shape
    return sharing if fits and sharing.may_go_on(x) else None


def _with_tensors(args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
    remaining = iter(tensors)
    values = [next(remaining) if isinstance(value, Tensor) else value for value in (*args, *kwargs.values())]
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


def run_layer(context: Context, layer: Layer, function: Function, args: Any, kwargs: Any) -> Any:
    plan, axes = layer.plan, layer.axes
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    leading = tensors[0].shape[:axes]
    if plan:
        compact = [_latest("rows", t, plan, functools.partial(plan.gather, t, axes)) for t in tensors]
        args, kwargs = _with_tensors(args, kwargs, compact)
    thread.context = context._replace(in_layer=True, plan=plan, leading=leading)
    try:
        result = function(*args, **kwargs)
    finally:
        thread.context = context
    outputs = list(result) if type(result) is tuple else [result]
    if plan:
        outputs = [y if y is None else plan.spread(y, leading, layer.check) for y in outputs]
    for y in outputs:
        if layer.watch and isinstance(y, Tensor) and y.requires_grad:
            is_zero = ~y.detach().reshape(leading.numel(), -1).any(1)
            y.register_hook(functools.partial(pass_on, functools.partial(layer.watch, is_zero)))
    return tuple(outputs) if type(result) is tuple else outputs[0]


def pass_on(receive: Callable[[Tensor], None], grad: Tensor | None) -> None:
    if grad is not None:
        receive(grad)
