"""`bernoulli`: a route for `Tensor.bernoulli_`, which draws the masks of every dropout on CPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.guard import Policy, probe
from hyperacc.guard.route import Route
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native
from hyperacc.ops.layers.bernoulli import masks

#: With fewer values, fetching the generator's state costs more than torch's draws.
_FEWEST = 1 << 13


class Mask(NamedTuple):
    dtype: torch.dtype


def _is_dense(tensor: Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


class Bernoulli(Route[Mask]):
    operator = "bernoulli_.float"
    is_exact = True

    def describe(self, mask: Tensor, p: float = 0.5, *, generator: Any = None) -> Mask | None:
        if mask.numel() < _FEWEST or not (mask.is_cpu and mask.layout is torch.strided and 0 < p < 1):
            return None
        on_cpu = generator is None or generator.device.type == "cpu"
        return Mask(mask.dtype) if on_cpu and mask.dtype in native.DTYPES and _is_dense(mask) else None

    def run(self, problem: Mask, mask: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor | None:
        return mask if masks.draw(mask, p, mask.new_ones(()), generator or torch.default_generator) else None

    def is_small(self, problem: Mask) -> bool:
        return False

    def representative(self, problem: Mask) -> Mask:
        return problem

    def sample(self, problem: Mask) -> tuple[Any, ...]:
        return (torch.empty(_FEWEST, dtype=problem.dtype, device="cpu"),)

    def usually_wins(self, problem: Mask) -> bool:
        return True


def _declines(model: nn.Module, policy: Policy) -> str | None:
    if policy.report.features["dropout"].status in ("pending", "applied"):
        return "`dropout` draws the masks"
    return probe.in_thread(masks.obstacle)


FUSION = Fusion(routes=(Bernoulli(),), declines=_declines)
