"""Sample calls of the spherical harmonics."""

from hyperacc.ops.core.samples import Maker, Sample


def _call(make: Maker, count: int, stored: int, degree: int) -> tuple[object, ...]:
    return make(count, stored, 3), make(count, 3), make(3, grad=False), make.integers(5, count) > 0, degree


SAMPLES = (
    Sample("degree-3", lambda make: _call(make, 37, 16, 3)),
    Sample("spare-coefficients", lambda make: _call(make, 9, 25, 1)),
    Sample("empty", lambda make: _call(make, 0, 16, 3)),
)
