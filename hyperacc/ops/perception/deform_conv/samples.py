"""Sample calls of modulated deformable convolution."""

from typing import Any

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.samples import Case, Maker, Sample, mmcv


def arguments(
    make: Maker,
    image: tuple[int, ...],
    weight: tuple[int, ...],
    offset_groups: int = 1,
    settings: tuple[list[int], ...] = ([1, 1], [1, 1], [1, 1]),
    spread: float = 2,
) -> tuple[Any, ...]:
    """`image` and `weight` are shapes, and `settings` are stride, padding and dilation."""
    axes = zip(image[2:], weight[2:], *settings, strict=True)
    size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
    taps = offset_groups * weight[2] * weight[3]
    # In 64ths of a pixel, so that no precision rounds a sample onto another side of one.
    offset = (64 * make.uniform(-spread, spread, image[0], 2 * taps, *size, grad=False)).round() / 64
    mask = make.uniform(0, 1, image[0], taps, *size)
    return make(*image), offset.requires_grad_(), mask, make(*weight), make(weight[0]), *settings


SAMPLES = (
    Sample("shifted", lambda make: arguments(make, (2, 4, 5, 6), (3, 4, 3, 3))),
    Sample("as initialised", lambda make: arguments(make, (1, 2, 3, 4), (2, 2, 3, 3), spread=0)),
    Sample("groups", lambda make: arguments(make, (2, 6, 7, 5), (4, 3, 2, 3), 3, ([2, 1], [0, 2], [1, 2]))),
    Sample("empty", lambda make: arguments(make, (0, 2, 3, 3), (2, 2, 3, 3))),
)


def deform_conv(make: Maker, scale: int = 1) -> Case:
    """One camera in the third stage of BEVFormer's ResNet: 256 channels of 58 x 100 pixels."""

    def convolve(*tensors: Any) -> Any:
        return ops.modulated_deform_conv2d(*tensors, padding=1)  # type: ignore[misc]

    inputs = arguments(make, (scale, 256, 58, 100), (256, 256, 3, 3))[:5]
    peers = mmcv("modulated_deform_conv2d", 1, 1, on_cpu=True)
    return Case(inputs, use_backend(REFERENCE)(convolve), convolve, 0, peers, compiles=False)


BENCHMARKS = {"deform_conv": deform_conv}
