"""Times a replacement against its original, once for each host."""

from collections.abc import Callable, Sequence

import torch

from hyperacc.guard.policy import Policy
from hyperacc.hardware import devices
from hyperacc.runtime.timing import Work, timed_rounds

_ROUNDS = 7
#: A share of the original's time that counts as a clear win.
_CLEAR_WIN = 0.9
#: Seconds after which two rounds are enough. Anything but a clear win gets longer, because a replacement's
#: first rounds may be faulting its working memory in.
_FOR_A_WIN, _OTHERWISE = 0.005, 0.08


def time_share(original: Work, replacement: Work, device: torch.device) -> float:
    """The replacement's best time over the original's. They take turns, so that noise hits both."""
    replacement()  # builds kernels for this size
    for theirs, ours in timed_rounds((original, replacement), devices.adapter(device).seconds):
        share = min(ours) / max(min(theirs), 1e-9)
        is_settled = sum(theirs + ours) > (_FOR_A_WIN if share < _CLEAR_WIN else _OTHERWISE)
        if len(ours) == _ROUNDS or (len(ours) > 1 and is_settled):
            break
    return share


def step_share(original: Sequence[float], replacement: Sequence[float]) -> float:
    """The same, from the times of whole steps that ran each way."""
    return min(replacement) / max(min(original), 1e-12)


def is_faster(policy: Policy, key: object, device: torch.device, measure: Callable[[], bool]) -> bool:
    """The remembered verdict, or else that of `measure`."""
    return policy.skips_timing or policy.cache.remembered(policy.outcome.name, key, device, measure)
