"""BEVFusion's `bev_pool_ext`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.core.arguments import described
from hyperacc.ops.perception.bev_pool import bev_pool, locate, operator, prepare, reference
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding

_SAMPLE_INTERVALS = 2048


@dataclass(frozen=True)
class _Pool(TensorBinding):
    operators = ("bev_pool",)
    has_backward = True

    shape: tuple[int, ...]

    def _prepare(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        x, coords, lengths, starts = tensors
        return prepare(x, coords, lengths, starts, self.shape)

    def cache_key(self, *tensors: Tensor) -> Hashable:
        return tensors[0].dtype, tensors[0].shape[1:]

    def check(self, *tensors: Tensor) -> None:
        locate(*self._prepare(tensors)[1:])

    def reference(self, *tensors: Tensor) -> Output:
        return reference(*self._prepare(tensors)).to(tensors[0].dtype)

    def fused(self, _: object, *tensors: Tensor) -> Output:
        x, coords, lengths, starts = tensors
        return bev_pool(x, coords, lengths, starts, self.shape)

    def gradients(self, grad: Tensor, *tensors: Tensor) -> Tensors:
        x, *rest = self._prepare(tensors)
        return operator.gradients(grad.to(x.dtype), x, *rest)[0].to(grad.dtype), None, None, None

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        return module.bev_pool_forward(*tensors, *self.shape)

    def upstream_gradients(self, module: ModuleType, grad: Tensor, *tensors: Tensor) -> Tensors:
        return module.bev_pool_backward(grad, *tensors[1:], *self.shape), None, None, None

    def sample(self, *tensors: Tensor) -> Tensors:
        x, coords, lengths, starts = tensors
        lengths, starts = lengths[:_SAMPLE_INTERVALS], starts[:_SAMPLE_INTERVALS]
        rows = int((starts + lengths).max())
        return x[:rows].contiguous(), coords[:rows], lengths, starts


def _forward(
    dispatch: Dispatch, x: Tensor, coords: Tensor, lengths: Tensor, starts: Tensor, *shape: int
) -> Tensor:
    return dispatch(_Pool(tuple(map(int, shape))), x, coords, lengths, starts)


def _backward(
    dispatch: Dispatch, grad: Tensor, coords: Tensor, lengths: Tensor, starts: Tensor, *shape: int
) -> Tensor:
    binding = _Pool(tuple(map(int, shape)))
    if grad.shape[:-1] != binding.shape:
        raise ValueError(f"a grid of {list(binding.shape)} cannot have the gradient {described(grad)}")
    x = grad.new_zeros(()).expand(len(coords), grad.shape[-1])  # only its shape counts
    return dispatch.gradients(binding, grad, x, coords, lengths, starts)[0]


EXTENSIONS = (Extension(".bev_pool_ext", {"bev_pool_forward": _forward, "bev_pool_backward": _backward}),)
