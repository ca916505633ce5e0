"""`matmul`: routes for `mm`, `addmm` and `bmm`, and so for every Linear layer and its gradients.

torch sends float32 GEMMs to MKL, which on AMD CPUs is behind our own kernel and often oneDNN. On
CPUs without 16-bit instructions it multiplies bfloat16 and float16 many times slower than float32.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch.onednn import cpu_multiplies, onednn_linear
from hyperacc.guard.route import WORK_PER_VALUE, Route, bucket, halved_until, randn
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native
from hyperacc.ops.layers.matmul import gemm

#: The fewest multiplications that repay a call.
_MIN_MULTIPLIES = 1 << 22
#: The most multiplications in a timed float32 and 16-bit sample, and the most values in its three matrices.
_MAX_MULTIPLIES, _MAX_MULTIPLIES_16_BIT, _MAX_VALUES = 1 << 28, 1 << 25, 1 << 21

_onednn = functools.cache(onednn_linear)


class Gemm(NamedTuple):
    dtype: torch.dtype
    #: 1 for plain matrices.
    batch: int
    m: int
    n: int
    k: int
    a_transposed: bool
    b_transposed: bool


def _describe(a: Tensor, b: Tensor, dims: int) -> Gemm | None:
    if a.dim() != dims or b.dim() != dims or not (a.is_cpu and b.is_cpu) or a.dtype != b.dtype:
        return None
    (*batch, m, k), (*b_batch, b_rows, n) = a.shape, b.shape
    if (batch, k) != (b_batch, b_rows) or a.dtype not in native.DTYPES or 0 in (*batch, m, n, k):
        return None
    if a.layout is not torch.strided or b.layout is not torch.strided:
        return None
    if a.dtype == torch.float32 and not native.is_tuned() and (batch or _onednn() is None):
        return None
    return Gemm(a.dtype, batch[0] if batch else 1, m, n, k, a.stride(-1) != 1, b.stride(-1) != 1)


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if a.dtype != torch.float32:
        return gemm.multiply_widened(a, b, bias)
    if native.is_tuned():
        return gemm.multiply(a, b, bias)
    linear = _onednn()
    assert linear is not None
    return linear(a.contiguous(), b.t() if b.is_contiguous() else b.t().contiguous(), bias)


def _matrices(problem: Gemm, *batch: int) -> tuple[Tensor, Tensor]:
    def matrix(rows: int, columns: int, transposed: bool, seed: int) -> Tensor:
        if transposed:
            return randn(*batch, columns, rows, dtype=problem.dtype, seed=seed).mT
        return randn(*batch, rows, columns, dtype=problem.dtype, seed=seed)

    return (
        matrix(problem.m, problem.k, problem.a_transposed, 0),
        matrix(problem.k, problem.n, problem.b_transposed, 1),
    )


def _size_class(size: int) -> int:
    """All large sizes are one class. Row counts change with every batch, and each new problem is timed."""
    return bucket(size if size <= 128 else 1024)


class _Route(Route[Gemm]):
    def max_time_ratio(self, problem: Gemm) -> float:
        """A sample flatters MKL, whose extra passes over the result then stay in the cache."""
        return 1.05 if problem.dtype == torch.float32 else 0.95

    def is_small(self, problem: Gemm) -> bool:
        fewest = _MIN_MULTIPLIES if problem.dtype == torch.float32 else _MIN_MULTIPLIES // 16
        return problem.batch * problem.m * problem.n * problem.k < fewest

    def not_worth_trying(self, problem: Gemm) -> str | None:
        # The two are level there, so a timing would cost every job and pick its winners by noise.
        if problem.dtype == torch.float32 and gemm.torch_is_at_its_best():
            return "torch's float32 product is as fast on Intel's CPUs"
        return super().not_worth_trying(problem)

    def work(self, problem: Gemm) -> int:
        _, batch, m, n, k, *_ = problem
        return batch * (m * n * k + WORK_PER_VALUE * (m * k + k * n + m * n))

    def representative(self, problem: Gemm) -> Gemm:
        most = _MAX_MULTIPLIES if problem.dtype == torch.float32 else _MAX_MULTIPLIES_16_BIT

        def is_enough(batch: int, m: int, n: int, k: int) -> bool:
            return batch * m * n * k <= most and batch * (m * k + k * n + m * n) <= _MAX_VALUES

        sizes = [min(bucket(problem.batch), 16), *map(_size_class, (problem.m, problem.n, problem.k))]
        batch, m, n, k = halved_until(sizes, is_enough)
        return problem._replace(batch=batch, m=m, n=n, k=k)

    def usually_wins(self, problem: Gemm) -> bool:
        if problem.dtype != torch.float32:
            return not cpu_multiplies(problem.dtype)
        return gemm.is_ahead_of_torch() and min(problem.m, problem.n, problem.k) >= 64

    def may_lose_badly(self, problem: Gemm) -> bool:
        return problem.dtype != torch.float32  # with AMX, widening would be many times slower


class Mm(_Route):
    operator = "mm"

    def describe(self, a: Tensor, b: Tensor) -> Gemm | None:
        return _describe(a, b, 2)

    def run(self, problem: Gemm, a: Tensor, b: Tensor) -> Tensor:
        return _multiply(a, b)

    def sample(self, problem: Gemm) -> tuple[Tensor, ...]:
        return _matrices(problem)


class Bmm(Mm):
    operator = "bmm"

    def describe(self, a: Tensor, b: Tensor) -> Gemm | None:
        return _describe(a, b, 3)

    def sample(self, problem: Gemm) -> tuple[Tensor, ...]:
        return _matrices(problem, problem.batch)


class Addmm(_Route):
    operator = "addmm"

    def describe(self, bias: Tensor, a: Tensor, b: Tensor, **factors: complex) -> Gemm | None:
        problem = _describe(a, b, 2)
        if problem is None or (bias.shape, bias.dtype) != ((problem.n,), a.dtype) or not bias.is_cpu:
            return None
        return problem if all(factor == 1 for factor in factors.values()) else None

    def run(self, problem: Gemm, bias: Tensor, a: Tensor, b: Tensor, **factors: complex) -> Tensor:
        return _multiply(a, b, bias)

    def sample(self, problem: Gemm) -> tuple[Tensor, ...]:
        return randn(problem.n, dtype=problem.dtype, seed=2), *_matrices(problem)


class _IntoOut(_Route):
    """The `out=` form of another route, in float32. Inductor's graphs multiply through these."""

    def __init__(self, plain: _Route) -> None:
        self._plain, self.operator = plain, f"{plain.operator}.out"  # type: ignore[misc]

    def describe(self, *args: Tensor, out: Tensor | None = None, **factors: complex) -> Gemm | None:
        problem = self._plain.describe(*args, **factors)
        if problem is None or problem.dtype != torch.float32 or not native.is_tuned():
            return None
        shape = (*args[-2].shape[:-1], problem.n)
        fits = out is None or ((out.shape, out.dtype) == (shape, problem.dtype) and out.is_contiguous())
        return problem if fits else None

    def run(self, problem: Gemm, *args: Tensor, out: Tensor | None = None, **_: complex) -> Tensor | None:
        if out is not None and any(out.untyped_storage() is t.untyped_storage() for t in args):
            return None
        return gemm.multiply(args[-2], args[-1], *args[:-2], out=out)

    def sample(self, problem: Gemm) -> tuple[object, ...]:
        return self._plain.sample(problem)


_ROUTES = Mm(), Addmm(), Bmm()


def _multiplies(layer: torch.nn.Module) -> bool:
    """By its own matrix, as `nn.Linear` and GPT-2's `Conv1D` do."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    is_table = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
    return isinstance(layer, torch.nn.Linear) or (weight is not None and weight.ndim == 2 and not is_table)


FUSION = Fusion(routes=(*_ROUTES, *map(_IntoOut, _ROUTES)), routes_need_kernels=False, serves=_multiplies)
