"""`attention`: routes for torch's CPU flash attention, which multiplies through MKL."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch.dispatcher import FLASH_ATTENTION, FLASH_ATTENTION_BACKWARD
from hyperacc.guard.route import WORK_PER_VALUE, Result, Route, bucket, randn
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native
from hyperacc.ops.layers.attention import dropout, eager, flash

#: The most heads, queries or keys, and scores in a timed sample. A smaller one would time our Python.
_MAX_HEADS, _MAX_LENGTH, _MAX_SCORES = 64, 384, 8 * 384 * 384
_HEADS_PER_ITEM = 8


class Attention(NamedTuple):
    dtype: torch.dtype
    #: Over the whole batch.
    heads: int
    queries: int
    keys: int
    head_dim: int
    causal: bool
    #: A mask costs torch's kernel more than ours.
    masked: bool


def _describe(
    q: Tensor, k: Tensor, v: Tensor, p: float, causal: bool, mask: Tensor | None
) -> Attention | None:
    if p or not flash.fits(q, k, v, mask):
        return None
    if mask is not None and (causal or mask.dtype == torch.bool or mask.dim() == 3):
        return None
    batch, heads, queries, head_dim = q.shape
    return Attention(q.dtype, batch * heads, queries, k.shape[2], head_dim, causal, mask is not None)


class _Route(Route[Attention]):
    def representative(self, problem: Attention) -> Attention:
        queries, keys = (min(bucket(length), _MAX_LENGTH) for length in (problem.queries, problem.keys))
        enough = -(-flash.MIN_SCORES // (queries * keys))
        heads = min(bucket(problem.heads), _MAX_HEADS, _MAX_SCORES // (queries * keys))
        return problem._replace(heads=max(heads, enough), queries=queries, keys=keys)

    def work(self, problem: Attention) -> int:
        return problem.heads * problem.queries * problem.keys * (2 * problem.head_dim + WORK_PER_VALUE)

    def is_small(self, problem: Attention) -> bool:
        return problem.queries == 1  # in decoding, where each new length would also need a verdict

    def usually_wins(self, problem: Attention) -> bool:
        is_busy = problem.heads >= torch.get_num_threads() and problem.queries >= 32
        return native.is_tuned() and problem.dtype == torch.float32 and is_busy

    def may_lose_badly(self, problem: Attention) -> bool:
        return problem.dtype != torch.float32  # torch may have AMX

    def sample_keywords(self, problem: Attention) -> dict[str, object]:
        if not problem.masked:
            return {}
        hidden = torch.full((problem.queries, problem.keys), -torch.inf, dtype=problem.dtype, device="cpu")
        return {"attn_mask": hidden.triu(1)}

    def _inputs(self, problem: Attention) -> list[Tensor]:
        lengths = problem.queries, problem.keys, problem.keys
        heads = min(problem.heads, _HEADS_PER_ITEM)
        batch, dim = math.ceil(problem.heads / heads), problem.head_dim
        inputs = [randn(batch, n, heads, dim, dtype=problem.dtype, seed=i) for i, n in enumerate(lengths)]
        return [t.transpose(1, 2) for t in inputs]


class Forward(_Route):
    operator = FLASH_ATTENTION

    def describe(
        self, q: Tensor, k: Tensor, v: Tensor, p: float = 0.0, causal: bool = False, **rest: Any
    ) -> Attention | None:
        return _describe(q, k, v, p, causal, rest.get("attn_mask"))

    def run(
        self, problem: Attention, q: Tensor, k: Tensor, v: Tensor, *_: object, **rest: Any
    ) -> Result | None:
        if flash.torch_gives_nan(rest.get("attn_mask")):
            return None
        settings = flash.settings_for(q, k, rest.get("attn_mask"), problem.causal, rest.get("scale"))
        out, stats = flash.forward(settings, q, k, v)
        row_max, total = stats.unbind(3)
        logsumexp = stats.new_empty((len(q), q.shape[2], q.shape[1])).transpose(1, 2)
        # A row that may attend to nothing gets 0, as in torch.
        torch.add(row_max, total.log(), out=logsumexp).masked_fill_(total == 0, 0)
        return (out, logsumexp) if flash.are_finite(out) else None

    def sample(self, problem: Attention) -> tuple[object, ...]:
        return *self._inputs(problem), 0.0, problem.causal


class Backward(_Route):
    operator = FLASH_ATTENTION_BACKWARD

    def describe(
        self, grad: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *saved: Any, **rest: Any
    ) -> Attention | None:
        out, logsumexp, p, causal = saved
        # autograd also calls it where no gradient has arrived.
        fits = grad is not None and grad.shape == out.shape == q.shape and logsumexp.shape == q.shape[:3]
        return _describe(q, k, v, p, causal, rest.get("attn_mask")) if fits else None

    def run(
        self, problem: Attention, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *saved: Any, **rest: Any
    ) -> Result | None:
        out, logsumexp, *_ = saved
        settings = flash.settings_for(q, k, rest.get("attn_mask"), problem.causal, rest.get("scale"))
        stats = logsumexp.new_ones((*q.shape[:3], 2), dtype=torch.float32)
        stats[..., 0] = logsumexp
        grads = flash.backward(settings, grad, q, k, v, out, stats)
        return grads if flash.are_finite(grads[0]) else None

    def sample(self, problem: Attention) -> tuple[object, ...]:
        inputs = self._inputs(problem)
        attend = getattr(torch.ops.aten, FLASH_ATTENTION)
        out, logsumexp = attend(*inputs, 0.0, problem.causal, **self.sample_keywords(problem))
        return inputs[0].flip(2), *inputs, out, logsumexp, 0.0, problem.causal


FUSION = Fusion(
    routes=(Forward(), Backward()),
    find=lambda model, policy: [dropout.SITE, *eager.find(model)],
    serves=lambda layer: isinstance(layer, torch.nn.MultiheadAttention),
)
