"""Decides for each forward pass of a model whether it is packed, and bounds what earlier ones still hold."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import modes, steps
from hyperacc.compat.torch.modules import has_hook_on_last_node
from hyperacc.forward_context import context
from hyperacc.guard import Policy
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.outcomes import Outcome
from hyperacc.passes.base import Pass
from hyperacc.passes.model.deferred.batch import Batch
from hyperacc.passes.model.deferred.rows import is_deferred
from hyperacc.passes.model.deferred.snapshots import Keeper
from hyperacc.passes.model.padding import guess
from hyperacc.passes.model.padding.block import PackedBlock, Plan
from hyperacc.passes.model.padding.payoff import Payoff
from hyperacc.passes.model.padding.plan import Planner
from hyperacc.passes.model.padding.transformers_calls import scored_positions
from hyperacc.runtime.backoff import BackOff
from hyperacc.runtime.edits import Edits

#: On auto, packing needs this share of padding, and on CPU this many multiplications to spare in a block.
_LEAST_SHARE, _LEAST_MULTIPLIES = 1 / 8, 1 << 25
#: The share of the free memory that copies of weights may take: at first, and once a step's peak is known.
_FIRST_ROOM, _ROOM = 1 / 16, 1 / 2
#: So many batches may stay deferred at once, and each for so many steps.
_MOST_DEFERRED, _MOST_STEPS = 16, 2
_KEPT_TOO_LONG = "masked positions were computed, because the job keeps its outputs"


@dataclass
class _Attempt:
    """One forward pass, as its blocks see it and as it is judged afterwards."""

    back_off: BackOff
    step: int
    is_due: bool
    #: Whether to pack, by the ids and shapes of the masks.
    verdicts: dict[object, bool] = field(default_factory=dict)
    is_packed: bool = False
    is_narrowed: bool = False
    has_failed: bool = False

    def fail(self) -> None:
        if not self.has_failed:
            self.has_failed = True
            self.back_off.record(has_paid=False)


class _Thread(threading.local):
    #: The forward pass that this thread is in, and the place of its latest block.
    attempt: _Attempt
    planner: Planner | None = None
    place = 0


class Batches:
    def __init__(self, work: Pass, model: nn.Module, blocks: list[nn.Module]) -> None:
        self._work, self._keeper, self._thread = work, Keeper(), _Thread()
        self._sizes = [sum(p.numel() for p in b.parameters() if not nn.parameter.is_lazy(p)) for b in blocks]
        self._model = tuple(
            sorted({(type(b).__name__, size) for b, size in zip(blocks, self._sizes, strict=True)})
        )
        inner = {id(module) for block in blocks for child in block.children() for module in child.modules()}
        #: Those that may return a deferred tensor.
        self._outer = [weakref.ref(module) for module in model.modules() if id(module) not in inner]
        policy = Policy.of(work.name, work.report, work.device, work.options, work.fault)
        self._payoff = Payoff(policy) if work.auto and not work.device.is_host else None
        #: With and without gradients, since validation often reads what training does not.
        self._back_offs = {False: BackOff(), True: BackOff()}
        #: The batches that were packed and may still be deferred, oldest first.
        self._earlier: list[tuple[weakref.ref[Batch], _Attempt]] = []
        #: It ends once a job has read more of the last block's result than its loss does.
        self._narrows = True
        self._step, self._has_run, self.has_traced = 0, False, False
        self._room: float | None = None
        #: The blocks before this place feed one that cannot be packed, and which would read all their rows.
        self._first_place = 0

    def follow_steps(self, edits: Edits) -> None:
        steps.subscribe(edits, self._step_ended, optimizer_begins=self._keeper.before_update)
        edits.on_undo(self._compute_survivors)

    def _step_ended(self, _: object) -> None:
        self._step += self._has_run  # another model's optimizer may step too
        self._thread.planner, self._has_run = None, False
        if self._step == 1:
            self._room = None
        if self._payoff:
            self._payoff.after_step()

    def _compute_survivors(self) -> None:
        """Tensors that outlive the run must not depend on its patches."""
        self._thread.planner = None
        while self._earlier:
            if batch := self._earlier.pop()[0]():
                batch.stop_reporting()
                batch.compute_survivors("")

    def current(self) -> Batch:
        if context.is_recomputing or self._thread.planner is None:
            return Batch(Outcome(self._work.name), self._keeper, lambda: None)
        return self._thread.planner.batch

    def wants_packing(self, place: int, values: Sequence[Any]) -> bool:
        """For the call of the block at this place, with these arguments."""
        thread = self._thread
        if place <= thread.place:
            thread.planner = None
        thread.place = place
        if place < self._first_place:
            return False
        if thread.planner and thread.attempt.is_packed and any(map(is_deferred, values)):
            return not thread.attempt.has_failed
        if not (masks := guess.find_masks(values)) or self._work.device.is_capturing():
            return False
        planner, attempt = thread.planner or self._begin(), thread.attempt
        key = tuple((id(mask), mask.shape) for mask in masks)
        if key not in attempt.verdicts:
            attempt.verdicts[key] = attempt.is_due and self._pays(place, masks, planner)
        return attempt.verdicts[key] and not attempt.has_failed

    def cannot_pack(self, values: Sequence[Any]) -> None:
        """The block that is being called with these arguments never will be."""
        if any(map(is_deferred, values)):
            self._first_place = max(self._first_place, self._thread.place + 1)

    def _begin(self) -> Planner:
        self._bound_memory()
        self._has_run, back_off = True, self._back_offs[torch.is_grad_enabled() or modes.in_custom_function()]
        attempt = self._thread.attempt = _Attempt(back_off, self._step, back_off.is_due())
        self._thread.planner = Planner(
            Batch(self._work.outcome, self._keeper, functools.partial(self._filled, attempt))
        )
        return self._thread.planner

    def _filled(self, attempt: _Attempt) -> None:
        self._narrows &= not attempt.is_narrowed
        attempt.fail()

    def _bound_memory(self) -> None:
        """A deferred tensor holds its step's weights, so a job that collects outputs gets their values."""
        if self.has_traced and self._overdue():
            self.has_traced = False
            gc.collect()  # tracing leaves the frames of its callers, with their tensors, in cycles
        for batch in self._overdue():
            batch.compute_survivors(_KEPT_TOO_LONG)

    def _overdue(self) -> list[Batch]:
        """A batch whose deferred tensors have all died unread has paid."""
        alive = []
        for reference, attempt in self._earlier:
            if (batch := reference()) and batch.is_deferred():
                alive.append((batch, attempt))
            elif not attempt.has_failed:
                attempt.back_off.record(has_paid=True)
        self._earlier = [(weakref.ref(batch), attempt) for batch, attempt in alive]
        too_many, too_old = len(alive) - _MOST_DEFERRED, self._step - _MOST_STEPS
        return [batch for place, (batch, a) in enumerate(alive) if a.step < too_old or place < too_many]

    def _pays(self, place: int, masks: list[Tensor], planner: Planner) -> bool:
        work, attempt = self._work, self._thread.attempt
        tokens, share = max((guess.guess(mask, planner) for mask in masks), key=lambda found: found.share)
        is_large = not work.device.is_host or tokens * share * self._sizes[place] >= _LEAST_MULTIPLIES
        if not (share >= _LEAST_SHARE and is_large if work.auto else share > 0):
            if planner.has_waited and not attempt.is_packed:
                attempt.back_off.record(has_paid=False)
            return False
        if any(
            (module := reference()) is not None and has_hook_on_last_node(module) for reference in self._outer
        ):
            work.outcome.note(
                "batches keep their padding while a module has a hook from `register_backward_hook`"
            )
            return False
        return not self._payoff or self._payoff.packs((self._model, autocast_dtype(masks[0])), tokens, share)

    def plan(self, block: PackedBlock, inputs: Sequence[Any], may_share: bool) -> Plan | None:
        planner = self._thread.planner or self._begin()
        plan, attempt, outcome = block.plan(inputs, planner), self._thread.attempt, self._work.outcome
        if not (attempt.is_packed or self._has_room([inputs[i] for i in block.weights], may_share)):
            plan = "copies of its weights would take too much memory"
        if not isinstance(plan, Plan):
            outcome.note(f"a batch kept its padding, because {plan}")
            attempt.fail()
            return None
        if not attempt.is_packed:
            attempt.is_packed, outcome.default_reason = True, "blocks run on packed rows"
            self._earlier.append((weakref.ref(planner.batch), attempt))
            outcome.calls += 1
        is_last = self._thread.place == len(self._sizes) - 1
        # Logits that are not lazy are likely to be read at every real position.
        has_lazy_logits = self._work.report.features["ignored_labels"].calls > 0
        if is_last and self._narrows and has_lazy_logits and (scored := scored_positions()) is not None:
            plan = block.narrowed(plan, scored)
            attempt.is_narrowed = plan.tail is not None
        return plan

    def _has_room(self, weights: Sequence[Tensor], may_share: bool) -> bool:
        """Judged from the first block's weights."""
        copied = sum(x.nbytes for x in weights if not (may_share and self._keeper.can_share(x)))
        if self._room is None:
            self._room = (_ROOM if self._step else _FIRST_ROOM) * self._work.device.spare_bytes()
        return copied * len(self._sizes) + self._keeper.copied_bytes() <= self._room
