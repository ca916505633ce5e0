"""Sparse 3-D convolution over pairs of active sites, with mmcv's layout of pairs and weights."""

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel, Struct, struct
from hyperacc.ops.core.arguments import described, explained, sent_to, widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors
from hyperacc.ops.perception.sparse_conv.pairs import sparse_conv_pairs

__all__ = ["sparse_conv", "sparse_conv_pairs"]


def check_pairs(features: Tensor, pairs: Tensor, counts: Tensor, rows: int, inverse: bool) -> None:
    room = pairs.shape[2]
    if ((counts < 0) | (counts > room)).any():
        raise IndexError(
            f"counts must be from 0 to {room}, which `pairs` has room for, got {counts.tolist()}"
        )
    used = torch.arange(room, device=pairs.device) < counts[:, None]
    for name, named, limit in (
        ("the features have", pairs[:, int(inverse)], len(features)),
        ("the result has", pairs[:, int(not inverse)], rows),
    ):
        if (outside := used & ((named < 0) | (named >= limit))).any():
            position, pair = outside.nonzero()[0].tolist()
            row = int(named[position, pair])
            raise IndexError(f"pair {pair} of position {position} names row {row}, but {name} {limit}")


def reference(
    features: Tensor, filters: Tensor, pairs: Tensor, counts: Tensor, rows: int, inverse: bool
) -> Tensor:
    """`filters` are [K, in, out]."""
    check_pairs(features, pairs, counts, rows, inverse)
    result = features.new_zeros(rows, filters.shape[2])
    with torch.autocast(features.device.type, enabled=False):
        for weight, both, count in zip(filters, pairs, counts.cpu(), strict=True):
            sources, targets = both[int(inverse), : int(count)], both[int(not inverse), : int(count)]
            result.index_add_(0, targets, features.index_select(0, sources) @ weight)
    return result


def allocate(features: Tensor, filters: Tensor, pairs: Tensor, counts: Tensor, rows: int, _: bool) -> Tensors:
    return (features.new_empty((rows, filters.shape[2])),)


_conv_kernel = Kernel("ha_sparse_conv")
_filters_kernel = Kernel("ha_sparse_conv_filters")
#: The filters' gradient is summed in parts, each over rows that stay in the last cache for all positions.
_PART_BYTES, _FEWEST_PARTS = 16 << 20, 4


def _sizes(pairs: Tensor, reversed_pairs: bool, source: Tensor, target: Tensor) -> Struct:
    return struct(len(pairs), pairs.shape[2], reversed_pairs, *source.shape, *target.shape)


def _cpu_forward(
    outputs: Tensors,
    features: Tensor,
    filters: Tensor,
    pairs: Tensor,
    counts: Tensor,
    rows: int,
    inverse: bool,
) -> None:
    features, filters, pairs, counts = (t.contiguous() for t in (features, filters, pairs, counts))
    sizes = _sizes(pairs, inverse, features, outputs[0])
    with explained(check_pairs, features, pairs, counts, rows, inverse):
        _conv_kernel(sizes, features, filters, False, pairs, counts, torch.empty_like(pairs), outputs[0])


def _cpu_backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    features: Tensor,
    filters: Tensor,
    pairs: Tensor,
    counts: Tensor,
    rows: int,
    inverse: bool,
) -> Grads:
    grad, features, filters, pairs, counts = (
        t.contiguous() for t in (grad, features, filters, pairs, counts)
    )
    d_features = d_filters = None
    with explained(check_pairs, features, pairs, counts, rows, inverse):
        if needs[0]:
            d_features, sizes = torch.empty_like(features), _sizes(pairs, not inverse, grad, features)
            _conv_kernel(sizes, grad, filters, True, pairs, counts, torch.empty_like(pairs), d_features)
        if needs[1]:
            count = max(_FEWEST_PARTS, (features.nbytes + grad.nbytes) // _PART_BYTES)
            parts, sizes = filters.new_empty((count, *filters.shape)), _sizes(pairs, inverse, features, grad)
            _filters_kernel(sizes, features, grad, pairs, counts, count, parts)
            d_filters = parts.sum(0)
    return d_features, d_filters, None, None


#: Binds csrc/perception/sparse_conv.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
operator = Operator(
    "sparse_conv", reference, allocate, cpu, dtypes=(torch.float32,), gathers=True, atomic=True, opaque=True
)


def prepare(
    features: Tensor, weight: Tensor, pairs: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The operator's tensors, with their shapes checked."""
    if features.dim() != 2 or not features.is_floating_point():
        raise ValueError(f"features must be floating-point [N, in], got {described(features)}")
    if weight.dim() < 3 or weight.shape[-2] != features.shape[1]:
        raise ValueError(f"weight must be [*kernel, {features.shape[1]}, out], got {described(weight)}")
    filters, features = weight.flatten(0, -3), widened(features)
    positions = len(filters)
    if (pairs.shape[:-1], counts.shape) != ((positions, 2), (positions,)) or not (
        pairs.dtype == counts.dtype == torch.int32
    ):
        raise ValueError(
            f"a weight of {list(weight.shape)} needs int32 pairs [{positions}, 2, P] and counts "
            f"[{positions}], got {described(pairs)} and {described(counts)}"
        )
    pairs, counts = (sent_to(t, features.device) for t in (pairs, counts))
    return features, filters.to(features.dtype), pairs, counts


def sparse_conv(
    features: Tensor, weight: Tensor, pairs: Tensor, counts: Tensor, rows: int, inverse: bool = False
) -> Tensor:
    """Sparse 3-D convolution, over the active sites (occupied voxels) only.

    - `features`: `[N, C_in]`, one row for each active site.
    - `weight`: `[*kernel_size, C_in, C_out]`.
    - `pairs`, `counts`: the fields of that name in the result of `sparse_conv_pairs`.
    - `rows`: the number of output sites, which is `len(indices)` of that result.
    - `inverse`: use the pairs backwards, as an inverse convolution does. `features` then belong to the
      result's `indices`, and `rows` is the number of sites that `sparse_conv_pairs` was given.

    Returns `[rows, C_out]`, summed in at least float32. A pair that names a missing row raises IndexError.
    """
    return operator(*prepare(features, weight, pairs, counts), rows, inverse).to(features.dtype)
