"""`gelu`: routes for `gelu` of the erf form and its backward."""

from typing import Any

import torch
from torch import Tensor

from hyperacc.guard.route import WORK_PER_VALUE, Route, is_dense_float32, randn
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native

#: Values: the fewest that repay a call, and those of a sample.
_MIN_VALUES, _SAMPLE_VALUES = 1 << 17, 1 << 18

_forward = native.Kernel("ha_gelu_forward")
_backward = native.Kernel("ha_gelu_backward")


class _Route(Route[int]):
    """A problem is the number of values."""

    def is_small(self, problem: int) -> bool:
        return problem < _MIN_VALUES

    def representative(self, problem: int) -> int:
        return _SAMPLE_VALUES

    def work(self, problem: int) -> int:
        return 2 * WORK_PER_VALUE * problem

    def usually_wins(self, problem: int) -> bool:
        return native.is_tuned()


class Forward(_Route):
    operator = "gelu"

    def describe(self, x: Tensor, approximate: str = "none") -> int | None:
        return x.numel() if approximate == "none" and is_dense_float32(x) else None

    def run(self, problem: int, x: Tensor, **_: Any) -> Tensor:
        _forward(x, y := torch.empty_like(x), problem)
        return y

    def sample(self, problem: int) -> tuple[object, ...]:
        return (2 * randn(problem),)


class Backward(_Route):
    operator = "gelu_backward"

    def describe(self, grad: Tensor, x: Tensor, approximate: str = "none") -> int | None:
        fits = (
            is_dense_float32(x)
            and is_dense_float32(grad)
            and (grad.shape, grad.stride()) == (x.shape, x.stride())
        )
        return x.numel() if approximate == "none" and fits else None

    def run(self, problem: int, grad: Tensor, x: Tensor, **_: Any) -> Tensor:
        _backward(grad, x, dx := torch.empty_like(x), problem)
        return dx

    def sample(self, problem: int) -> tuple[object, ...]:
        return randn(problem, seed=1), 2 * randn(problem)


def _is_erf_gelu(layer: torch.nn.Module) -> bool:
    is_torchs = isinstance(layer, torch.nn.GELU) and layer.approximate == "none"
    return is_torchs or type(layer).__name__ == "GELUActivation"


FUSION = Fusion(routes=(Forward(), Backward()), serves=_is_erf_gelu)
