"""Finds what the sequences of a batch begin with alike, and checks that the model treats it alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from hyperacc.passes.base import Pass
from hyperacc.passes.model.skipping import inputs
from hyperacc.passes.model.skipping.batch import Batch
from hyperacc.passes.model.skipping.masks import LEAST_SHARE
from hyperacc.passes.model.skipping.readback import Readback, take_back

RANDOM = "random numbers, as in dropout, make equal tokens differ"
_DIFFER = "equal tokens get other values, as under bidirectional attention"
_LONGEST_PAUSE = 64


def first_rows(keys: Tensor) -> Tensor:
    """For keys [B, T, K]: at each slot, one chosen sequence of those that agree with its own up to there.

    Sorted sequences that share a prefix are neighbours, so the time is linear in the slots, apart from the
    logarithm of B in the sort.
    """
    batch, length, _ = keys.shape
    sequences = keys.flatten(1).tolist()
    order = torch.tensor(sorted(range(batch), key=sequences.__getitem__), device="cpu")
    ranked = keys[order]
    follows = (ranked[1:] == ranked[:-1]).all(2).cumprod(1).bool()
    ranks = torch.arange(batch, device="cpu")[:, None].repeat(1, length)
    ranks[1:].masked_fill_(follows, 0)
    return torch.empty_like(ranks).index_copy_(0, order, order[ranks.cummax(0).values])


def _shared_tokens(keys: Tensor, first_row: Tensor) -> int:
    """The copies, without a run of one token at the start, which is padding."""
    repeats = (keys[:, 1:] == keys[:, :1]).all(2).cumprod(1).bool()
    is_padding = torch.cat([repeats[:, :1], repeats], 1)
    is_copy = first_row != torch.arange(len(keys), device="cpu")[:, None]
    return int((is_copy & ~is_padding).sum())


def _blank_tensors(x: Tensor) -> list[Tensor]:
    """For each trained table that x is made from, whether it still looks like its start at zero.

    Sequences may take different rows of one, or each have a perturbation of their own. Their values would
    then agree, although their gradients must go to different places.
    """
    found, nodes, seen = [], [x.grad_fn], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            leaf: Any = getattr(node, "variable", None)
            if type(leaf) in (Tensor, torch.nn.Parameter) and leaf.dim() > 1 and _has_storage(leaf):
                found.append(~leaf.detach()[:: max(1, len(leaf) // 4)].any())
    return found


def _has_storage(leaf: Tensor) -> bool:
    """FSDP frees that of a parameter after its module's forward pass."""
    return leaf.untyped_storage().nbytes() > 0


class Sharing:
    """The shared prefixes of one batch."""

    def __init__(self, owner: Prefixes, step: int, first_row: Tensor) -> None:
        self.first_row, self.everything = first_row, torch.ones_like(first_row, dtype=torch.bool)
        self._owner, self._step = owner, step
        #: Its checks whose verdicts have not reached the host.
        self.unanswered = 0
        #: False in a batch that only shows whether an accelerator's later ones may share.
        self.acts = owner.readback.is_immediate or owner.is_trusted
        self.has_failed = False
        #: The slots that a layer has left out.
        self.skipped = 0
        self._random_state = owner.work.device.random_state()
        self._has_begun = False

    def fail(self, reason: str) -> None:
        """The layers so far were right to share. The later ones compute every sequence."""
        self.has_failed = True
        self._owner.work.outcome.note(reason)

    def may_go_on(self, x: Tensor) -> bool:
        """Before a layer with this input."""
        if not self.has_failed and not self._random_state.equal(self._owner.work.device.random_state()):
            self.fail(RANDOM)
        if not self.has_failed and not self._has_begun:
            self._has_begun = True
            for is_blank in _blank_tensors(x):
                self.demand(~is_blank, "a trained tensor that is still zero may tell the sequences apart")
        return not self.has_failed

    def demand(self, holds: Tensor, reason: str = _DIFFER) -> bool:
        """False if the condition is known not to hold. An accelerator tells only with a later batch."""

        def receive(value: Tensor) -> None:
            self.unanswered -= 1
            if not value:
                self.fail(reason)
                if self.acts and not self._owner.readback.is_immediate:
                    take_back(self._owner.work, self._step, "sequences with equal tokens differed")

        self.unanswered += 1
        self._owner.readback.later(holds, receive)
        return not self.has_failed


class Prefixes:
    def __init__(self, work: Pass, readback: Readback) -> None:
        self.work, self.readback = work, readback
        self.is_trusted = False
        self._latest: Sharing | None = None
        #: Batches to pass over, and how many that will be the next time.
        self._pause = self._next_pause = 0

    def find(self, batch: Batch) -> Sharing | None:
        integers = {name: t for name, t in batch.grids.items() if t.dim() == 2 and not t.is_floating_point()}
        if not any(len(t) > 1 for t in integers.values()):
            return None
        if self._pause:
            self._pause -= 1
            return None
        if batch.read(*integers.values()) is None:  # which also brings earlier batches' verdicts
            return None
        if self._latest and self._latest.unanswered and not self.is_trusted:
            return None
        latest, self._latest = self._latest, None
        if latest:
            self.is_trusted = not latest.has_failed
            if latest.has_failed:
                self._back_off()
            else:
                self._next_pause = 0
        keys = self._keys(batch, [name for name in integers if name not in batch.labels()])
        if keys is not None and not self.work.outcome.withdrawn:
            first_row = first_rows(keys)
            if _shared_tokens(keys, first_row) >= (LEAST_SHARE * first_row.numel() if self.work.auto else 1):
                self._latest = Sharing(self, batch.step, first_row)
                self.work.outcome.watching = not self._latest.acts
                return self._latest
            if not self.work.outcome.calls:
                self.work.outcome.default_reason = "the sequences of a batch do not begin alike"
        if not self.readback.is_immediate:  # where looking costs a synchronisation
            self._back_off()
        return None

    def _back_off(self) -> None:
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        if not torch.are_deterministic_algorithms_enabled():
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)

    def _keys(self, batch: Batch, names: Sequence[str]) -> Tensor | None:
        """[B, T, K]: all the integers that the call gives for each slot."""
        grids = dict(zip(names, batch.read(*(batch.grids[name] for name in names)) or (), strict=False))
        tokens = [grid.values for grid in grids.values() if not grid.is_binary]
        shape = max((t.shape for t in tokens), key=Size.numel, default=None)
        if shape is None or shape[0] < 2:
            return None
        # An image or a task's number may enter through a gate that starts at zero, which no value shows.
        for name, t in batch.tensors.items():
            is_for_each_sequence = t.dim() > 0 and (t.is_floating_point() or len(t) == shape[0])
            is_in_keys = name in grids and t.shape == shape
            if is_for_each_sequence and not (is_in_keys or _is_labels_or_mask(batch, name)):
                self.work.outcome.note(f"the sequences may differ in `{name}`")
                return None
        return torch.stack([grid.values for grid in grids.values() if grid.values.shape == shape], 2)


def _is_labels_or_mask(batch: Batch, name: str) -> bool:
    if inputs.is_named_as_labels(name) or name in batch.labels():
        return True
    t = batch.tensors[name]
    if name in batch.grids:
        return all(grid.is_binary for grid in batch.read(t) or ())
    return t.dtype == torch.bool and t.dim() > 1
