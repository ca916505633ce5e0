"""Whether packing pays on an accelerator, where its work on the host may cost more than the device saves.

Only whole steps show that. So a few steps are timed each way, and the verdict is remembered.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable

import torch

from hyperacc.guard import Policy, timing

#: Of each way. The first ones may compile, so the best counts.
_TIMED_STEPS = 4
#: Shares of padding that differ by less than this may have one verdict.
_SHARE_STEP = 1 / 8

#: Gives a step's seconds, and its tokens with the padding.
_Sample = tuple[Callable[[], float], int]


class Payoff:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._device = policy, policy.device.numbered()
        self._verdicts: dict[Hashable, bool | None] = {}
        self._samples: dict[tuple[Hashable, bool], list[_Sample]] = collections.defaultdict(list)
        #: For the step that is being timed: its key, whether it packs, what stops its timer, and its tokens.
        self._trial: tuple[Hashable, bool, Callable[[], Callable[[], float]], int] | None = None

    def packs(self, model: Hashable, tokens: int, share: float) -> bool:
        """For a batch with this many tokens, of which this share is padding."""
        policy = self._policy
        if policy.skips_timing or torch.are_deterministic_algorithms_enabled():
            return True
        key = model, tokens.bit_length(), int(share / _SHARE_STEP)
        if key not in self._verdicts:
            self._verdicts[key] = policy.cache.get("padding", key, self._device.device)
        if self._trial is None and self._verdicts[key] is None and torch.is_grad_enabled():
            packs = len(self._samples[key, True]) < _TIMED_STEPS
            self._trial = key, packs, self._device.start_timer(), tokens
        if self._trial:
            return self._trial[1]
        if self._verdicts[key] is False:
            policy.outcome.note("batches keep their padding where packing measured no faster")
        return self._verdicts[key] is not False

    @property
    def is_timing(self) -> bool:
        return self._trial is not None

    def after_step(self) -> None:
        if self._trial is None:
            return
        (key, packs, stop, tokens), self._trial = self._trial, None
        self._samples[key, packs].append((stop(), tokens))
        if len(self._samples[key, False]) == _TIMED_STEPS:
            padded, packed = (
                [seconds() / n for seconds, n in self._samples.pop((key, way))] for way in (False, True)
            )
            pays = timing.step_share(padded, packed) <= 1
            self._verdicts[key] = self._policy.cache.put("padding", key, self._device.device, pays)
