"""Sample calls of the fused output layer."""

from typing import Any

from hyperacc.ops.core.samples import Maker, Sample


def _sample(name: str, rows: int, classes: int, smoothing: float, wanted: list[bool]) -> Sample:
    def arguments(make: Maker) -> tuple[Any, ...]:
        x = (make(rows, 16, grad=False) / 4).requires_grad_(wanted[0])
        bias = make(classes) if wanted[2] else None
        return x, make(classes, 16, grad=wanted[1]), bias, make.integers(classes, rows), 3, smoothing, wanted

    return Sample(name, arguments)


SAMPLES = (
    _sample("head", 6, 1024, 0.0, [True, True, False]),
    _sample("two-chunks", 261, 11, 0.1, [True, True, True]),
    _sample("frozen-head", 5, 33, 0.0, [True, False, False]),
    Sample(
        "recomputed", lambda make: (make(5, 4), make(9, 4), make(9), make.integers(9, 5), 3, 0.0, [False] * 3)
    ),
    _sample("empty", 0, 8, 0.0, [True, True, False]),
)
