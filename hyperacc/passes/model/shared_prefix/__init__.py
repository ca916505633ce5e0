"""`shared_prefix`: what several examples of a causal batch begin with is computed once.

This pass picks the model's calls whose tokens have enough in common, and `origins.py` follows those tokens to
the first block. `packing/` then merges the positions that it can prove equal, and `deferred/summed.py` gives
whoever reads a gradient that of each copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hyperacc.compat.torch import modes
from hyperacc.forward_context import context, needs_original_ops, updated
from hyperacc.passes import host_copies
from hyperacc.passes.base import Declined
from hyperacc.passes.model import blocks
from hyperacc.passes.model.deferred.batch import Saving
from hyperacc.passes.model.packing import Packer, guess, is_packed, transformers_calls
from hyperacc.passes.model.packing.batches import LEAST_MULTIPLIES, Prefixes
from hyperacc.passes.model.shared_prefix.origins import Origins
from hyperacc.runtime import interception
from hyperacc.runtime.backoff import BackOff

#: On auto, the copies must be this share of a batch. Fewer, such as a common first token, do not repay the
#: gathering of each example's keys.
_LEAST_SHARE = 1 / 16


class SharedPrefix(Packer):
    def apply(self, target: nn.Module) -> None:
        self.outcome.count_rows(0, 0)
        self.outcome.count("fills", 0)
        found = blocks.blocks_of(target)
        models = [*filter(interception.can_intercept, _with_embedding(target, found))]
        if not models:
            raise Declined("the model has no embedding before blocks that it repeats")
        # Where `padding` packs the blocks, one graph and one plan serve both features.
        if not any(map(is_packed, found)):
            self.pack(target)
        if not (models := [model for model in models if all(map(is_packed, blocks.blocks_of(model)[:1]))]):
            raise Declined("its first block cannot be packed")
        self._block_size = max(map(blocks.size_of, found))
        #: With and without gradients, as for `padding`.
        self._back_offs = {False: BackOff(), True: BackOff()}
        for model in models:
            if not interception.is_intercepted(model, self.name):
                interception.intercept(model, "forward", self.name, self._around_model, self.edits)
        self.outcome.default_reason = "no batch had enough in common"
        self.outcome.waiting = self.outcome.watching = True

    def _around_model(
        self, proceed: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        candidates = filter(_could_be_tokens, (*args, *kwargs.values()))
        tokens: Any = kwargs.get("input_ids", next(candidates, None))
        if not _could_be_tokens(tokens) or not self._may_act(tokens):
            return proceed(model, *args, **kwargs)
        back_off = self._back_offs[modes.may_lead_to_backward()]
        if not (share := back_off.is_due() and self._guess(tokens, kwargs, back_off)):
            return proceed(model, *args, **kwargs)
        origins = Origins(*tokens.shape)
        saving = Saving(self.outcome, "the copies of a prefix", "blocks compute each prefix once", back_off)
        prefixes = Prefixes(tokens.numel(), share, self.auto, saving, origins.keys_of, origins.stop)
        with updated(prefixes=prefixes), origins.following():
            return proceed(model, *args, **kwargs)

    def _may_act(self, tokens: Tensor) -> bool:
        if self.auto and self.device.is_host and tokens.numel() * self._block_size < LEAST_MULTIPLIES:
            return False
        # channels_last suspends its torch mode around a block, which it can only while that is the innermost.
        if context.prefixes or context.capture or context.stock_layout or Packer in context.entered:
            return False
        return not (context.is_recomputing or needs_original_ops() or self.device.is_capturing())

    def _guess(self, tokens: Tensor, kwargs: dict[str, Any], back_off: BackOff) -> float:
        """The share of the batch that is likely to be copies, or 0 if that is too small."""
        mask: Any = kwargs.get("attention_mask")
        has_mask = (
            host_copies.could_be_mask(mask) and mask.shape == tokens.shape and mask.device == tokens.device
        )
        given = [tokens, mask] if has_mask else [tokens]
        values = [*map(transformers_calls.host_copy, given)]
        must_wait = any(x is None for x in values)
        known: Any = host_copies.fetch(given) if must_wait else values
        has_positions, least = kwargs.get("position_ids") is not None, _LEAST_SHARE if self.auto else 0
        share = guess.share_of_copies(*known, has_positions=has_positions, least=least)
        if must_wait and not share:
            back_off.record(has_paid=False)
        return share

    def after_step(self) -> None:
        self.outcome.waiting = False


def _could_be_tokens(x: Any) -> bool:
    return host_copies.could_be_mask(x) and x.itemsize > 1 and min(x.shape) > 1 and not x.is_meta


def _with_embedding(model: nn.Module, found: list[nn.Module]) -> list[nn.Module]:
    """The innermost modules that hold both an embedding and some of these blocks."""
    ids, in_blocks = set(map(id, found)), {id(part) for block in found for part in block.modules()}

    def within(module: nn.Module) -> list[nn.Module]:
        has_embedding = any(isinstance(m, nn.Embedding) and id(m) not in in_blocks for m in module.modules())
        if not has_embedding or ids.isdisjoint(map(id, module.modules())):
            return []
        inner = [holder for child in module.children() for holder in within(child)]
        return inner or ([] if isinstance(module, blocks.CONTAINERS) else [module])

    return within(model)


PASS = SharedPrefix
