"""The functions that give a number for each row of lazy logits, computed in chunks without their values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from hyperacc.forward_context import is_checkpointed, needs_original_ops
from hyperacc.guard import Call, Guard
from hyperacc.hardware.backends import autocast_dtype, backend_for
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.arguments import widened
from hyperacc.ops.transformer.cross_entropy import REDUCTIONS, cross_entropy, into_gradient, normalize
from hyperacc.ops.transformer.cross_entropy.targets import PlainLoss, unless_out_of_range
from hyperacc.ops.transformer.linear_cross_entropy.chunks import Postponed, Scoring, as_terms, in_chunks
from hyperacc.outcomes import Outcome
from hyperacc.passes import host_copies
from hyperacc.passes.model.deferred import functions, rows
from hyperacc.passes.model.deferred.tensor import Deferred, as_plain
from hyperacc.passes.model.ignored_labels import selection
from hyperacc.passes.model.ignored_labels.lazy import Logits
from hyperacc.passes.model.ignored_labels.recipes import UNCHANGED, Formula, Recipe
from hyperacc.passes.model.ignored_labels.selection import Chosen

#: Gives the numbers of the labelled rows, and perhaps of some others, or None for all the rows.
Labelled = Callable[[Tensor], Tensor | None]
#: `score(values, target)` in plain PyTorch, for rows of the lazy tensor.
_Plain = Callable[[Tensor, Tensor], Tensor]
_IGNORED = -100


class _RowLosses(PlainLoss):
    """The losses are at least float32, whatever the logits' dtype."""

    def original(self, smoothing: float, logits: Tensor, target: Tensor) -> Tensor:
        return super().original(smoothing, widened(logits), target)

    def fused(self, smoothing: float, logits: Tensor, target: Tensor) -> Tensor | None:
        return unless_out_of_range(lambda: cross_entropy(logits, target, **self.settings(smoothing)))

    def inputs_to_clone(self, logits: Tensor, target: Tensor) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True)
