"""Sparse convolution in `mmcv._ext`, and in the `sparse_conv_ext` of mmdet3d before 1.0."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.core.arguments import described
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding, UseOriginal
from hyperacc.ops.perception.sparse_conv import check_pairs, prepare
from hyperacc.ops.perception.sparse_conv.pairs import Geometry, check_sites, find_pairs
from hyperacc.options.table import MMCV


def _suffix(filters: Tensor) -> str:
    """mmdet3d has a function for each dtype."""
    return "half" if filters.dtype == torch.float16 else "fp32"


@dataclass(frozen=True)
class _Pairs(TensorBinding):
    operators = ("sparse_conv",)
    is_repeatable = False

    geometry: Geometry = field(compare=False)
    batch_size: int = field(compare=False)
    #: The extension's own arguments, after the batch size.
    arguments: tuple[Any, ...] = field(compare=False)

    def cache_key(self, *tensors: Tensor) -> Hashable:
        """All but the shapes, which may change with each batch."""
        return tensors[0].dtype, repr(self.arguments[2:])

    def check(self, *tensors: Tensor) -> None:
        check_sites(tensors[0], self.geometry, self.batch_size)

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        return find_pairs(tensors[0], self.geometry, self.batch_size, by_reference=by_reference)[:3]

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        name = "get_indice_pairs_3d_forward" if module.__name__ == MMCV else "get_indice_pairs_3d"
        return getattr(module, name)(tensors[0], self.batch_size, *self.arguments)

    def comparable(self, result: Any, *tensors: Tensor) -> Output:
        """mmcv lists a position's pairs in the order in which its threads find them."""
        indices, pairs, counts = result
        order = pairs[:, :1].argsort(dim=2, stable=True).expand_as(pairs)
        return indices, pairs.gather(2, order), counts


def _get_pairs(dispatch: Dispatch, indices: Tensor, batch_size: int, *arguments: Any) -> list[Tensor]:
    out_shape, shape, kernel, stride, padding, dilation, _, submanifold, transposed = arguments
    geometry = Geometry.of(
        shape, kernel, stride, padding, dilation, bool(submanifold), bool(transposed), out_shape
    )
    if submanifold and max(dilation) > 1 and not dispatch.is_supplied:
        raise UseOriginal  # mmcv does not centre such a filter, and a model may have learnt that
    return list(dispatch(_Pairs(geometry, int(batch_size), arguments), indices))


@dataclass(frozen=True)
class _Convolution(TensorBinding):
    operators = ("sparse_conv",)
    has_backward = True

    inverse: bool
    submanifold: bool
    rows: int = field(compare=False)

    def prepare(self, *tensors: Tensor) -> Sequence[Any]:
        """For a submanifold, mmcv pairs each row with itself at the position that has the most pairs.

        Only repeated sites, or pairs from a filter that is not centred, make that any different.
        """
        features, weight, pairs, counts = tensors
        if self.submanifold and pairs.shape[1:] == (2, self.rows) and counts.shape == pairs.shape[:1]:
            centre = int(counts.argmax())
            if counts[centre] < self.rows or not torch.equal(*pairs[centre]):
                self.check(*tensors)
                pairs, counts = pairs.clone(), counts.clone()
                pairs[centre], counts[centre] = torch.arange(self.rows, device=pairs.device), self.rows
        return *prepare(features, weight, pairs, counts), self.rows, self.inverse

    def cache_key(self, *tensors: Tensor) -> Hashable:
        return tensors[0].dtype, tensors[1].dtype, tensors[1].shape

    def check(self, *tensors: Tensor) -> None:
        features, _, pairs, counts = prepare(*tensors)
        check_pairs(features, pairs, counts, self.rows, self.inverse)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        name = "indice_conv_" + ("forward" if module.__name__ == MMCV else _suffix(tensors[1]))
        return getattr(module, name)(*tensors, self.rows, int(self.inverse), int(self.submanifold))

    def upstream_gradients(self, module: ModuleType, grad: Tensor, *tensors: Tensor) -> Tensors:
        flags = int(self.inverse), int(self.submanifold)
        name = "indice_conv_backward" + ("" if module.__name__ == MMCV else f"_{_suffix(tensors[1])}")
        return *getattr(module, name)(*tensors[:2], grad, *tensors[2:], *flags), None, None

    def sample(self, *tensors: Tensor) -> Tensors:
        """All rows, since a pair may name any, but few pairs. The fullest position has to stay so."""
        *others, counts = tensors
        return *others, torch.where(counts == counts.max(), counts, counts.clamp(max=4096))

    def timing_sample(self, elements: int, /, *tensors: Tensor) -> Tensors:
        return tensors


def _paired_part(filters: Tensor, pairs: Tensor) -> Tensor:
    """The positions of the weight that mmcv uses: the first ones, as many as have pairs.

    A layer reuses the pairs of an earlier one with its `indice_key`, even if that had a smaller kernel.
    """
    if filters.dim() < 3 or pairs.dim() != 3 or filters.shape[:-2].numel() <= len(pairs):
        return filters
    return filters.flatten(0, -3)[: len(pairs)]


def _forward(
    dispatch: Dispatch,
    features: Tensor,
    filters: Tensor,
    pairs: Tensor,
    counts: Tensor,
    rows: int,
    inverse: int,
    submanifold: int,
) -> Tensor:
    binding = _Convolution(bool(inverse), bool(submanifold), int(rows))
    return dispatch(binding, features, _paired_part(filters, pairs), pairs, counts)


def _backward(
    dispatch: Dispatch,
    features: Tensor,
    filters: Tensor,
    grad: Tensor,
    pairs: Tensor,
    counts: Tensor,
    inverse: int,
    submanifold: int,
) -> list[Tensor]:
    if grad.dim() != 2 or grad.shape[1:] != filters.shape[-1:]:
        raise ValueError(f"filters of {list(filters.shape)} cannot have given {described(grad)}")
    binding = _Convolution(bool(inverse), bool(submanifold), len(grad))
    used = _paired_part(filters, pairs)
    d_features, d_used, *_ = dispatch.gradients(binding, grad, features, used, pairs, counts)
    if used is filters:
        return [d_features, d_used]
    d_filters = filters.new_zeros(filters.shape)
    _paired_part(d_filters, pairs).copy_(d_used)
    return [d_features, d_filters]


EXTENSIONS = (
    Extension(
        MMCV,
        {
            "get_indice_pairs_3d_forward": _get_pairs,
            "indice_conv_forward": _forward,
            "indice_conv_backward": _backward,
        },
    ),
    Extension(
        "mmdet3d.ops.spconv.sparse_conv_ext",
        {
            "get_indice_pairs_3d": _get_pairs,
            "indice_conv_fp32": _forward,
            "indice_conv_half": _forward,
            "indice_conv_backward_fp32": _backward,
            "indice_conv_backward_half": _backward,
        },
    ),
)
