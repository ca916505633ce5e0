"""Sample calls of the fused output layer."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample, liger


def _sample(name: str, rows: int, classes: int, smoothing: float, wanted: list[bool]) -> Sample:
    def arguments(make: Maker) -> tuple[object, ...]:
        x = (make(rows, 16, grad=False) / 4).requires_grad_(wanted[0])
        bias = make(classes) if wanted[2] else None
        return (
            x,
            make(classes, 16, grad=wanted[1]),
            bias,
            make.integers(classes, rows),
            3,
            smoothing,
            True,
            wanted,
        )

    return Sample(name, arguments)


SAMPLES = (
    _sample("head", 6, 1024, 0.0, [True, True, False]),
    _sample("two-chunks", 261, 11, 0.1, [True, True, True]),
    _sample("frozen-head", 5, 33, 0.0, [True, False, False]),
    Sample(
        "recomputed",
        lambda make: (make(5, 4), make(9, 4), make(9), make.integers(9, 5), 3, 0.0, True, [False] * 3),
    ),
    _sample("empty", 0, 8, 0.0, [True, True, False]),
)


def linear_cross_entropy(make: Maker, scale: int = 1) -> Case:
    weight = (make(32000, 384, grad=False) / 20).requires_grad_()
    return Case(
        (make(1024 * scale, 384), weight, make.integers(32000, 1024 * scale)),
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
        ops.linear_cross_entropy,
        0,
        liger("fused_linear_cross_entropy"),
    )


def torch_linear_cross_entropy(make: Maker, scale: int = 1) -> Case:
    """The eager side is torch's own chunked version."""
    options = torch.nn.LinearCrossEntropyOptions()
    case = linear_cross_entropy(make, scale)
    return replace(case, eager=lambda *t: F.linear_cross_entropy(*t, options=options))


BENCHMARKS = {"linear_cross_entropy": linear_cross_entropy}
if hasattr(torch.nn, "LinearCrossEntropyOptions"):
    BENCHMARKS["torch_linear_cross_entropy"] = torch_linear_cross_entropy
