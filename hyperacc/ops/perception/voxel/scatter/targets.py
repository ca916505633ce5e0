"""Dynamic scatter in `mmcv._ext` and in `voxel_layer`."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.perception.extension import Binding, Dispatch, Extension
from hyperacc.ops.perception.voxel import scatter
from hyperacc.ops.perception.voxel.scatter import reference


@dataclass(frozen=True)
class _Reduce(Binding[Unpack[tuple[Tensor, ...]]]):
    operators = ("dynamic_scatter",)
    constant = (0,)

    reduce_type: str

    def reference(self, *tensors: Tensor) -> Output:
        return scatter.scatter(tensors[0], tensors[1], self.reduce_type, reference.forward)

    def fused(self, _: object, *tensors: Tensor) -> Output:
        return scatter.scatter(tensors[0], tensors[1], self.reduce_type, scatter.operator)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        return module.dynamic_point_to_voxel_forward(*tensors, self.reduce_type)

    def sample(self, *tensors: Tensor) -> Tensors:
        return [t[:8192] for t in tensors]


@dataclass(frozen=True)
class _Spread(Binding[Unpack[tuple[Tensor, ...]]]):
    """Backward, which is given the map and not the coordinates, and so is guarded by itself."""

    operators = ("dynamic_scatter",)
    constant = (0, 1, 2)

    reduce_type: str

    def _arguments(self, grad: Tensor, feats: Tensor, _: Tensor, voxel: Tensor, counts: Tensor) -> list[Any]:
        if voxel.shape != feats.shape[:1] or grad.shape != (counts.numel(), feats.shape[-1]):
            shapes = ", ".join(str(list(t.shape)) for t in (grad, feats, voxel, counts))
            raise ValueError(
                f"expected a gradient [M, C], feats [N, C], a map [N] and counts [M], got {shapes}"
            )
        return [
            *map(scatter.widened, (grad, feats)),
            voxel.int(),
            counts.int(),
            scatter.mode_of(self.reduce_type),
        ]

    def reference(self, *tensors: Tensor) -> Output:
        grad, feats, *rest = self._arguments(*tensors)
        with torch.enable_grad():
            feats = feats.detach().requires_grad_()
            return torch.autograd.grad(reference.forward(feats, *rest), feats, grad)[0].to(tensors[1].dtype)

    def fused(self, _: object, *tensors: Tensor) -> Output:
        return scatter.operator.gradients(*self._arguments(*tensors))[0].to(tensors[1].dtype)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        module.dynamic_point_to_voxel_backward(
            result := torch.zeros_like(tensors[1]), *tensors, self.reduce_type
        )
        return result

    def sample(self, *tensors: Tensor) -> Tensors:
        return [t[:, :8].contiguous() if t.dim() == 2 else t for t in tensors]


def _forward(dispatch: Dispatch, feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    return list(dispatch(_Reduce(reduce_type), feats, coors))


def _backward(
    dispatch: Dispatch,
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: str,
) -> None:
    grad_feats.copy_(
        dispatch(_Spread(reduce_type), grad_reduced_feats, feats, reduced_feats, coors_idx, reduce_count)
    )


EXTENSIONS = tuple(
    Extension(
        module, {"dynamic_point_to_voxel_forward": _forward, "dynamic_point_to_voxel_backward": _backward}
    )
    for module in ("mmcv._ext", ".voxel_layer")
)
