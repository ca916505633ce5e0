"""Logits that are computed when they are read.

They stand below autograd, so the graph that torch records is stock's own. A short list of functions gives
lazy logits again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import modes, subclass
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.ops.transformer.linear_cross_entropy.projection import Term
from hyperacc.passes.model.deferred.tensor import METADATA, Deferred, Family, call_as, deferred_in, replaced
from hyperacc.passes.model.ignored_labels import recipes
from hyperacc.passes.model.ignored_labels.recipes import Promise, Source

aten = torch.ops.aten

#: These functions read values only through ATen operators.
_MAY_STAY_LAZY = """
    view view_as reshape flatten unflatten squeeze unsqueeze contiguous clone transpose permute t T mT
    movedim __getitem__ narrow select index_select unbind split chunk to type_as float double half bfloat16
    cpu add sub mul div true_divide neg tanh sigmoid clamp log_softmax __truediv__ __rsub__
"""
_LAZY_FUNCTIONS = {*_MAY_STAY_LAZY.split(), *METADATA}


class Logits(Family):
    """The lazy tensors that follow from one product. Each has a `recipes.Promise` until they are computed."""

    address_error = (
        "Compiled code asked for the address of logits that hyperacc has not computed yet. Pass it "
        "`logits.detach()`, or set ignored_labels=False (HA_USE_IGNORED_LABELS=0)."
    )

    def __init__(self, score: Callable[..., Tensor | None], on_read: Callable[[Logits], None]) -> None:
        super().__init__()
        #: `score(name, *args, **kwargs)` answers a torch function without the values, or returns None.
        self.score, self._on_read = score, on_read
        self.was_scored = False
        #: The rows that the report has counted as skipped.
        self.skipped = 0

    def absorb(self, other: Family) -> bool:
        """Joins two, as for the sum of a layer and its adapter. Refuses if a loss already refers to one."""
        if other is not self:
            if not isinstance(other, Logits) or other.was_scored or other.is_watched:
                return False
            for member in other.members():
                self.add(member)
            other._members.clear()
        return True

    def needs_gradient(self) -> bool:
        with subclass.as_base_class():  # `backward(inputs=...)` retains gradients without telling Python
            return self.is_watched or any(member.retains_grad for member in self.members())

    def excess_bytes(self) -> int:
        """How much more memory the members hold than they would in stock."""
        promises = [promise for member in self.members() if (promise := member.promise)]
        sources = {source for promise in promises for source in promise.recipe.sources}
        storages = {id(promise.storage): promise.storage.nbytes for promise in promises}
        return sum(source.nbytes for source in sources) - sum(storages.values())

    def answer(self, member: Deferred, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.score(name, *args, **kwargs) if args and args[0] is member else None

    def prepare(self, member: Deferred, name: str | None) -> None:
        if name not in _LAZY_FUNCTIONS:
            self.compute()

    def _fill(self) -> None:
        for member in self.members():
            if promise := member.promise:
                with subclass.as_base_class(), subclass.outside_the_job(promise.recipe.rows.device):
                    member.show(promise.result())
        self._on_read(self)

    def derive(self, op: Any, args: Any, kwargs: dict[str, Any], function: str | None) -> Any:
        # Autograd detaches a saved tensor to unpack it, also where no gradient will need its values.
        is_known = function in _LAZY_FUNCTIONS or (op is aten.detach.default and modes.in_backward())
        lazies = deferred_in([args, kwargs])
        if not is_known or torch.is_inference_mode_enabled() or any(lazy.promise is None for lazy in lazies):
            return None
        if subclass.written(op, args, kwargs) or not all(self.absorb(lazy.family) for lazy in lazies):
            return None
        found = recipes.derive(op, replaced(args, "promise"), replaced(kwargs, "promise"))
        if isinstance(found, list):
            return [self.promised(promise) for promise in found]
        return found and self.promised(found)

    def snapshot(self, member: Deferred) -> Callable[[], Tensor] | None:
        return member.promise and functools.partial(recipes.values_of, member.promise.recipe)

    def promised(self, promise: Promise) -> Deferred:
        lazy = self.new_member(promise.geometry, promise.recipe.rows.device)
        lazy.promise = promise
        return lazy


class _DeferProduct(modes.OwnDispatchMode):
    """Answers the matrix product within `F.linear` with lazy logits, after autocast and autograd."""

    def __init__(self, family: Logits) -> None:
        super().__init__()
        self._family = family
        self.operands: tuple[Tensor, Tensor, Tensor | None] | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (aten.mm.default, aten.addmm.default) and len({t.dtype for t in args}) == 1:
            *bias, x, columns = args
            self.operands = x, columns, next(iter(bias), None)
            self.source = Source(Term(x, columns.t(), self.operands[2]))
            return self._family.promised(recipes.of_product(self.source))
        return op(*args, **(kwargs or {}))


def linear(
    family: Logits, x: Tensor, weight: Tensor, bias: Tensor | None, clone: Callable[[Tensor], Tensor]
) -> Tensor:
    """`F.linear`, lazily. The shapes must fit. `clone` copies the weight."""
    x, dtype = x.contiguous(), autocast_dtype(x)  # or torch might add the bias in place
    if (
        isinstance(x, Deferred) and dtype and x.dtype != torch.float64
    ):  # autocast's cast would read all its rows
        x = x.to(dtype)
    # The logits get copies, because an optimizer may change the weights and FSDP may free them. What
    # autocast casts is a copy already.
    own = None if dtype and weight.dtype not in (dtype, torch.float64) else clone(weight)
    with subclass.as_base_class(), _DeferProduct(family) as mode:
        logits = call_as("view", nn.functional.linear, x, weight, bias)
    if mode.operands:
        rows, columns, cast_bias = mode.operands
        own = columns.t() if own is None else own
        mode.source.term = Term(rows.clone(), own, None if cast_bias is None else cast_bias.clone())
    return logits
