"""Gives a number for each row of output layers, from a chunk of their logits at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.modes import is_batched
from hyperacc.ops.transformer.linear_cross_entropy.projection import (
    BlockSums,
    Part,
    Pick,
    Projection,
    Term,
    chunks_of,
    picked,
    scaled,
    wide,
)

#: Backward reuses chunks of forward's logits only up to this many values in all, and this many in a row for
#: each feature of its input, which is about what two layers of a transformer keep.
_MOST_KEPT, _MOST_KEPT_FOR_A_FEATURE = 1 << 24, 32
#: With this share of rows that have a gradient, a kept chunk is not worth copying without the others.
_LEAST_LIVE = 7 / 8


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
    #: The gradient that the sum is expected to get. Where that comes true, backward has nothing to scale.
    likely_grad: float = 1.0
    #: Backward may reuse forward's logits, where those are small.
    may_keep: bool = False
    #: `score` gets only the logit of each row's target, as [rows, 1].
    picks: bool = False
    own_gemm: bool = True
    #: `score` is no fused kernel, and makes several temporaries of the logits' size.
    is_wasteful: bool = False
    #: On CPU, a number for each row. Rows with one number are known to have equal inputs and targets.
    classes: Tensor | None = None


def as_terms(tensors: Sequence[Any]) -> list[Term]:
    return [Term(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)]


#: Chunks that forward leaves for backward: the numbers of their rows, and each term's logits.
_Kept = list[tuple[Tensor, list[Tensor]]]


def _projections(
    scoring: Scoring, target: Tensor, tensors: Sequence[Any], totals: Sequence[Any]
) -> list[Projection | Pick]:
    return [
        Pick(term, own, target) if scoring.picks else Projection(term, own, scoring.own_gemm)
        for term, own in zip(as_terms(tensors), as_terms(totals), strict=True)
    ]


def _parts(scoring: Scoring, tensors: Sequence[Any], wanted: Tensor | None = None) -> list[Part]:
    """The rows of each chunk: all of them, or those at which `wanted` is True."""
    x, weight = tensors[:2]
    rows = None if wanted is None or wanted.all() else wanted.nonzero().flatten()
    some = x if rows is None else x[: len(rows)]
    chunks = [slice(0, len(some))] if scoring.picks else chunks_of(some, weight, halved=scoring.is_wasteful)
    return [chunk if rows is None else rows[chunk] for chunk in chunks]


@contextlib.contextmanager
def _outside_the_job(target: Tensor) -> Iterator[None]:
    """A chunk's graph is not the job's, so autocast and the hooks for saved tensors must not see it."""
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
    with torch.autocast("cpu" if target.is_meta else target.device.type, enabled=False), unhooked:
        yield


def _scores(
    scoring: Scoring, target: Tensor, tensors: Sequence[Any], kept: _Kept | None, keeps_all: bool = False
) -> Tensor:
    # On CPU, a row that equals the one before it is not scored again. Padding is a run of such rows.
    is_new = originals = None
    if scoring.classes is not None:
        numbers, rows = (
            scoring.classes.unique(return_inverse=True)[1],
            torch.arange(len(target), device="cpu"),
        )
        originals = rows.scatter_reduce(0, numbers, rows, "amin", include_self=False)[numbers]
        is_new = originals == rows
    elif target.is_cpu and len(target):
        changes = [(x[1:] != x[:-1]).view(torch.uint8).amax(1) for x in (target[:, None], *tensors[::3])]
        is_new = nn.functional.pad(torch.stack(changes).any(0).bool(), (1, 0), value=True)
    projections = _projections(scoring, target, tensors, [None] * len(tensors))
    scores: list[Tensor] = []
    with _outside_the_job(target):
        for part in _parts(scoring, tensors, is_new):
            logits = [projection.logits(part) for projection in projections]
            if kept is not None and (
                scores or keeps_all
            ):  # not the first, so that the logits never exist whole
                kept.append((torch.arange(len(target), device=target.device)[part], logits))
            scores.append(scoring.score(logits, target[part]))
            del logits  # before the next chunk's are made
    if is_new is None:
        return _joined(scores, tensors[0])
    places = is_new.cumsum(0) - 1
    return _joined(scores, tensors[0])[places if originals is None else places[originals]]


def _joined(scores: list[Tensor], x: Tensor) -> Tensor:
    return torch.cat(scores) if scores else x.new_empty(0, dtype=wide(x))


def _total(scoring: Scoring, like: Tensor, is_weight: bool) -> Tensor | BlockSums:
    if is_weight and like.itemsize < 4 and like.numel() and not scoring.picks:
        return BlockSums(like)
    return like.new_empty(like.shape, dtype=wide(like))


def _rounded(total: Tensor | BlockSums, dtype: torch.dtype, factor: Tensor | None = None) -> Tensor:
    if isinstance(total, BlockSums):
        return total.rounded(dtype, 1.0 if factor is None else factor)
    if factor is None:
        return total.to(dtype)
    return total.mul_(factor) if total.dtype == dtype else scaled(total, factor, dtype)


def _gradients(
    scoring: Scoring,
    target: Tensor,
    tensors: Sequence[Any],
    needs: Sequence[bool],
    grad: Tensor | None = None,
    kept: _Kept | None = None,
) -> tuple[Tensor, list[Any]]:
    """The scores of the rows that it visits, and the gradients in `needs`: without `grad`, of their sum."""
    totals = [_total(scoring, t, i % 3 == 1) if needs[i] else None for i, t in enumerate(tensors)]
    projections, scores = _projections(scoring, target, tensors, totals), []

    def add(part: Part, logits: list[Tensor]) -> None:
        weights = (
            torch.full_like(target[part], scoring.likely_grad, dtype=wide(logits[0]))
            if grad is None
            else grad[part]
        )
        scores.append(_turn_into_gradients(scoring, logits, target[part], weights))
        for projection in projections:
            projection.add_gradient(part, logits.pop(0))

    # On an accelerator, counting the rows with a gradient would make the host wait.
    is_due = grad != 0 if grad is not None and grad.is_cpu else None
    with _outside_the_job(target):
        if is_due is not None:
            while kept:
                rows, logits = kept.pop()
                if (is_live := is_due[rows]).sum() < _LEAST_LIVE * len(rows):
                    rows, logits = rows[is_live], [t[is_live] for t in logits]
                if len(rows):
                    add(rows, logits)
                is_due[rows] = False
        for part in _parts(scoring, tensors, is_due):
            add(part, [projection.logits(part) for projection in projections])
    for projection in projections:
        projection.finish()
    return _joined(scores, tensors[0]), totals


def _turn_into_gradients(scoring: Scoring, logits: list[Tensor], target: Tensor, grad: Tensor) -> Tensor:
    """A chunk's scores. Each term's logits in the list are replaced by their gradient."""
    if (scores := scoring.in_place(logits[0], target, grad)) is not None:
        return scores
    with torch.enable_grad():
        scores = scoring.score([t.requires_grad_() for t in logits], target)
    logits[:] = torch.autograd.grad(scores, logits, grad.to(scores.dtype))
    return scores.detach()


def _are_small(x: Tensor, weight: Tensor) -> bool:
    """Whether the logits weigh too little to be worth computing twice."""
    is_narrow = len(weight) <= _MOST_KEPT_FOR_A_FEATURE * x.shape[1]
    return x.is_cpu and is_narrow and len(x) * len(weight) <= _MOST_KEPT


class Postponed:
    """Scores on CPU that are computed only for the rows that are asked for. Nobody may write to the terms."""

    def __init__(self, scoring: Scoring, terms: Sequence[Term], target: Tensor) -> None:
        self.scoring, self._target = scoring, target
        self._terms = [term._replace(x=term.x.detach()) for term in terms]
        has_backward = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for term in terms for t in term
        )
        self.kept: _Kept | None = (
            [] if has_backward and scoring.may_keep and _are_small(*terms[0][:2]) else None
        )

    def scores(self, rows: Tensor) -> Tensor:
        """Ask for each row at most once, and without gradients."""
        classes, kept = self.scoring.classes, None if self.kept is None else _Kept()
        scoring = replace(self.scoring, classes=None if classes is None else classes[rows])
        tensors = [t for term in self._terms for t in term._replace(x=term.x.index_select(0, rows))]
        found = _scores(scoring, self._target[rows], tensors, kept, keeps_all=len(rows) < len(self._target))
        if self.kept is not None:
            self.kept += [(rows[some], logits) for some, logits in kept or ()]
        return found


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: Scoring | Postponed, target: Tensor, *tensors: Any) -> Tensor:
        scoring = how.scoring if isinstance(how, Postponed) else how
        needs, ctx.totals, ctx.kept = ctx.needs_input_grad[2:], None, None
        if isinstance(how, Postponed):
            ctx.kept, scores = how.kept, tensors[0].new_zeros(len(target), dtype=wide(tensors[0]))
        elif scoring.is_eager and any(needs):
            scores, totals = _gradients(scoring, target, tensors, needs)
            # bfloat16 has float32's range, so it can be rounded before it is scaled.
            narrow = tensors[0].dtype == torch.bfloat16
            ctx.totals = [_rounded(t, torch.bfloat16) if narrow and t is not None else t for t in totals]
        else:
            if scoring.may_keep and any(needs) and not scoring.is_summed and _are_small(*tensors[:2]):
                ctx.kept = []
            scores = _scores(scoring, target, tensors, ctx.kept)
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
            _, totals = _gradients(ctx.scoring, target, tensors, needs, weights, kept)
        factor: Tensor | None = grad / ctx.scoring.likely_grad
        if not ctx.scoring.is_summed or (grad.is_cpu and factor == 1):
            factor = None
        pairs = zip(tensors, totals, strict=True)
        return (
            None,
            None,
            *(None if total is None else _rounded(total, t.dtype, factor) for t, total in pairs),
        )


def _through_autograd(
    scoring: Scoring, target: Tensor, tensors: Sequence[Any], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """For `create_graph=True` and batched gradients. It holds all the logits."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(target.device.type, enabled=False):
        # An alias each, so that a tensor passed twice gets each of its two gradients once.
        tensors = [t.view_as(t) if need else t for t, need in zip(tensors, needs, strict=True)]
        logits = [picked(t, target) if scoring.picks else nn.functional.linear(*t) for t in as_terms(tensors)]
        scores = scoring.score(logits, target)
        wanted = [t for t, need in zip(tensors, needs, strict=True) if need]
        result = scores.sum() if scoring.is_summed else scores
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=again))
    return [next(found) if need else None for need in needs]


def in_chunks(scoring: Scoring | Postponed, terms: Sequence[Term], target: Tensor) -> Tensor:
    """The scores [rows], or their sum. `target` [rows] is passed to `score`, a chunk at a time.

    For postponed scores it gives zeros, which have their gradient.
    """
    return _Chunked.apply(scoring, target, *(t for term in terms for t in term))
