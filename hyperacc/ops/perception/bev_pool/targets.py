"""BEVFusion's `bev_pool_ext`."""

from collections.abc import Hashable
from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.core.arguments import described
from hyperacc.ops.perception.bev_pool import locate, prepare
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding


@dataclass(frozen=True)
class _Pool(TensorBinding):
    operators = ("bev_pool",)
    has_backward = True
    sample_rows = 2048  # of the intervals

    shape: tuple[int, ...]

    def prepare(self, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        x, coords, lengths, starts = tensors
        return prepare(x, coords, lengths, starts, self.shape)

    def cache_key(self, *tensors: Tensor) -> Hashable:
        return tensors[0].dtype, tensors[0].shape[1:]

    def check(self, *tensors: Tensor) -> None:
        locate(*self.prepare(*tensors)[1:])

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        return module.bev_pool_forward(*tensors, *self.shape)

    def upstream_gradients(self, module: ModuleType, grad: Tensor, *tensors: Tensor) -> Tensors:
        return module.bev_pool_backward(grad, *tensors[1:], *self.shape), None, None, None

    def sample(self, *tensors: Tensor) -> Tensors:
        x, coords, lengths, starts = tensors
        lengths, starts = lengths[: self.sample_rows], starts[: self.sample_rows]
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
