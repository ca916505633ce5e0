"""Sparse4D's and SparseDrive's `deformable_aggregation_ext`, of both generations."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.perception import bilinear
from hyperacc.ops.perception.deform_agg import prepare
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding

_DIFFERENTIABLE = (0, 3, 4)


@dataclass(frozen=True)
class _Aggregation(TensorBinding):
    operators = ("deformable_aggregation",)
    has_backward = True
    widens = True

    def prepare(self, *tensors: Tensor) -> list[Tensor]:
        return prepare(*tensors)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        return module.deformable_aggregation_forward(*tensors)

    def upstream_gradients(self, module: ModuleType, grad: Tensor, *tensors: Tensor) -> Tensors:
        features, *others = (torch.zeros_like(tensors[i]) for i in _DIFFERENTIABLE)
        module.deformable_aggregation_backward(*tensors, grad, features, *others)
        return features, None, None, *others

    def sample(self, *tensors: Tensor) -> Tensors:
        features, shapes, starts, locations, weights = tensors
        every = max(1, weights.shape[1] // 64)
        locations, weights = locations[:1, ::every], weights[:1, ::every]
        for sizes in shapes.flip(-1).unbind(-2):
            locations = locations.masked_fill(bilinear.on_borders(locations, sizes), -1.0)
        return [t.contiguous() for t in (features[:1], shapes, starts, locations, weights)]


def _forward(dispatch: Dispatch, *tensors: Tensor) -> Tensor:
    return dispatch(_Aggregation(), *tensors)


def _backward(dispatch: Dispatch, *tensors: Tensor) -> None:
    found = dispatch.gradients(_Aggregation(), tensors[5], *tensors[:5])
    for buffer, index in zip(tensors[6:], _DIFFERENTIABLE, strict=True):
        buffer.add_(found[index])


EXTENSIONS = (
    Extension(
        ".deformable_aggregation_ext",
        {"deformable_aggregation_forward": _forward, "deformable_aggregation_backward": _backward},
    ),
)
