"""Recognises padding masks by what the gradient shows, and keeps the evidence for each.

Any argument of zeros and ones may be a mask, with either value for the padding. Each such reading is a
*claim*. It holds for a module's call if, at every layer within, the gradient of the masked slots is zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Size, Tensor

from hyperacc.compat.torch.modes import is_batched
from hyperacc.passes.base import Pass
from hyperacc.passes.model.skipping import inputs
from hyperacc.passes.model.skipping.batch import Batch, Site
from hyperacc.passes.model.skipping.plan import Check, layouts
from hyperacc.passes.model.skipping.readback import Readback, take_back

#: Auto leaves a batch alone unless this share of its slots can be skipped.
LEAST_SHARE = 1 / 16


@dataclass
class Evidence:
    """About one argument of one module, read one way, for masks of one form."""

    is_refuted: bool = False
    has_layers: bool = False
    #: For each layer that has had a gradient, the values of `time_major` under which the claim held.
    layouts: dict[Site, list[bool]] = field(default_factory=dict)
    #: The layers whose result was zero at the masked slots. A model may rely on that value although it has no
    #: gradient: a gated convolution reads the product of two such zeros.
    zero_results: set[Site] = field(default_factory=set)

    @property
    def holds(self) -> bool:
        return bool(self.layouts) and not self.is_refuted


class Claim(NamedTuple):
    #: [B, T] on the host, False at the masked slots.
    keep: Tensor
    evidence: Evidence
    #: The id of the mask.
    mask: int


class Advice(NamedTuple):
    """For one call of a layer. `keep` is None if it must compute every slot."""

    keep: Tensor | None = None
    time_major: bool = False
    #: The claims about which this call's gradient can tell something.
    watched: tuple[Claim, ...] = ()
    #: The masked slots must hold what the layer makes of one of them.
    computes_one_masked: bool = False


def _next(slots: Tensor) -> Tensor:
    """What each slot's right neighbour holds."""
    return torch.cat([slots[:, 1:], slots.new_zeros(len(slots), 1)], 1)


def _reading(real: Tensor, labels: Sequence[Tensor]) -> tuple[Tensor, Hashable]:
    """The slots to keep, and the mask's form. Evidence for one form says nothing about another.

    A causal convolution reads padding on the left, but not on the right. And a label at or just after a
    masked slot shows beforehand that the loss may read it.
    """
    labelled = functools.reduce(torch.logical_or, (t >= 0 for t in labels), torch.zeros_like(real))
    # The last padding on the left predicts the first token.
    predicts = ~real & _next(real & labelled)
    keep = real | predicts
    before, total = real.cumsum(1), real.sum(1, keepdim=True)
    masked, is_empty = ~keep, total == 0
    sides = (
        is_empty,
        masked & (before == 0),
        masked & (before == total),
        masked & (before > 0) & (before < total),
    )
    signs = *sides, predicts, masked & labelled, masked & _next(labelled)
    return keep, tuple([bool(sign.any()) for sign in signs])


