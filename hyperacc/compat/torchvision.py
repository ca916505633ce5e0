"""torchvision's private names."""

from torch import Tensor

from hyperacc.compat import Private

# Through this module, because importing it registers the operator.
_DEFORM_CONV_BACKWARD = Private(
    "torchvision.ops.deform_conv", "torch.ops.torchvision._deform_conv2d_backward"
)


def deform_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> tuple[Tensor, ...]:
    """The gradient of each tensor, without a second forward pass.

    The settings are stride, padding and dilation along both axes, and the weight's and the offset's groups.
    """
    return _DEFORM_CONV_BACKWARD.require()(grad, x, weight, offset, mask, bias, *settings, True)
