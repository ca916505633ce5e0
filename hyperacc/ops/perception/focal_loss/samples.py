"""Sample calls of the focal losses."""

import torch.nn.functional as F
from torch import Tensor

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample, mmcv

SAMPLES = (
    Sample("sigmoid", lambda make: (make(32, 80), make.integers(81, 32), None, 2.0, 0.25, False)),
    Sample("soft", lambda make: (make(1, 37), make.uniform(0, 1, 1, 37, grad=False), None, 1.5, -1.0, False)),
    Sample(
        "softmax",
        lambda make: (make(70, 18), make.integers(19, 70) - 1, make(18, grad=False), 2.0, 0.25, True),
    ),
    Sample("wide", lambda make: (make(3, 1100), make.integers(1100, 3), None, 0.5, 1.0, True)),
    Sample("empty", lambda make: (make(0, 5), make.integers(5, 0), None, 2.0, 0.25, True)),
)


def softmax_focal_loss(make: Maker, scale: int = 1) -> Case:
    def eager(logits: Tensor, target: Tensor) -> Tensor:
        entropy = F.cross_entropy(logits, target, reduction="none")
        return (0.25 * (1 - (-entropy).exp()) ** 2 * entropy).mean()

    inputs = make(200_000 * scale, 18), make.integers(18, 200_000 * scale)
    return Case(inputs, eager, ops.softmax_focal_loss, 3 * inputs[0].nbytes, mmcv("softmax_focal_loss"))


def sigmoid_focal_loss(make: Maker, scale: int = 1) -> Case:
    import torchvision

    def eager(logits: Tensor, target: Tensor) -> Tensor:
        wanted = F.one_hot(target, 18).to(logits.dtype)
        return torchvision.ops.sigmoid_focal_loss(logits, wanted, reduction="sum") / len(logits)

    inputs = make(200_000 * scale, 18), make.integers(18, 200_000 * scale)
    return Case(inputs, eager, ops.sigmoid_focal_loss, 3 * inputs[0].nbytes, mmcv("sigmoid_focal_loss"))


BENCHMARKS = {"softmax_focal_loss": softmax_focal_loss, "sigmoid_focal_loss": sigmoid_focal_loss}
