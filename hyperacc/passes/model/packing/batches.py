"""Decides for each forward pass of a model whether it is packed, and bounds what earlier ones still hold."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from hyperacc.compat.torch import modes, steps
from hyperacc.compat.torch.modules import has_hook_on_last_node
from hyperacc.forward_context import context
from hyperacc.guard import Policy
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.passes.base import Pass
from hyperacc.passes.model import blocks
from hyperacc.passes.model.capture import Cause, Obstacle
from hyperacc.passes.model.deferred.batch import Batch, Saving
from hyperacc.passes.model.deferred.rows import is_deferred, lacks_rows
from hyperacc.passes.model.deferred.snapshots import Keeper
from hyperacc.passes.model.packing import guess
from hyperacc.passes.model.packing.block import UNKNOWN_INPUT, PackedBlock, Plan
from hyperacc.passes.model.packing.payoff import Payoff
from hyperacc.passes.model.packing.plan import Planner
from hyperacc.passes.model.packing.transformers_calls import scored_positions
from hyperacc.passes.model.packing.tree import KeysOf
from hyperacc.runtime.backoff import BackOff
from hyperacc.runtime.edits import Edits

#: On auto, packing must spare this share of the rows, and on CPU this many multiplications in a block.
_LEAST_SHARE, LEAST_MULTIPLIES = 1 / 8, 1 << 25
#: The share of the free memory that copies of weights may take: at first, and once a step's peak is known.
_FIRST_ROOM, _ROOM = 1 / 16, 1 / 2
#: So many batches may stay deferred at once, and each for so many steps.
_MOST_DEFERRED, _MOST_STEPS = 16, 2
_KEPT_TOO_LONG = "the job keeps its outputs"


class Prefixes(NamedTuple):
    """`shared_prefix` asks for these to be merged, in one call of a model."""

    #: The batch's size, and a guess at the share of it that is copies.
    tokens: int
    share: float
    auto: bool
    saving: Saving
    #: For a block's argument that no block has made.
    keys_of: KeysOf
    #: Stops following the tokens, as the first block begins. False if that has been done, or cannot be.
    stop_following: Callable[[], bool]


@dataclass
class _Attempt:
    """One forward pass, as its blocks see it and as it is judged afterwards."""

    step: int
    prefixes: Prefixes | None
    #: None where `padding` is off.
    padding: Saving | None
    is_due: bool
    #: Whether to pack, by the ids and shapes of the masks.
    verdicts: dict[object, bool] = field(default_factory=dict)
    #: Whether the batch is worth packing for its padding alone, and whether its rows are to be merged.
    is_for_padding: bool = False
    merges: bool = False
    is_packed: bool = False
    is_narrowed: bool = False
    has_ended: bool = False

    def stop_merging(self, reason: str) -> None:
        """The blocks that have merged rows have still gained."""
        if self.prefixes and self.merges:
            self.merges, saving = False, self.prefixes.saving
            saving.outcome.note(f"a block computed every copy of a prefix, because {reason}")
            if not saving.has_acted:
                saving.fail()


class _Thread(threading.local):
    #: The forward pass that this thread is in, and the place of its latest block.
    attempt: _Attempt
    planner: Planner | None = None
    place = 0


class Batches:
    def __init__(self, work: Pass, model: nn.Module, found: list[nn.Module], packs_for_padding: bool) -> None:
        self._work, self._keeper, self._thread = work, Keeper(), _Thread()
        self._packs_for_padding, self._sizes = packs_for_padding, [*map(blocks.size_of, found)]
        self._model = tuple(
            sorted({(type(b).__name__, size) for b, size in zip(found, self._sizes, strict=True)})
        )
        inner = {id(module) for block in found for child in block.children() for module in child.modules()}
        #: Those that may return a deferred tensor.
        self._outer = [weakref.ref(module) for module in model.modules() if id(module) not in inner]
        policy = Policy.of(work.name, work.report, work.device, work.options, work.fault)
        self._payoff = None if work.device.is_host else Payoff(policy)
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
            return Batch(self._keeper)
        return self._thread.planner.batch

    def wants_packing(self, place: int, values: Sequence[Any], is_first_of_model: bool) -> bool:
        """For the call of the block at this place, with these arguments."""
        thread, prefixes = self._thread, context.prefixes if is_first_of_model else None
        if place <= thread.place or prefixes:
            thread.planner = None
        thread.place = place
        if place < self._first_place:
            return False
        if thread.planner and thread.attempt.is_packed and any(map(is_deferred, values)):
            return not thread.attempt.has_ended
        masks = guess.find_masks(values) if self._packs_for_padding else []
        if not (masks or prefixes) or self._work.device.is_capturing():
            return False
        planner, attempt = thread.planner or self._begin(prefixes), thread.attempt
        states = [x for x in values if isinstance(x, Tensor) and x.dim() == 3 and x.is_floating_point()]
        if not (prefixes and states and prefixes.keys_of(states[0])):
            attempt.stop_merging(UNKNOWN_INPUT)
        key = attempt.merges, *((id(mask), mask.shape) for mask in masks)
        if key not in attempt.verdicts:
            attempt.verdicts[key] = self._pays(place, masks if attempt.is_due else [], states, planner)
        return attempt.verdicts[key] and not attempt.has_ended

    def cannot_pack(self, values: Sequence[Any], label: str, obstacle: Obstacle) -> None:
        """For the block that is being called with these arguments."""
        if self._thread.planner is None:  # a recomputation
            return
        attempt = self._thread.attempt
        if attempt.padding and attempt.is_for_padding:
            attempt.padding.outcome.note(f"{label} keeps its padding, because {obstacle.reason}")
        attempt.stop_merging(obstacle.reason)
        if obstacle.cause is not Cause.HOOK and any(map(lacks_rows, values)):
            self._first_place = max(self._first_place, self._thread.place + 1)

    def _begin(self, prefixes: Prefixes | None = None) -> Planner:
        self._bound_memory()
        self._has_run, back_off = True, self._back_offs[modes.may_lead_to_backward()]
        padding = (
            Saving(self._work.outcome, "masked positions", "blocks run on packed rows", back_off)
            if self._packs_for_padding
            else None
        )
        attempt = _Attempt(self._step, prefixes, padding, back_off.is_due(), merges=prefixes is not None)
        batch = Batch(self._keeper, functools.partial(self._filled, attempt))
        batch.padding, batch.sharing = padding, prefixes.saving if prefixes else None
        self._thread.attempt, self._thread.planner = attempt, Planner(batch)
        return self._thread.planner

    def _filled(self, attempt: _Attempt) -> None:
        self._narrows &= not attempt.is_narrowed
        attempt.has_ended = True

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
            else:
                for saving in filter(None, (attempt.padding, attempt.prefixes and attempt.prefixes.saving)):
                    saving.succeed()
        self._earlier = [(weakref.ref(batch), attempt) for batch, attempt in alive]
        too_many, too_old = len(alive) - _MOST_DEFERRED, self._step - _MOST_STEPS
        return [batch for place, (batch, a) in enumerate(alive) if a.step < too_old or place < too_many]

    def _pays(self, place: int, masks: list[Tensor], states: list[Tensor], planner: Planner) -> bool:
        work, attempt = self._work, self._thread.attempt
        prefixes = attempt.prefixes if attempt.merges else None
        guesses = (guess.guess(mask, planner) for mask in masks)
        tokens, share = max(guesses, key=lambda found: found.share, default=(0, 0.0))

        def is_worth_it(auto: bool) -> bool:
            is_large = not work.device.is_host or tokens * share * self._sizes[place] >= LEAST_MULTIPLIES
            return share >= _LEAST_SHARE and is_large if auto else share > 0

        attempt.is_for_padding = is_worth_it(work.auto)
        is_forced = attempt.is_for_padding and not work.auto
        if prefixes:
            tokens, share = prefixes.tokens, share + prefixes.share
            attempt.merges, is_forced = is_worth_it(prefixes.auto), is_forced or not prefixes.auto
        if not (attempt.is_for_padding or attempt.merges):
            if attempt.padding and planner.has_waited and not attempt.is_packed:
                attempt.padding.fail()
            return False
        if any(
            (module := reference()) is not None and has_hook_on_last_node(module) for reference in self._outer
        ):
            self._end("a module has a hook from `register_backward_hook`", backs_off=False)
            return False
        model = self._model, autocast_dtype(states[0])
        if is_forced or not self._payoff or self._payoff.packs(model, tokens, share):
            return True
        if not self._payoff.is_timing:
            attempt.stop_merging("packing measured no faster")
        return False

    def _end(self, reason: str, backs_off: bool = True) -> None:
        """No later block of this forward pass is packed."""
        attempt = self._thread.attempt
        attempt.stop_merging(reason)
        attempt.has_ended = True
        if attempt.padding and attempt.is_for_padding:
            attempt.padding.outcome.note(f"a batch kept its padding, because {reason}")
            if backs_off:
                attempt.padding.fail()

    def plan(self, block: PackedBlock, inputs: Sequence[Any], may_share: bool) -> Plan | None:
        planner, attempt = self._thread.planner or self._begin(), self._thread.attempt
        plan = block.plan(
            inputs, planner, attempt.prefixes.keys_of if attempt.prefixes and attempt.merges else None
        )
        if isinstance(plan, Plan) and not plan.merged:
            attempt.stop_merging(plan.unmerged)
            if not (plan.skips_padding and (attempt.is_for_padding or attempt.is_packed)):
                plan = "its mask hides no padding"
        if not (attempt.is_packed or self._has_room([inputs[i] for i in block.weights], may_share)):
            plan = "copies of its weights would take too much memory"
        if not isinstance(plan, Plan):
            self._end(plan)
            return None
        if not attempt.is_packed:
            attempt.is_packed = True
            self._earlier.append((weakref.ref(planner.batch), attempt))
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
