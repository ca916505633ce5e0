"""The benchmark's text jobs as an expert would rewrite them with stock libraries."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.tools.bench.workloads import PADDING, UNLABELLED

_ATTENTION = "each_sequence"


def _attend_to_each_sequence(
    module: object, q: Tensor, k: Tensor, v: Tensor, mask: None, *, lengths: list[int], **settings: Any
) -> tuple[Tensor, None]:
    results = [
        F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=settings["scaling"], enable_gqa=True)
        for q, k, v in zip(*(t.split(lengths, 2) for t in (q, k, v)), strict=True)
    ]
    return torch.cat([result.transpose(1, 2) for result in results], 1), None


def _flattened_loss(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    """The batch is one row without padding, and only positions before a label get logits."""
    from transformers import AttentionInterface

    if _ATTENTION not in AttentionInterface():
        AttentionInterface.register(_ATTENTION, _attend_to_each_sequence)
        model.set_attn_implementation(_ATTENTION)
    is_real = tokens != PADDING
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    targets = F.pad(labels[:, 1:], (0, 1), value=UNLABELLED)[is_real]
    labelled = (targets != UNLABELLED).nonzero().flatten()
    logits = model(
        input_ids=tokens[is_real][None],
        position_ids=positions[is_real][None],
        logits_to_keep=labelled,
        lengths=is_real.sum(1).tolist(),
    ).logits
    return F.cross_entropy(logits[0].float(), targets[labelled])


def _trimmed_loss(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    """The batch is padded only to its longest row. So its dropout masks are not stock's."""
    tokens = tokens[:, : int((tokens != PADDING).sum(1).max())]
    return model(input_ids=tokens, attention_mask=(tokens != PADDING).long(), labels=labels).loss


def _masked_words_loss(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    has_label = labels != UNLABELLED
    return F.cross_entropy(model.cls(model.bert(tokens).last_hidden_state[has_label]), labels[has_label])


def turn_off_checkpoints(model: torch.nn.Module) -> None:
    for module in model.modules():
        if vars(module).get("gradient_checkpointing"):
            vars(module)["gradient_checkpointing"] = False


#: By workload. In the others, an expert would only tune by hand.
LOSSES: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("sft", "sft_lora", "sft_gsm8k"), _flattened_loss),
    **dict.fromkeys(("sft_checkpointed", "lora_checkpointed", "sft_single"), _flattened_loss),
    "glue": _trimmed_loss,
    "mlm": _masked_words_loss,
}
