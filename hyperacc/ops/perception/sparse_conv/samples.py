"""Sample calls of sparse convolution."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.arguments import PerAxis
from hyperacc.ops.core.samples import Case, Maker, Sample
from hyperacc.ops.perception.sparse_conv.pairs import SitePairs
from hyperacc.ops.perception.voxel.samples import BEVFUSION, lidar_sweep


def sites(make: Maker, count: int, shape: tuple[int, ...]) -> Tensor:
    """Distinct sites in no order. `shape` begins with the batch."""
    keys = torch.randperm(torch.Size(shape).numel(), generator=make.generator, device="cpu")[:count]
    return torch.stack(torch.unravel_index(keys, shape), 1).to(make.device, torch.int32)


def _arguments(
    make: Maker, count: int, channels: tuple[int, int], inverse: bool = False, **settings: Any
) -> tuple[Any, ...]:
    with use_backend(REFERENCE):
        found = ops.sparse_conv_pairs(sites(make, count, (2, 3, 4, 5)), (3, 4, 5), **settings)
    inputs, rows = (len(found.indices), count) if inverse else (count, len(found.indices))
    return (
        make(inputs, channels[0]),
        make(len(found.pairs), *channels),
        found.pairs,
        found.counts,
        rows,
        inverse,
    )


SAMPLES = (
    Sample(
        "submanifold", lambda make: _arguments(make, 40, (64, 32), kernel_size=(1, 1, 3), submanifold=True)
    ),
    Sample("inverse", lambda make: _arguments(make, 9, (5, 19), True, kernel_size=(2, 1, 2), stride=2)),
    Sample("empty", lambda make: _arguments(make, 0, (4, 4), kernel_size=1)),
)


class _GatherMultiplyScatter(torch.autograd.Function):
    """The usual algorithm. Autograd's own backward would be slower: it allocates all rows per position."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, filters: Tensor, found: SitePairs) -> Tensor:
        ctx.save_for_backward(features, filters)
        ctx.pairs = [both[:, :n].long() for both, n in zip(found.pairs, found.counts.tolist(), strict=True)]
        result = features.new_zeros(len(found.indices), filters.shape[2])
        for weight, (sources, targets) in zip(filters, ctx.pairs, strict=True):
            result.index_add_(0, targets, features.index_select(0, sources) @ weight)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        features, filters = ctx.saved_tensors
        d_features, d_filters = torch.zeros_like(features), []
        for weight, (sources, targets) in zip(filters, ctx.pairs, strict=True):
            gathered = grad.index_select(0, targets)
            d_features.index_add_(0, sources, gathered @ weight.T)
            d_filters.append(features.index_select(0, sources).T @ gathered)
        return d_features, torch.stack(d_filters), None


_SHAPE: tuple[int, ...] = (41, 1440, 1440)
#: The sparse encoder of CenterPoint and BEVFusion: each stage's channels, and the padding that leads to it.
_STAGES: tuple[tuple[int, PerAxis], ...] = ((16, 0), (32, 1), (64, 1), (128, (0, 1, 1)))


def _voxels(make: Maker, scale: int) -> Tensor:
    """A batch of `scale` sweeps with 120,000 voxels each."""
    sweeps = [
        ops.voxelization(lidar_sweep(make, 300_000, 3), *BEVFUSION, 10, 120_000)[1] for _ in range(scale)
    ]
    return torch.cat([torch.nn.functional.pad(cells, (1, 0), value=i) for i, cells in enumerate(sweeps)])


def _stage(number: int) -> Callable[..., Case]:
    def case(make: Maker, scale: int = 1) -> Case:
        indices, shape, channels = _voxels(make, scale), _SHAPE, _STAGES[number][0]
        for _, padding in _STAGES[1 : number + 1]:
            indices, _, _, shape = ops.sparse_conv_pairs(indices, shape, 3, 2, padding)
        found = ops.sparse_conv_pairs(indices, shape, submanifold=True)
        return Case(
            (make(len(indices), channels), make(27, channels, channels)),
            lambda *tensors: _GatherMultiplyScatter.apply(*tensors, found),
            lambda x, weight: ops.sparse_conv(x, weight, found.pairs, found.counts, len(indices)),
            0,
            compiles=False,
        )

    return case


def sparse_pairs(make: Maker, scale: int = 1) -> Case:
    """The pairs of the encoder's first submanifold and first strided convolution."""

    def both(indices: Tensor) -> tuple[Tensor, Tensor]:
        strided = ops.sparse_conv_pairs(indices, _SHAPE, 3, 2, 1)
        return ops.sparse_conv_pairs(indices, _SHAPE, submanifold=True).pairs, strided.pairs

    return Case([_voxels(make, scale)], use_backend(REFERENCE)(both), both, 0, compiles=False)


BENCHMARKS = {f"sparse_conv_{channels}": _stage(number) for number, (channels, _) in enumerate(_STAGES)}
BENCHMARKS["sparse_pairs"] = sparse_pairs
