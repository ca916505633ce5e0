"""The benchmark's text jobs as an expert would rewrite them with stock libraries.

A decoder's batch becomes one row without padding, and only the positions that are scored get logits.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.hardware import devices
from hyperacc.tools.bench import workloads
from hyperacc.tools.bench.workloads import PADDING, UNLABELLED

_ATTENTION = "each_sequence"


def _attend_to_each_sequence(
    module: object, q: Tensor, k: Tensor, v: Tensor, mask: None, *, lengths: list[int], **settings: Any
) -> tuple[Tensor, None]:
    """On [1, heads, tokens, width]: in one call where the device has such a kernel, or else in a loop."""
    if torch.__version__ >= "2.11" and devices.adapter(v.device).has_varlen_attention(v.dtype, v.shape[-1]):
        from torch.nn.attention.varlen import varlen_attn

        # Under autocast, RoPE leaves queries and keys in float32. torch 2.11 needs a key for each query head.
        q, k, v = (t[0].transpose(0, 1).to(v.dtype) for t in (q, k, v))
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        offsets, longest, causal = settings["offsets"], max(lengths), (-1, 0)
        result: Any = varlen_attn(
            q, k, v, offsets, offsets, longest, longest, scale=settings["scaling"], window_size=causal
        )
        return result[None], None
    results = [
        F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=settings["scaling"], enable_gqa=True)
        for q, k, v in zip(*(t.split(lengths, 2) for t in (q, k, v)), strict=True)
    ]
    return torch.cat([result.transpose(1, 2) for result in results], 1), None


def _flattened_logits(model: Any, tokens: Tensor, is_scored: Tensor) -> Tensor:
    """The logits that predict the scored tokens, as [scored tokens, vocabulary]."""
    # From a row's first word to its last: an untrained model may sample the padding token in between.
    is_word = tokens != PADDING
    is_real = (is_word.cumsum(1) > 0) & (is_word.flip(1).cumsum(1).flip(1) > 0)
    lengths = is_real.sum(1).tolist()
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return model(
        input_ids=tokens[is_real][None],
        position_ids=positions[is_real][None],
        logits_to_keep=F.pad(is_scored[:, 1:], (0, 1))[is_real].nonzero().flatten(),
        lengths=lengths,
        offsets=torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=tokens.device),
    ).logits[0]


def _log_probabilities(model: Any, tokens: Tensor, is_scored: Tensor) -> Tensor:
    """Of the scored tokens, in their places. The others have zero."""
    found = -F.cross_entropy(_flattened_logits(model, tokens, is_scored), tokens[is_scored], reduction="none")
    return found.new_zeros(tokens.shape).masked_scatter(is_scored, found)


def _fine_tuning_loss(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    has_label = labels != UNLABELLED
    return F.cross_entropy(_flattened_logits(model, tokens, has_label).float(), labels[has_label])


def _policy_loss(model: Any, tokens: Tensor, advantages: Tensor) -> Tensor:
    start = tokens.shape[1] - advantages.shape[1]
    is_answer = F.pad(tokens[:, start:] != PADDING, (start, 0))
    return -(_log_probabilities(model, tokens, is_answer)[:, start:] * advantages).sum() / is_answer.sum()


def _sampled_policy_loss(model: Any, prompts: Tensor, answers: Tensor) -> Tensor:
    """Sampling is transformers' own, which needs its own attention."""
    model.set_attn_implementation("sdpa")
    sampled = workloads.sample_answers(model, prompts, answers)
    model.set_attn_implementation(_ATTENTION)
    return _policy_loss(model, *sampled)


def _preference_loss(models: Any, tokens: Tensor, is_answer: Tensor) -> Tensor:
    return workloads.dpo_loss(models, lambda model: _log_probabilities(model, tokens, is_answer).sum(1))


def _trimmed_loss(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    """The batch is padded only to its longest row. So its dropout masks are not stock's."""
    tokens = tokens[:, : int((tokens != PADDING).sum(1).max())]
    return model(input_ids=tokens, attention_mask=(tokens != PADDING).long(), labels=labels).loss


def _masked_words_loss(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    has_label = labels != UNLABELLED
    return F.cross_entropy(model.cls(model.bert(tokens).last_hidden_state[has_label]), labels[has_label])


Loss = Callable[[Any, Tensor, Tensor], Tensor]
_FLATTENED: dict[str, Loss] = {
    **dict.fromkeys(workloads.FINE_TUNING, _fine_tuning_loss),
    **dict.fromkeys(("grpo", "long_prompt"), _policy_loss),
    "grpo_generate": _sampled_policy_loss,
    "dpo": _preference_loss,
}
#: By workload. In the others, an expert would only tune by hand.
_LOSSES: dict[str, Loss] = _FLATTENED | {"glue": _trimmed_loss, "mlm": _masked_words_loss}


def turn_off_checkpoints(model: torch.nn.Module) -> None:
    for module in model.modules():
        if vars(module).get("gradient_checkpointing"):
            vars(module)["gradient_checkpointing"] = False


def rewrite(workload: str, model: torch.nn.Module) -> Loss:
    """Readies the workload's model, and returns the expert's loss function for it."""
    if workload in _FLATTENED:
        from transformers import AttentionInterface, LlamaForCausalLM

        AttentionInterface.register(_ATTENTION, _attend_to_each_sequence)
        for module in model.modules():
            if isinstance(module, LlamaForCausalLM):
                module.set_attn_implementation(_ATTENTION)
    return _LOSSES.get(workload, workloads.WORKLOADS[workload].loss)
