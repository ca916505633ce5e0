"""`bernoulli`: a route for `Tensor.bernoulli_`, which draws the masks of every dropout on CPU."""

import torch
from torch import Generator, Tensor, dtype, nn

from hyperacc.guard import Policy, probe
from hyperacc.guard.route import Route
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native
from hyperacc.hardware.devices import adapter
from hyperacc.ops.layers.bernoulli import masks

#: With fewer values, fetching the generator's state costs more than torch's draws.
_MIN_VALUES = 1 << 13


class Bernoulli(Route[dtype]):
    operator = "bernoulli_.float"
    is_exact = True

    def describe(self, mask: Tensor, p: float = 0.5, *, generator: Generator | None = None) -> dtype | None:
        if mask.numel() < _MIN_VALUES or not (mask.is_cpu and mask.layout is torch.strided and 0 < p < 1):
            return None
        on_host = generator is None or adapter(generator.device).is_host
        is_dense = torch.ops.aten.is_non_overlapping_and_dense(mask)
        return mask.dtype if on_host and mask.dtype in native.DTYPES and is_dense else None

    def run(
        self, problem: dtype, mask: Tensor, p: float = 0.5, *, generator: Generator | None = None
    ) -> Tensor | None:
        return mask if masks.draw(mask, p, mask.new_ones(()), generator or torch.default_generator) else None


def _declines(model: nn.Module, policy: Policy) -> str | None:
    if policy.options.is_on("dropout"):
        return "`dropout` draws the masks"
    return probe.in_thread(masks.obstacle)


FUSION = Fusion(routes=(Bernoulli(),), declines=_declines, serves=lambda layer: isinstance(layer, nn.Dropout))
