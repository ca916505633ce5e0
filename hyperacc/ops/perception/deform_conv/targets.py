"""Modulated deformable convolution in `mmcv._ext`."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.core.arguments import described
from hyperacc.ops.perception.deform_conv import prepare
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding


@dataclass(frozen=True)
class _Convolution(TensorBinding):
    """Its fields are the extension's keywords. Its tensors are input, offset, mask, weight and any bias."""

    operators = ("modulated_deform_conv2d",)
    has_backward = True

    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    deformable_group: int
    with_bias: bool

    def prepare(self, *tensors: Tensor) -> list[Any]:
        x, offset, mask, weight, *bias = tensors
        stride, padding = (self.stride_h, self.stride_w), (self.pad_h, self.pad_w)
        dilation = self.dilation_h, self.dilation_w
        prepared = prepare(x, offset, mask, weight, bias[0] if bias else None, stride, padding, dilation)
        groups = x.shape[1] // weight.shape[1], mask.shape[1] // weight.shape[2:].numel()
        if groups != (self.group, self.deformable_group):
            raise ValueError(
                f"the shapes give {groups[0]} groups and {groups[1]} deformable groups, not {self.group} and "
                f"{self.deformable_group}"
            )
        return prepared

    def cache_key(self, *tensors: Tensor) -> Hashable:
        return tuple(t.dtype for t in tensors), tensors[3].shape

    def check(self, *tensors: Tensor) -> None:
        self.prepare(*tensors)

    def _in_upstream_order(
        self, x: Tensor, offset: Tensor, mask: Tensor, *parameters: Tensor
    ) -> list[Tensor]:
        weight, bias = parameters if self.with_bias else (*parameters, x.new_empty(0))
        return [x, weight, bias, x.new_empty(0), offset, mask]

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        x, offset, _, weight, *_ = tensors
        output = x.new_empty(len(x), len(weight), *offset.shape[2:])
        arguments = *self._in_upstream_order(*tensors), output, x.new_empty(0)
        module.modulated_deform_conv_forward(*arguments, **asdict(self))
        return output

    def upstream_gradients(self, module: ModuleType, grad: Tensor, *tensors: Tensor) -> Tensors:
        found = [torch.zeros_like(t) for t in tensors]
        d_x, d_weight, d_bias, scratch, d_offset, d_mask = self._in_upstream_order(*found)
        arguments = *self._in_upstream_order(*tensors), scratch, d_x, d_weight, d_bias, d_offset, d_mask, grad
        module.modulated_deform_conv_backward(*arguments, **asdict(self))
        return found

    def sample(self, *tensors: Tensor) -> Tensors:
        """The top of the first image."""
        x, offset, mask, *parameters = tensors
        rows = min(offset.shape[2], 8)
        height = x.shape[2] - (offset.shape[2] - rows) * self.stride_h
        return [
            t.contiguous() for t in (x[:1, :, :height], offset[:1, :, :rows], mask[:1, :, :rows], *parameters)
        ]


def _forward(dispatch: Dispatch, *arguments: Any, **settings: Any) -> None:
    x, weight, bias, _, offset, mask, output, _, *rest = arguments
    binding = _Convolution(*rest, **settings)
    output.copy_(dispatch(binding, x, offset, mask, weight, *[bias] * binding.with_bias))


def _backward(dispatch: Dispatch, *arguments: Any, **settings: Any) -> None:
    x, weight, bias, _, offset, mask, _, d_x, d_weight, d_bias, d_offset, d_mask, grad, *rest = arguments
    binding = _Convolution(*rest, **settings)
    if grad.shape != (len(x), len(weight), *offset.shape[2:]):
        raise ValueError(f"this convolution cannot have given {described(grad)}")
    found = dispatch.gradients(binding, grad, x, offset, mask, weight, *[bias] * binding.with_bias)
    for buffer, gradient in zip((d_x, d_offset, d_mask, d_weight, d_bias), found, strict=False):
        buffer.add_(gradient)


EXTENSIONS = (
    Extension(
        "mmcv._ext", {"modulated_deform_conv_forward": _forward, "modulated_deform_conv_backward": _backward}
    ),
)