class Scorer:
    """Answers torch's functions for the lazy logits of one call."""

    outcome: Outcome
    #: That of `cross_entropy`, whose kernel scores the chunks. None where that feature is off.
    guard: Guard | None
    labelled: Labelled
    own_gemm: bool
    #: In training mode, where a backward pass is likely to follow.
    is_training: bool

    def __call__(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if name not in ("cross_entropy", "nll_loss", "gather", "take_along_dim", "logsumexp"):
            return None
        lazy, recipe = args[0], args[0].promise and args[0].promise.recipe
        if recipe is not None and _can_bypass(lazy, recipe):
            try:
                result = getattr(self, f"_{name}")(recipe, *args, **kwargs)
            except IndexError:  # a label out of range, for which torch raises its own error
                result = None
            if result is not None:
                return result
        if name == "cross_entropy" and lazy.grad_fn is not None:  # so that `cross_entropy` can fuse it
            return nn.functional.cross_entropy(as_plain(lazy), *args[1:], **kwargs)
        return None

    def _cross_entropy(self, recipe: Recipe, lazy: Deferred, target: object, **rest: Any) -> Tensor | None:
        return self._loss(recipe, lazy, target, of_log_probabilities=False, **rest)

    def _nll_loss(self, recipe: Recipe, lazy: Deferred, target: object, **rest: Any) -> Tensor | None:
        return self._loss(recipe, lazy, target, of_log_probabilities=True, **rest)

    def _loss(
        self,
        recipe: Recipe,
        lazy: Deferred,
        target: object,
        of_log_probabilities: bool,
        ignore_index: int = _IGNORED,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **others: object,
    ) -> Tensor | None:
        is_valid = isinstance(ignore_index, int) and reduction in REDUCTIONS and 0 <= label_smoothing <= 1
        if not is_valid or recipe.axis != 1 or any(value is not None for value in others.values()):
            return None
        formula = _before_log_softmax(recipe.formula) if of_log_probabilities else recipe.formula
        if formula is None or not _is_index(target, lazy, recipe.rows.squeeze(1).shape):
            return None
        assert isinstance(target, Tensor)
        labels = target.flatten()
        packing, host = selection.packing_of(recipe), None if target.is_meta else host_copies.find(target)
        if packing or (host is not None and recipe.is_whole):
            known = labels if host is None else host.flatten()
            chosen = selection.labelled(recipe, packing, known != ignore_index)
        else:
            chosen = selection.at(recipe, self.labelled(labels != ignore_index))
        scoring = self._row_losses(formula, ignore_index, float(label_smoothing))
        if reduction != "none":
            is_eager = self.is_training and torch.is_grad_enabled() and _has_room_for_gradients(lazy, recipe)
            scoring = replace(scoring, is_summed=True, is_eager=is_eager)
        # In float16, a mean's gradient would underflow.
        if (
            reduction == "mean"
            and labels.is_cpu
            and all(s.term.x.dtype == torch.float32 for s in recipe.sources)
        ):
            scoring = replace(scoring, likely_grad=1 / max(1, len(labels if chosen is None else chosen.rows)))
        plain = functools.partial(_RowLosses(ignore_index, "none", True).original, label_smoothing)
        if of_log_probabilities:
            plain = functools.partial(nn.functional.nll_loss, ignore_index=ignore_index, reduction="none")
        dtype = torch.float32 if autocast_dtype(lazy) and lazy.dtype != torch.float64 else lazy.dtype
        if reduction == "none" and chosen is None:
            return self._score_each(lazy, recipe, scoring, plain, labels, dtype).view(target.shape)
        result, _ = self._score(lazy, recipe, scoring, plain, labels, chosen)
        if reduction != "none":
            return normalize(result, labels, ignore_index, reduction, None).view(()).to(dtype)
        assert chosen
        return (
            result.new_zeros(len(labels)).index_copy(0, chosen.positions, result).view(target.shape).to(dtype)
        )

    def _gather(
        self, recipe: Recipe, lazy: Deferred, dim: object = None, index: object = None, **rest: object
    ) -> Tensor | None:
        if rest or not _is_class_axis(dim, lazy, recipe) or not _is_index(index, lazy, recipe.rows.shape):
            return None
        assert isinstance(index, Tensor)
        formula, columns = recipe.formula, index.flatten()
        if columns.is_cpu and not 0 <= int(columns.min()) <= int(columns.max()) < lazy.shape[recipe.axis]:
            return None
        if before := _before_log_softmax(formula):
            scoring = self._row_losses(before, _IGNORED, 0.0)
            plain = lambda z, at: -_at_columns(z, at)  # noqa: E731
            return self._score_each(
                lazy, recipe, scoring, plain, columns, lazy.dtype, -1, may_wait=True
            ).view(index.shape)
        if formula.is_elementwise:
            scoring = Scoring(lambda logits, _: formula.apply(logits)[:, 0], picks=True)
        else:
            scoring = self._scoring(lambda logits, at: _at_columns(formula.apply(logits), at))
        return self._score_each(lazy, recipe, scoring, _at_columns, columns, lazy.dtype).view(index.shape)

    def _take_along_dim(
        self, recipe: Recipe, lazy: Deferred, indices: object = None, dim: object = None, **rest: object
    ) -> Tensor | None:
        return self._gather(recipe, lazy, dim, indices, **rest)

    def _logsumexp(
        self, recipe: Recipe, lazy: Deferred, dim: object = None, keepdim: bool = False, **rest: object
    ) -> Tensor | None:
        # What autocast does to it depends on the device.
        if rest or not _is_class_axis(dim, lazy, recipe) or (autocast_dtype(lazy) and lazy.itemsize < 4):
            return None
        formula = recipe.formula
        scoring = replace(
            self._scoring(lambda logits, _: formula.apply(logits).logsumexp(1)), is_wasteful=True
        )
        table = recipe.rows if keepdim else recipe.rows.squeeze(recipe.axis)
        result = self._score_each(
            lazy, recipe, scoring, lambda z, _: z.logsumexp(1), table.flatten(), lazy.dtype
        )
        return result.view(table.shape)

    def _row_losses(self, formula: Formula, ignore_index: int, smoothing: float) -> Scoring:
        formula, guard = formula.before_cast or formula, self.guard  # the kernel widens as it reads
        replacement = _RowLosses(ignore_index, "none", smoothing > 0)

        def losses(logits: Sequence[Tensor], target: Tensor) -> Tensor:
            tensors = formula.apply(logits), target
            fused = guard.run(replacement, smoothing, *tensors) if guard and not target.is_meta else None
            return replacement.original(smoothing, *tensors) if fused is None else fused

        def in_place(logits: Tensor, target: Tensor, grad: Tensor) -> Tensor | None:
            call = Call(replacement, smoothing, (logits, target))
            if (
                formula is not UNCHANGED
                or backend_for(logits) == REFERENCE
                or not (guard and guard.lets_run(call))
            ):
                return None
            return into_gradient(logits, target, grad.float(), ignore_index, smoothing)

        return replace(self._scoring(losses), in_place=in_place)

    def _scoring(self, score: Callable[[Sequence[Tensor], Tensor], Tensor]) -> Scoring:
        return Scoring(score, may_keep=True, own_gemm=self.own_gemm, is_wasteful=self.guard is None)

    def _score_each(
        self,
        lazy: Deferred,
        recipe: Recipe,
        scoring: Scoring,
        plain: _Plain,
        target: Tensor,
        dtype: torch.dtype,
        sign: int = 1,
        may_wait: bool = False,
    ) -> Tensor:
        """A number for each row, times the sign. It is deferred where `padding` has left the row out.

        Only with targets that are known to be valid may the scores wait until they are read.
        """
        packing = selection.packing_of(recipe)
        chosen, layout = selection.existing(recipe, packing) if packing else (None, None)
        if layout and not layout.size:
            chosen = layout = None
        is_deferred = layout is not None and layout.size < layout.count
        # A mask often follows, and then the rows that it wipes out need no score.
        waits = may_wait and is_deferred and target.is_cpu
        scores, postponed = self._score(lazy, recipe, scoring, plain, target, chosen, waits)
        result = (scores if sign > 0 else -scores).to(dtype)
        if layout is None or not is_deferred:
            return result
        axis, family = recipe.axis, cast(Logits, lazy.family)

        def of_all_rows(logits: Tensor, target: Tensor) -> list[Tensor]:
            return [(sign * plain(logits.movedim(axis, -1).reshape(len(target), -1), target)).to(dtype)]

        deferred = functions.deferred_call(
            recipe.sources[0].term.x, of_all_rows, [lazy, target], result, layout
        )
        if postponed:

            def of_some_rows(slots: Tensor) -> Tensor:
                self._count(family, 0, len(slots))
                return (sign * postponed.scores(slots)).to(dtype)

            rows.postpone(deferred, of_some_rows)
        return deferred

    def _score(
        self,
        lazy: Deferred,
        recipe: Recipe,
        scoring: Scoring,
        plain: _Plain,
        target: Tensor,
        chosen: Chosen | None,
        waits: bool = False,
    ) -> tuple[Tensor, Postponed | None]:
        """`target` has an entry for each of the tensor's rows, of which those in `chosen` are scored."""
        family, terms = cast(Logits, lazy.family), [source.term for source in recipe.sources]
        offered, positions = len(terms[0].x), chosen and chosen.positions
        where = chosen.rows if chosen else None if recipe.is_whole else recipe.rows.flatten()
        target = target[positions] if chosen else target.clone()  # the caller may write to its own
        if not (scoring.is_summed or scoring.picks):
            scoring = replace(scoring, classes=selection.classes([term.x for term in terms], where, target))
        terms = [term._replace(x=selection.inputs_at(term.x, where)) for term in terms]
        with torch.set_grad_enabled(torch.is_grad_enabled() and lazy.requires_grad):
            postponed = Postponed(scoring, terms, target) if waits else None
            result = in_chunks(postponed or scoring, terms, target)
            if result.requires_grad:
                detour = _Detour(family, recipe.formula, plain, lazy.shape, recipe.axis)
                result = _Switch.apply(
                    detour, result, lazy, target, positions, *(t for term in terms for t in term)
                )
        self._count(family, offered, 0 if scoring.picks or waits else len(target))
        return result, postponed

    def _count(self, family: Logits, offered: int, computed: int) -> None:
        if not family.was_scored:
            family.was_scored, family.skipped = True, offered
            self.outcome.calls += 1
            self.outcome.count_rows(offered, offered)
            self.outcome.default_reason = "the output layer and the loss, in chunks"
        computed = min(computed, family.skipped)
        family.skipped -= computed
        self.outcome.count_rows(0, -computed)


def _has_room_for_gradients(lazy: Deferred, recipe: Recipe) -> bool:
    """Early gradients and the weights' copies must fit into the log-probabilities that stock keeps."""
    return sum(2 * s.term.weight.nbytes for s in recipe.sources if s.term.weight.requires_grad) <= lazy.nbytes


def _before_log_softmax(formula: Formula) -> Formula | None:
    return (formula.before_cast or formula).before_log_softmax


def _at_columns(values: Tensor, columns: Tensor) -> Tensor:
    return values.gather(1, columns[:, None])[:, 0]


def _can_bypass(lazy: Deferred, recipe: Recipe) -> bool:
    needs_grad = torch.is_grad_enabled() and lazy.requires_grad
    if not lazy.numel() or (needs_grad and (not recipe.is_recorded or lazy.family.is_watched)):
        return False
    # A recomputation might find the logits computed, and take another path.
    return not (is_checkpointed() or (needs_original_ops() and not lazy.is_meta))


def _is_index(index: object, lazy: Deferred, shape: torch.Size) -> bool:
    return type(index) is Tensor and (index.dtype, index.device, index.shape) == (
        torch.int64,
        lazy.device,
        shape,
    )


def _is_class_axis(dim: object, lazy: Deferred, recipe: Recipe) -> bool:
    return isinstance(dim, int) and dim in (recipe.axis, recipe.axis - lazy.dim())


@dataclass(frozen=True)
class _Detour:
    """What it takes to find the gradient of the lazy tensor itself. It holds no tensor."""

    family: Logits
    formula: Formula
    score: _Plain
    shape: torch.Size
    axis: int


class _Switch(torch.autograd.Function):
    """Sends a score's gradient past the logits, or through them if someone has since asked for theirs."""

    @staticmethod
    def forward(ctx: Any, detour: _Detour, result: Tensor, lazy: Tensor, *saved: Any) -> Tensor:
        ctx.detour = detour
        ctx.save_for_backward(*saved)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        detour, rest = ctx.detour, [None] * (len(ctx.needs_input_grad) - 3)
        if not detour.family.needs_gradient():
            return None, grad, None, *rest
        (target, chosen, *tensors), again = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            values = detour.formula.apply([nn.functional.linear(*term) for term in as_terms(tensors)])
            scores = detour.score(values, target)
            weights = grad.to(scores.dtype).expand(scores.shape)
            (found,) = torch.autograd.grad(scores, values, weights, create_graph=again)
        leading = [size for axis, size in enumerate(detour.shape) if axis != detour.axis]
        if chosen is not None:
            found = found.new_zeros((torch.Size(leading).numel(), found.shape[1])).index_copy(
                0, chosen, found
            )
        return None, None, found.view(*leading, -1).movedim(-1, detour.axis).contiguous(), *rest