class Masks:
    #: The slots of the latest batch of any model, and how many of them its forward pass left out.
    latest_rows: ClassVar[tuple[int, int]] = 0, 0

    def __init__(self, work: Pass, readback: Readback) -> None:
        self.work, self._readback = work, readback
        self._evidence: dict[Hashable, Evidence] = {}
        #: For an argument of a module: the values that may still mark its real slots.
        self._markers: dict[Hashable, tuple[int, ...]] = {}
        #: Every claim so far has been refuted once, so another gives no hope to report.
        self._has_refuted = False
        #: For each attention: whether its mask has hidden the keys outside each sequence's kept span.
        self.hides_keys: dict[Site, bool] = {}

    def claims(
        self, batch: Batch, outer: Sequence[Claim], site: Site, training: bool, tensors: dict[str, Tensor]
    ) -> Iterator[Claim]:
        """What a module's call adds to the claims of the calls around it."""
        settled = {claim.mask for claim in outer if claim.evidence.holds}
        grids = {name: t for name, t in tensors.items() if inputs.is_grid(t)}
        names = [n for n, t in grids.items() if id(t) not in settled and self._markers.get((site, n)) != ()]
        for name, grid in zip(names, batch.read(*(grids[name] for name in names)) or (), strict=False):
            if not grid.is_binary or inputs.is_named_as_labels(name):
                self._markers[site, name] = ()
            elif grid.least != grid.most:
                mask, shape = grids[name], grid.values.shape
                # When shapes coincide, a layer may get tensors that the mask does not describe.
                alike = [other for other, t in grids.items() if (len(t), t.shape[-1]) == shape]
                for marker in self._markers.get((site, name), (1, 0)):
                    keep, form = self._read(batch, mask, grid.values, marker)
                    key = site, name, marker, form, training, shape[0] == shape[1], *alike
                    evidence = self._evidence.setdefault(key, Evidence())
                    if evidence.holds:
                        self._markers[site, name] = (marker,)
                    least = LEAST_SHARE * keep.numel() if self.work.auto else 1
                    if not evidence.is_refuted and int((~keep).sum()) >= least:
                        yield Claim(keep, evidence, id(mask))

    def _read(self, batch: Batch, mask: Tensor, values: Tensor, marker: int) -> tuple[Tensor, Hashable]:
        def read() -> tuple[Tensor, Hashable]:
            labels = [grid.values for grid in batch.labels().values() if grid.values.shape == values.shape]
            return _reading(values == marker, labels)

        return batch.once(("reading", id(mask), marker), read)

    def advise(self, batch: Batch, claims: Sequence[Claim], site: Site, shape: Size) -> Advice:
        proved: list[tuple[Tensor, bool]] = []
        watched = []
        for claim in claims:
            if (fitting := layouts(shape, claim.keep.shape)) and not claim.evidence.is_refuted:
                claim.evidence.has_layers = True
                held = [found for found in claim.evidence.layouts.get(site, ()) if found in fitting]
                if len(held) == 1:
                    proved.append((claim.keep, held[0]))
                else:
                    watched.append(claim)
        if watched and not self._has_refuted:
            self.work.outcome.watching = True
        if len({(keep.shape, time_major) for keep, time_major in proved}) != 1:
            return Advice(watched=tuple(watched))
        keeps = [keep for keep, _ in proved]
        keep = batch.once(("union", *map(id, keeps)), lambda: functools.reduce(torch.logical_or, keeps))
        was_zero = any(site in claim.evidence.zero_results for claim in claims)
        return Advice(keep, proved[0][1], tuple(watched), was_zero)

    def watch(
        self, claims: Sequence[Claim], site: Site, axes: int, is_zero: Tensor | None, grad: Tensor
    ) -> None:
        """Learn from the gradient of a layer's output, whose first `axes` axes are the slots.

        `is_zero` tells for each slot whether the output itself was.
        """
        if is_batched(grad) or not grad.numel():
            return
        shape, largest = grad.shape, _largest(grad.detach().reshape(math.prod(grad.shape[:axes]), -1), 1)

        def receive(flags: Tensor) -> None:
            if flags[0].any():  # behind a weight that starts at zero, a gradient shows nothing
                for claim in claims:
                    self._weigh(claim, site, shape, *flags)

        # Nor does one that has overflowed, as under loss scaling.
        reached = (largest > 0) & largest.isfinite().all()
        self._readback.later(
            torch.stack([reached, torch.zeros_like(reached) if is_zero is None else is_zero]), receive
        )

    def _weigh(self, claim: Claim, site: Site, shape: Size, reached: Tensor, is_zero: Tensor) -> None:
        evidence, masked = claim.evidence, {False: ~claim.keep.flatten(), True: ~claim.keep.t().flatten()}
        possible = evidence.layouts.get(site) or layouts(shape, claim.keep.shape)
        held = [major for major in possible if not reached[masked[major]].any()]
        if any(is_zero[masked[major]].all() for major in held):
            evidence.zero_results.add(site)
        evidence.layouts[site] = held
        evidence.is_refuted |= not held

    def check(self, step: int) -> Check:
        """For the gradient of slots that the forward pass of this step has left out."""

        def receive(is_reached: Tensor) -> None:
            if is_reached:
                take_back(self.work, step, "a gradient reached a position that had been left out")

        def check(grad: Tensor) -> None:
            largest = _largest(grad.flatten(), 0)
            self._readback.later((largest > 0) & largest.isfinite(), receive)

        return check

    def after_step(self) -> None:
        outcome = self.work.outcome
        # A reference model, which is only called without gradients, has no evidence.
        if outcome.watching and self._evidence and all(known.is_refuted for known in self._evidence.values()):
            outcome.watching, self._has_refuted = False, True
            outcome.note("the loss reads the masked positions, so forward computes them")


def _largest(x: Tensor, axis: int) -> Tensor:
    """The largest magnitude along an axis, or NaN."""
    return torch.maximum(x.amax(axis), -x.amin(axis))
