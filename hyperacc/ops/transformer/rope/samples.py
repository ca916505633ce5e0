"""Sample calls of the rotation."""

from typing import Any

from hyperacc.ops.core.samples import Maker, Sample


def _sample(name: str, x: tuple[int, ...], table: tuple[int, ...], interleaved: bool) -> Sample:
    def arguments(make: Maker) -> tuple[Any, ...]:
        return make(*x), make(*table, grad=False), make(*table, grad=False), interleaved

    return Sample(name, arguments)


SAMPLES = (
    _sample("llama", (2, 4, 9, 128), (1, 1, 9, 128), False),
    _sample("one-head", (2, 1, 70, 256), (2, 1, 70, 256), False),
    _sample("partial", (2, 5, 3, 81), (2, 5, 1, 20), False),
    _sample("interleaved", (2, 3, 5, 64), (2, 1, 5, 64), True),
    _sample("interleaved-partial", (7, 3, 45), (7, 1, 22), True),
    _sample("empty", (2, 3, 0, 8), (1, 1, 0, 8), False),
)
