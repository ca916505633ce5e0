"""BatchNorm in plain PyTorch: as one formula, and as the steps between which ranks talk."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyperacc.ops.core.arguments import widened

#: The rows of `stats`, which is [4, channels]. The variance is the unbiased one.
VARIANCE, MEAN, RSTD, COUNT = range(4)


def values_per_channel(x: Tensor) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def _total(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def _along(x: Tensor, per_channel: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (x.dim() - 2))


def _scaled(centred: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = centred * _along(centred, rstd if weight is None else rstd * weight)
    return y if bias is None else y + _along(y, bias)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    average: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`average` turns this rank's sums into means over all ranks."""
    average = average or (lambda sums: sums / max(1, values_per_channel(x)))
    wide = widened(x)
    centred = wide - _along(x, average(_total(wide)))
    return _scaled(centred, torch.rsqrt(average(_total(centred.square())) + eps), weight, bias).to(x.dtype)


def allocate(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((4, x.shape[1]), dtype=torch.float32)


def _stats(mean: Tensor, spread: Tensor, count: Tensor, eps: float) -> Tensor:
    rstd = torch.rsqrt(spread / count.clamp(min=1) + eps)
    return torch.stack([spread / (count - 1).clamp(min=1), mean, rstd, count.expand_as(mean)])


class Steps:
    """Kernels override the steps. For them `x` is contiguous or channels_last, and `grad` is like it."""

    def moments(self, x: Tensor, eps: float) -> Tensor:
        wide, count = widened(x), values_per_channel(x)
        mean = _total(wide) / max(1, count)
        return _stats(mean, _total((wide - _along(x, mean)).square()), mean.new_full((1,), count), eps)

    def merge(self, messages: Tensor, eps: float) -> Tensor:
        """The `stats` of the joined batch, from a row of mean, rstd and one count for each rank."""
        channels = messages.shape[1] // 2
        means, rstds, counts = messages.split([channels, channels, 1], 1)
        count = counts.sum(0)
        mean = (means * (counts / count.clamp(min=1))).sum(0)
        spreads = (rstds.pow(-2) - eps).clamp(min=0) + (means - mean).square()
        return _stats(mean, torch.where(counts > 0, spreads * counts, 0).sum(0), count, eps)

    def normalize(self, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return _scaled(x - _along(x, stats[MEAN]), stats[RSTD], weight, bias).to(x.dtype)

    def sums(self, grad: Tensor, x: Tensor, stats: Tensor) -> Tensor:
        """[2, channels]: the sums of `grad` and of `grad * (x - mean)`."""
        return torch.stack([_total(widened(grad)), _total(grad * (x - _along(x, stats[MEAN])))])

    def input_grad(
        self, grad: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, sums: Tensor
    ) -> Tensor:
        means = sums / stats[COUNT]
        along_x = (x - _along(x, stats[MEAN])) * _along(x, means[1] * stats[RSTD].square())
        return _scaled(grad - _along(x, means[0]) - along_x, stats[RSTD], weight, None).to(x.dtype)

    def forward(
        self, outputs: Sequence[Tensor], x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> None:
        x = dense(x)
        outputs[1].copy_(self.moments(x, eps))
        outputs[0].copy_(self.normalize(x, outputs[1], weight, bias))

    def backward(
        self,
        grad: Tensor,
        stash: Sequence[Tensor],
        needs: Sequence[bool],
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> tuple[Tensor | None, ...]:
        x, stats = dense(x), stash[0].contiguous()
        grad = laid_out_like(x, grad)
        sums = self.sums(grad, x, stats)
        dx = self.input_grad(grad, x, stats, weight, sums).contiguous() if needs[0] else None
        return dx, *parameter_grads(sums, stats, weight, bias)


def parameter_grads(
    sums: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    return (
        None if weight is None else (sums[1] * stats[RSTD]).to(weight.dtype),
        None if bias is None else sums[0].to(bias.dtype, copy=True),
    )


def memory_format(x: Tensor) -> torch.memory_format:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    return last if last is not None and x.is_contiguous(memory_format=last) else torch.contiguous_format


def dense(x: Tensor) -> Tensor:
    return laid_out_like(x, x)


def laid_out_like(x: Tensor, other: Tensor) -> Tensor:
    return other.contiguous(memory_format=memory_format(x))


def extents(x: Tensor) -> tuple[int, int, int]:
    """A dense tensor's memory as [outer, channels, inner]."""
    channels, count = x.shape[1], values_per_channel(x)
    return (len(x), channels, count // len(x)) if x.is_contiguous() else (count, channels, 1)


STEPS = Steps()
