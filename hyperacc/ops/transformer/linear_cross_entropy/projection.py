"""Makes an output layer's logits for some of its rows, and adds up the layer's gradients."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.onednn import cpu_multiplies
from hyperacc.ops.layers.matmul import gemm

#: Some rows: a range of them, or their numbers.
Part = slice | Tensor
#: The most values in a chunk of logits, and in a temporary block of the weight's gradient.
_MOST_LOGITS, _MOST_IN_BLOCK = 1 << 27, 1 << 24


class Term(NamedTuple):
    """`F.linear(x, weight, bias)` for x [rows, D]. A head with an adapter is a sum of two."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


def chunks_of(x: Tensor, weight: Tensor, halved: bool = False) -> list[slice]:
    """Logits up to twice as large as the weight, so that a chunk repays its passes over that."""
    most = max(128, min(max(2 * x.shape[1], len(x) // 16), _MOST_LOGITS // max(1, len(weight))))
    count = -(-len(x) // (most // 2 if halved else most))
    # glibc cannot put an aligned block into a hole of its own size, so with equal chunks a heap that stays
    # mapped would grow to hold all the logits. Each chunk is therefore about two rows shorter than the last.
    taper = int(x.is_cpu and 2 * count * count <= len(x))
    ends = [-(-len(x) * i // max(1, count)) + taper * i * (count - i) for i in range(count + 1)]
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def _blocks(weight: Tensor) -> Iterator[slice]:
    """Of a weight's rows. A small weight has several too, so that no temporary is as large as it."""
    step = max(1, min(-(-len(weight) // 4), _MOST_IN_BLOCK // max(1, weight[:1].numel())))
    return (slice(start, start + step) for start in range(0, len(weight), step))


def scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`(total * factor).to(dtype)`, without a temporary of that size."""
    if total.dtype == dtype:
        return total * factor
    result = torch.empty_like(total, dtype=dtype)
    for block in _blocks(total):
        result[block] = total[block] * factor
    return result


class BlockSums:
    """The float32 sum of a 16-bit weight's gradient. Its blocks are freed one by one as it is rounded."""

    def __init__(self, weight: Tensor) -> None:
        self.blocks = [
            (rows, weight.new_zeros(weight[rows].shape, dtype=wide(weight))) for rows in _blocks(weight)
        ]

    def rounded(self, dtype: torch.dtype, factor: Tensor | float = 1.0) -> Tensor:
        """The sum times the factor. This uses the sum up."""
        return torch.cat([self.blocks.pop(0)[1].mul_(factor).to(dtype) for _ in range(len(self.blocks))])


class Projection:
    """Makes one term's logits, and adds their gradient to those of `totals` that are not None."""

    def __init__(self, term: Term, totals: Sequence[Any], own_gemm: bool) -> None:
        x = term.x
        if x.is_cpu and x.element_size() == 2 and not cpu_multiplies(x.dtype):
            term = Term(x.float(), term.weight.float(), None if term.bias is None else term.bias.float())
        self._term, self._totals, self._is_first = term, totals, True
        is_served = x.is_cpu and term.x.dtype == torch.float32 and x.numel() > 0
        self._own = own_gemm and is_served and gemm.is_ahead_of_torch()
        for total in (totals[0], totals[2]):
            if total is not None:
                total.zero_()

    def logits(self, part: Part) -> Tensor:
        x, weight, bias = self._term
        rows = x[part].contiguous()
        return (
            gemm.multiply(rows, weight.t(), bias) if self._own else nn.functional.linear(rows, weight, bias)
        )

    def add_gradient(self, part: Part, grad: Tensor) -> None:
        (x, weight, _), (dx, dweight, dbias) = self._term, self._totals
        grad = grad.to(x.dtype).contiguous()
        if dx is not None:
            dx[part] = (gemm.multiply(grad, weight) if self._own else grad @ weight).to(dx.dtype)
        if dweight is not None:
            self._add_to_weight(dweight, grad.t(), x[part].contiguous())
        if dbias is not None:
            dbias += grad.sum(0, dtype=dbias.dtype)

    def _add_to_weight(self, total: Tensor | BlockSums, grad: Tensor, rows: Tensor) -> None:
        if isinstance(total, BlockSums):
            for block, part in total.blocks:
                if self._own:
                    gemm.multiply(grad[block], rows, add_to=part)
                else:
                    part.add_(grad[block] @ rows)
            return
        if grad.dtype == total.dtype and not self._own:
            total.addmm_(grad, rows, beta=0 if self._is_first else 1)
            self._is_first = False
            return
        if self._own and self._is_first:
            gemm.multiply(grad, rows, out=total)
            self._is_first = False
            return
        self.finish()
        if self._own:
            gemm.multiply(grad, rows, add_to=total)
        else:
            for block in _blocks(total):
                total[block].add_(grad[block] @ rows)

    def finish(self) -> None:
        """The weight's total is cleared only if no chunk has overwritten it."""
        if self._is_first and isinstance(self._totals[1], Tensor):
            self._totals[1].zero_()
        self._is_first = False


class Pick:
    """The same for one logit of each row, which needs no matrix product."""

    def __init__(self, term: Term, totals: Sequence[Tensor | None], columns: Tensor) -> None:
        self._term, self._totals, self._columns = term, totals, columns
        for total in totals:
            if total is not None:
                total.zero_()

    def logits(self, part: Part) -> Tensor:
        return picked(Term(self._term.x[part], *self._term[1:]), self._columns[part])

    def add_gradient(self, part: Part, grad: Tensor) -> None:
        (x, weight, _), (dx, dweight, dbias), columns = self._term, self._totals, self._columns[part]
        grad = grad.to(wide(x))
        if dx is not None:
            dx[part] = grad * weight[columns]
        if dweight is not None:
            dweight.index_add_(0, columns, grad * x[part])
        if dbias is not None:
            dbias.index_add_(0, columns, grad[:, 0])

    def finish(self) -> None:
        pass


def wide(t: Tensor) -> torch.dtype:
    return torch.promote_types(t.dtype, torch.float32)


def picked(term: Term, columns: Tensor) -> Tensor:
    x, weight, bias = term
    products = (x.to(wide(x)) * weight.index_select(0, columns)).sum(1)
    return (products if bias is None else products + bias[columns]).to(x.dtype)[:, None]
