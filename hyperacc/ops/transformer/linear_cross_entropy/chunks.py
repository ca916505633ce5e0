"""Scores the logits of output layers a chunk of rows at a time, and adds up the layers' gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.modes import is_batched
from hyperacc.compat.torch.onednn import cpu_multiplies
from hyperacc.ops.layers.matmul import gemm

#: Some rows: a range of them, or their numbers.
Part = slice | Tensor
#: The most values in a chunk of logits, and in a temporary block of the weight's gradient.
_MOST_LOGITS, _MOST_IN_BLOCK = 1 << 27, 1 << 24
#: Backward reuses chunks of forward's logits only up to this many values in all, and this many in a row for
#: each feature of its input, which is about what two layers of a transformer keep.
_MOST_KEPT, _MOST_KEPT_FOR_A_FEATURE = 1 << 24, 32


class Term(NamedTuple):
    """`F.linear(x, weight, bias)` for x [rows, D]. A head with an adapter is a sum of two."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


def chunks_of(x: Tensor, weight: Tensor, halved: bool = False) -> list[slice]:
    """Logits about as large as the weight, and enough rows to repay each pass over that."""
    most = max(128, min(max(x.shape[1], len(x) // 16), _MOST_LOGITS // max(1, len(weight))))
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


class Projection:
    """Makes one term's logits, and adds their gradient to those of `totals` that are not None."""

    def __init__(self, term: Term, totals: Sequence[Tensor | None], own_gemm: bool) -> None:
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

    def _add_to_weight(self, total: Tensor, grad: Tensor, rows: Tensor) -> None:
        if grad.dtype == total.dtype and not self._own:
            total.addmm_(grad, rows, beta=0 if self._is_first else 1)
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
        if self._is_first and self._totals[1] is not None:
            self._totals[1].zero_()
        self._is_first = False


class _Pick:
    """The same for one logit of each row, which needs no matrix product."""

    def __init__(self, term: Term, totals: Sequence[Tensor | None], columns: Tensor) -> None:
        self._term, self._totals, self._columns = term, totals, columns
        for total in totals:
            if total is not None:
                total.zero_()

    def logits(self, part: Part) -> Tensor:
        return _picked(Term(self._term.x[part], *self._term[1:]), self._columns[part])

    def add_gradient(self, part: Part, grad: Tensor) -> None:
        (x, weight, _), (dx, dweight, dbias), columns = self._term, self._totals, self._columns[part]
        grad = grad.to(_wide(x))
        if dx is not None:
            dx[part] = grad * weight[columns]
        if dweight is not None:
            dweight.index_add_(0, columns, grad * x[part])
        if dbias is not None:
            dbias.index_add_(0, columns, grad[:, 0])

    def finish(self) -> None:
        pass


def _wide(t: Tensor) -> torch.dtype:
    return torch.promote_types(t.dtype, torch.float32)


def _picked(term: Term, columns: Tensor) -> Tensor:
    x, weight, bias = term
    products = (x.to(_wide(x)) * weight.index_select(0, columns)).sum(1)
    return (products if bias is None else products + bias[columns]).to(x.dtype)[:, None]


@dataclass(frozen=True)
class Scoring:
    #: `score(logits, target)` gives a number for each row, from each term's logits for those rows.
    score: Callable[[Sequence[Tensor], Tensor], Tensor]
    #: For one term, `in_place(logits, target, grad)` gives the same numbers, and turns the logits into their
    #: gradient. Or it returns None.
    in_place: Callable[[Tensor, Tensor, Tensor], Tensor | None] = lambda *_: None
    #: The result is the sum over the rows.
    is_summed: bool = False
    #: For a sum: compute its gradients on the way. Otherwise backward computes the logits again.
    is_eager: bool = False
    #: Backward may reuse forward's logits, where those are small.
    may_keep: bool = False
    #: `score` gets only the logit of each row's target, as [rows, 1].
    picks: bool = False
    own_gemm: bool = True
    #: `score` is no fused kernel, and makes several temporaries of the logits' size.
    is_wasteful: bool = False
    #: Is told how many rows backward has left out, because their gradient was zero.
    skipped: Callable[[int], None] = lambda rows: None

    def whole(self, terms: Sequence[Term], target: Tensor) -> list[Tensor]:
        """What `score` takes, for all the rows at once, through autograd."""
        return [_picked(term, target) if self.picks else nn.functional.linear(*term) for term in terms]


def as_terms(tensors: Sequence[Any]) -> list[Term]:
    return [Term(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)]


def _sweep(
    scoring: Scoring,
    target: Tensor,
    tensors: Sequence[Any],
    needs: Sequence[bool],
    grad: Tensor | None,
    kept: dict[int, list[Tensor]] | None = None,
) -> tuple[Tensor, list[Any]]:
    """The rows' scores, and the gradients that `needs` asks for. Without `grad`, those of their sum.

    Forward leaves chunks of logits in `kept`, by their first row, and backward takes them out.
    """
    totals = [
        t.new_empty(t.shape, dtype=_wide(t)) if need else None for t, need in zip(tensors, needs, strict=True)
    ]
    projections = [
        _Pick(term, own, target) if scoring.picks else Projection(term, own, scoring.own_gemm)
        for term, own in zip(as_terms(tensors), as_terms(totals), strict=True)
    ]
    scores = []
    # A chunk's graph is not the job's, so its hooks for saved tensors must not see it.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
    with torch.autocast("cpu" if target.is_meta else target.device.type, enabled=False), unhooked:
        for start, part in _parts(scoring, tensors, grad, bool(kept)):
            if kept and start in kept:
                logits = [t if isinstance(part, slice) else t[part - start] for t in kept.pop(start)]
            else:
                logits = [projection.logits(part) for projection in projections]
            wanted = target[part]
            if not any(needs):
                scores.append(scoring.score(logits, wanted))
                if kept is not None and start:  # not the first, so that the logits never exist whole
                    kept[start] = logits
            else:
                # For a sum, not a mean, whose gradient would underflow in float16.
                weights = torch.ones_like(wanted, dtype=_wide(logits[0])) if grad is None else grad[part]
                scores.append(_turn_into_gradients(scoring, logits, wanted, weights))
                for projection in projections:
                    projection.add_gradient(part, logits.pop(0))
            del logits  # before the next chunk's are made
    for projection in projections:
        projection.finish()
    return torch.cat(scores) if scores else tensors[0].new_empty(0, dtype=_wide(tensors[0])), totals


def _turn_into_gradients(scoring: Scoring, logits: list[Tensor], target: Tensor, grad: Tensor) -> Tensor:
    """A chunk's scores. Each term's logits in the list are replaced by their gradient."""
    if (scores := scoring.in_place(logits[0], target, grad)) is not None:
        return scores
    with torch.enable_grad():
        scores = scoring.score([t.requires_grad_() for t in logits], target)
    logits[:] = torch.autograd.grad(scores, logits, grad.to(scores.dtype))
    return scores.detach()


def _parts(
    scoring: Scoring, tensors: Sequence[Any], grad: Tensor | None, as_in_forward: bool
) -> list[tuple[int, Part]]:
    """Each chunk's rows, after the row at which it would begin if none were left out."""
    x, weight = tensors[:2]
    chunks = [slice(0, len(x))] if scoring.picks else chunks_of(x, weight, halved=scoring.is_wasteful)
    # On an accelerator, counting the rows would make the host wait.
    if grad is None or not grad.is_cpu or len(live := grad.nonzero().flatten()) == len(x):
        return [(chunk.start, chunk) for chunk in chunks]
    scoring.skipped(len(x) - len(live))
    if as_in_forward:
        parts = [(chunk.start, live[(chunk.start <= live) & (live < chunk.stop)]) for chunk in chunks]
    else:
        parts = [(chunk.start, live[chunk]) for chunk in chunks]
    return [(start, rows) for start, rows in parts if len(rows)]


def _are_small(x: Tensor, weight: Tensor) -> bool:
    """Whether the logits weigh too little to be worth computing twice."""
    return len(x) * len(weight) <= _MOST_KEPT and len(weight) <= _MOST_KEPT_FOR_A_FEATURE * x.shape[1]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scoring: Scoring, target: Tensor, *tensors: Any) -> Tensor:
        needs = ctx.needs_input_grad[2:] if scoring.is_eager else [False] * len(tensors)
        ctx.kept = {} if scoring.may_keep and any(ctx.needs_input_grad) and _are_small(*tensors[:2]) else None
        scores, totals = _sweep(scoring, target, tensors, needs, None, ctx.kept)
        # bfloat16 has float32's range, so it can be rounded before it is scaled.
        narrow = tensors[0].dtype == torch.bfloat16
        ctx.totals = [t.bfloat16() if narrow and t is not None else t for t in totals] if any(needs) else None
        ctx.scoring = scoring
        ctx.save_for_backward(target, *tensors)
        ctx.set_materialize_grads(False)
        return scores.sum() if scoring.is_summed else scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # A second backward pass computes them again.
        totals, kept, ctx.totals, ctx.kept = ctx.totals, ctx.kept, None, None
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        (target, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or is_batched(grad):
            return None, None, *_through_autograd(ctx.scoring, target, tensors, needs, grad)
        if totals is None:
            weights = None if ctx.scoring.is_summed else grad
            _, totals = _sweep(ctx.scoring, target, tensors, needs, weights, kept)
        grads = []
        for t, total in zip(tensors, totals, strict=True):
            if total is not None and ctx.scoring.is_summed:
                total = total.mul_(grad) if total.dtype == t.dtype else scaled(total, grad, t.dtype)
            grads.append(None if total is None else total.to(t.dtype))
        return None, None, *grads


def _through_autograd(
    scoring: Scoring, target: Tensor, tensors: Sequence[Any], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """For `create_graph=True` and batched gradients. It holds all the logits."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(target.device.type, enabled=False):
        # An alias each, so that a tensor passed twice gets each of its two gradients once.
        tensors = [t.view_as(t) if need else t for t, need in zip(tensors, needs, strict=True)]
        scores = scoring.score(scoring.whole(as_terms(tensors), target), target)
        wanted = [t for t, need in zip(tensors, needs, strict=True) if need]
        result = scores.sum() if scoring.is_summed else scores
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=again))
    return [next(found) if need else None for need in needs]


def in_chunks(scoring: Scoring, terms: Sequence[Term], target: Tensor) -> Tensor:
    """The scores [rows], or their sum. `target` [rows] is passed to `score`, a chunk at a time."""
    return _Chunked.apply(scoring, target, *(t for term in terms for t in term))
