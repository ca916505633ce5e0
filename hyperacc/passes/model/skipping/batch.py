"""What is known during one outermost call of a model, and how a recomputation learns it again."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hyperacc.compat.torch import checkpoint, modes
from hyperacc.hardware.mirrors import mirror_of
from hyperacc.passes.model.skipping import inputs
from hyperacc.passes.model.skipping.inputs import Grid
from hyperacc.passes.model.skipping.plan import Plan
from hyperacc.passes.model.skipping.readback import Readback
from hyperacc.runtime.edits import Shared

T = TypeVar("T")
#: A layer of the model: a module's method, or one operator that it calls.
Site = Hashable


class Batch:
    def __init__(self, tensors: dict[str, Tensor], readback: Readback, step: int) -> None:
        #: The outermost call's tensors, and those of them that have a constant for each slot.
        self.tensors = tensors
        self.grids = {name: t for name, t in tensors.items() if inputs.is_grid(t)}
        self.readback, self.step = readback, step
        #: It has waited for the device, has found something to skip, has sent for the earlier verdicts.
        self.has_read = self.has_gained = self.has_collected = False
        self.may_wait = readback.is_immediate or readback.patience.may_wait()
        #: Every decision, in order, for recomputations to repeat.
        self.tape: list[tuple[Hashable, Any]] = []
        #: The `Sharing` of its prefixes, if it has any.
        self.sharing: Any = None
        #: For each mask by which a layer has skipped rows: its slots, and how many of them are masked.
        self.masked: dict[int, tuple[int, int]] = {}
        #: Once it could skip rows on auto: whether the timings allow that, and its slots.
        self.allowance: tuple[bool, int] | None = None
        #: Whatever is worked out once for the batch, such as plans.
        self.memo: dict[Hashable, Any] = {}
        #: The copies by the id of their tensors, which are held so that the ids stay theirs.
        self._copies: dict[int, tuple[Tensor, Grid]] = {}

    def read(self, *tensors: Tensor) -> list[Grid] | None:
        """The grids on the host, or None if that takes a synchronisation that the batch may not have."""
        if missing := [t for t in tensors if id(t) not in self._copies]:
            mirrors = [] if self.readback.is_immediate else [*map(mirror_of, missing)]
            if mirrors and all(mirror is not None for mirror in mirrors):
                self.collect()
                copies = [inputs.as_integers(mirror) for mirror in mirrors if mirror is not None]
            elif self.readback.is_immediate or (self.may_wait and not self.has_read):
                missing += () if self.readback.is_immediate else self.grids.values()
                self.has_read = True
                copies = self.readback.read([inputs.as_integers(t) for t in missing])
            else:
                return None
            self._copies.update((id(t), (t, Grid.of(c))) for t, c in zip(missing, copies, strict=True))
        return [self._copies[id(t)][1] for t in tensors]

    def collect(self) -> None:
        if not (self.has_read or self.has_collected):
            self.has_collected = True
            self.readback.collect()

    def labels(self) -> dict[str, Grid]:
        """The outermost call's labels: integers of which some are negative, or that are named so."""
        integers = {name: t for name, t in self.grids.items() if not t.is_floating_point()}
        found = zip(integers, self.read(*integers.values()) or (), strict=False)
        return {name: grid for name, grid in found if grid.least < 0 or inputs.is_named_as_labels(name)}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    def plan(
        self,
        keep: Tensor,
        first_row: Tensor | None,
        time_major: bool,
        device: torch.device,
        computes_one_masked: bool = False,
    ) -> Plan:
        """The tensors must be the same objects at each call."""
        settings = time_major, device, computes_one_masked
        return self.once((id(keep), first_row is None, settings), lambda: Plan(keep, first_row, *settings))

    def close(self) -> None:
        """Only the tape is needed after the forward pass."""
        for held in (self.tensors, self.grids, self.memo, self._copies):
            held.clear()


class Context(NamedTuple):
    """Where in the model this thread is. It is replaced and never changed, so that it can be restored."""

    #: The `Skipper` of the model.
    skipper: Any
    batch: Batch
    #: `padding`'s claims on the masks that the enclosing calls were given.
    claims: tuple[Any, ...] = ()
    #: Layers may skip rows or be watched, so the code around them must not be compiled.
    is_active: bool = False
    #: Within a row-wise layer, where nothing more is decided.
    in_layer: bool = False
    #: There: the layer's plan if it has one, and the leading axes of its padded input.
    plan: Plan | None = None
    leading: tuple[int, ...] = ()


class Frame:
    """One call of a module."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._counts: collections.Counter[str] = collections.Counter()
        #: The latest input of a layer, which the next one often shares, with what was made of it.
        self.latest: dict[str, tuple[Tensor, Hashable, Any]] = {}

    def site_of(self, operator: str) -> Site:
        self._counts[operator] += 1
        return self._site, operator, self._counts[operator]


class _Thread(threading.local):
    context: Context | None = None
    frame = Frame(None)
    #: In a recomputation, the decisions that its forward pass made.
    replay: Iterator[tuple[Hashable, Any]] | None = None


thread = _Thread()


def decided(batch: Batch, key: Hashable, decide: Callable[[], T]) -> T | None:
    """A decision, which a recomputation reads from the tape, because the evidence may have changed since."""
    if thread.replay is not None:
        taped, decision = next(thread.replay, (None, None))
        return decision if taped == key else None
    if modes.has_dispatch_mode():  # selective checkpointing expects the same operators in both passes
        is_observed = modes.has_observer()
        with modes.no_dispatch_modes():
            decision = None if is_observed else decide()
    else:
        decision = decide()
    batch.tape.append((key, decision))
    return decision


def _bind(function: Callable[..., Any]) -> Callable[..., Any]:
    context = thread.context
    if context is None:
        return function
    if thread.replay is None:
        tape, start = context.batch.tape, len(context.batch.tape)
    else:  # a region within a recomputed one
        tape, start = list(thread.replay), 0
        thread.replay = iter(tape)

    def recompute(*args: Any, **kwargs: Any) -> Any:
        before = thread.context, thread.frame, thread.replay
        thread.context, thread.frame = context, Frame(None)
        thread.replay = itertools.islice(tape, start, None)
        try:
            return function(*args, **kwargs)
        finally:
            thread.context, thread.frame, thread.replay = before

    return recompute


recomputation = Shared(lambda edits: checkpoint.bind_recomputation(edits, _bind))


def must_run_eagerly() -> bool:
    """For `compile`: this call is between the layers of a batch that skips rows."""
    return (context := thread.context) is not None and context.is_active and not context.in_layer


def is_in_layer() -> bool:
    """For `compile`: this call is within such a layer, whose rows change with each batch."""
    return (context := thread.context) is not None and context.is_active and context.in_layer
