"""The models and batches of the training-step benchmark."""

import copy
import functools
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SFT_VOCABULARY, _SFT_ROWS, _LONGEST_PROMPT, _LONGEST_ROW = 8192, 8, 128, 256
_SYSTEM_PROMPT, _LONGEST_ANSWER = 128, 160
_LONG_PROMPT, _SHORT_ANSWER, _DPO_BETA = 1024, 64, 0.1
_BERT_VOCABULARY, _MASK_TOKEN = 30522, 103
_LLAMA_3_VOCABULARY = 128256
PADDING, _FIRST_WORD, UNLABELLED = 0, 1, -100


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[..., tuple[Tensor, Tensor]]
    loss: Callable[[Any, Tensor, Tensor], Tensor]
    #: Steps in one timed turn, so that a turn is long enough to time.
    steps_per_turn: int = 1
    #: Each step has other lengths, and `batch` takes the step's number.
    varies: bool = False
    #: What a user of `torch.compile` would write for this model.
    compile: Callable[[Any], Any] = torch.compile

    def batch_at(self, step: int) -> tuple[Tensor, Tensor]:
        return self.batch(step) if self.varies else self.batch()


def _llama(vocabulary: int = 32000, layers: int = 4, use_cache: bool = False) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=layers,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=use_cache,
    )
    return LlamaForCausalLM(config)


def _llama_with_a_large_vocabulary() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=_LLAMA_3_VOCABULARY, num_hidden_layers=1, **sizes))


def _llama_1b(**changes: int) -> nn.Module:
    """The shape of Llama-3.2-1B, which has 1.24 billion parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": _LLAMA_3_VOCABULARY, "hidden_size": 2048, "intermediate_size": 8192}
    sizes |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaForCausalLM(LlamaConfig(**sizes | changes, tie_word_embeddings=True, use_cache=False))


def _miniature_llama() -> nn.Module:
    sizes = {"vocab_size": _SFT_VOCABULARY, "hidden_size": 32, "intermediate_size": 64}
    return _llama_1b(**sizes, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=1)


def _narrow_llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 24}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, use_cache=False, **sizes))


def _short_rows() -> tuple[Tensor, Tensor]:
    is_real = torch.arange(32) < torch.tensor([[32], [9], [14], [20]])
    tokens = _random_tokens(*is_real.shape, vocabulary=128)
    return tokens.where(is_real, PADDING), tokens.where(is_real, UNLABELLED)


def _small_llama() -> nn.Module:
    return _llama(_SFT_VOCABULARY)


def _checkpointed(model: Any) -> nn.Module:
    with warnings.catch_warnings():  # Newer releases prefer a name that older ones lack.
        warnings.simplefilter("ignore", FutureWarning)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def _checkpointed_llama() -> nn.Module:
    return _checkpointed(_small_llama())


def _llama_with_lora(base: Callable[[], Any] = _small_llama, dropout: float = 0.0) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=16, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(base(), config)


class _PolicyAndReference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy = _small_llama()
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        _checkpointed(self.policy)


def _compile_both(models: _PolicyAndReference) -> nn.Module:
    models.policy.compile()
    models.reference.compile()
    return models


def _moe() -> nn.Module:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 384, "moe_intermediate_size": 192, "num_experts": 32, "num_experts_per_tok": 4}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return Qwen3MoeForCausalLM(
        Qwen3MoeConfig(vocab_size=_SFT_VOCABULARY, num_hidden_layers=4, **sizes, **heads)
    )


def _bert(layers: int = 6, head: str = "BertForSequenceClassification") -> nn.Module:
    import transformers

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    return getattr(transformers, head)(transformers.BertConfig(num_hidden_layers=layers, **sizes))


def _deformable_detr() -> nn.Module:
    from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, ResNetConfig

    resnet18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    config = DeformableDetrConfig(
        backbone_config=ResNetConfig(**resnet18, out_features=["stage2", "stage3", "stage4"]),
        backbone=None,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        encoder_layers=3,
        decoder_layers=3,
        num_queries=100,
        num_labels=20,
    )
    return DeformableDetrForObjectDetection(config)


def _scenes() -> tuple[Tensor, Tensor]:
    """Each object is a class and a box."""
    objects = torch.cat([torch.randint(20, (2, 8, 1)), 0.1 + 0.4 * torch.rand(2, 8, 4)], 2)
    return torch.randn(2, 3, 384, 512), objects


def _detect(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(inputs, labels=[{"class_labels": o[:, 0].long(), "boxes": o[:, 1:]} for o in labels]).loss


def _vision(name: str) -> Workload:
    def model() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name)

    return Workload(model, lambda: (torch.randn(16, 3, 128, 128), torch.randint(1000, (16,))), _classify)


def _unet() -> Any:
    from diffusers import UNet2DModel

    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    }
    return UNet2DModel(sample_size=32, block_out_channels=(64, 128, 256), **blocks)


def _noisy_images() -> tuple[Tensor, Tensor]:
    noise = torch.randn(16, 3, 32, 32)
    return torch.rand_like(noise) + noise, noise


def _denoise(model: Any, images: Tensor, noise: Tensor) -> Tensor:
    return F.mse_loss(model(images, torch.randint(1000, (len(images),), device=images.device)).sample, noise)


def _wav2vec2() -> nn.Module:
    """The base model with a third of its layers. LayerDrop would give each step another amount of work."""
    import numpy
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    numpy.random.seed(0)  # SpecAugment draws its masks there
    return Wav2Vec2ForCTC(Wav2Vec2Config(num_hidden_layers=4, layerdrop=0.0))


def _speech() -> tuple[Tensor, Tensor]:
    """Two seconds at 16 kHz in each row, and their letters."""
    return torch.randn(4, 32000), torch.randint(1, 32, (4, 24))


def _transcribe(model: Any, sound: Tensor, letters: Tensor) -> Tensor:
    return model(sound, labels=letters).loss


def _tokens(vocabulary: int = 32000, rows: int = 4) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(vocabulary, (rows, 256))
    return tokens, tokens


@functools.cache
def lengths() -> dict[str, Any]:
    return json.loads((resources.files("hyperacc.tools.bench") / "lengths.json").read_text())


def _next_lengths(data: str, step: int, count: int) -> Tensor:
    known = lengths()[data]
    return torch.tensor([known[(step * count + row) % len(known)] for row in range(count)])


def _random_tokens(*shape: int, vocabulary: int = _SFT_VOCABULARY) -> Tensor:
    return torch.randint(_FIRST_WORD, vocabulary, shape)


def _answers(data: str, step: int = 0, count: int = _SFT_ROWS) -> tuple[Tensor, Tensor]:
    """Random tokens in the lengths of real prompts and answers, padded on the right. Answers are labelled."""
    rows = _next_lengths(data, step, count)
    prompts = rows[:, :1].clamp(max=_LONGEST_PROMPT)
    ends = (prompts + rows[:, 1:]).clamp(max=_LONGEST_ROW)
    positions = torch.arange(int(ends.max()))
    tokens = _random_tokens(count, len(positions)).masked_fill(positions >= ends, PADDING)
    return tokens, tokens.masked_fill((positions < prompts) | (positions >= ends), UNLABELLED)


def _groups(step: int = 0) -> tuple[Tensor, Tensor]:
    """Two prompts behind one system prompt, padded on the left, with four answers each, padded on the right.

    The second tensor has each answer's advantage at its tokens, and zero at the padding.
    """
    rows = _next_lengths("gsm8k_samples", step, 2)
    system, longest = _random_tokens(_SYSTEM_PROMPT), int(rows[:, 0].max())
    prompts = [F.pad(torch.cat([system, _random_tokens(n)]), (longest - n, 0)) for n in rows[:, 0].tolist()]
    ends = rows[:, 1:].reshape(-1, 1).clamp(max=_LONGEST_ANSWER)
    is_real = torch.arange(int(ends.max())) < ends
    answers = _random_tokens(*is_real.shape) * is_real
    tokens = torch.cat([torch.stack(prompts).repeat_interleave(4, 0), answers], 1)
    return tokens, is_real * torch.randn(len(tokens), 1)


def _policy_loss(model: Any, tokens: Tensor, advantages: Tensor) -> Tensor:
    count, mask = advantages.shape[1], (tokens != PADDING).long()
    logits = model(input_ids=tokens, attention_mask=mask, logits_to_keep=count + 1).logits[:, :-1]
    log_probabilities = logits.log_softmax(-1).gather(-1, tokens[:, -count:, None]).squeeze(-1)
    return -(log_probabilities * advantages).sum() / mask[:, -count:].sum()


def _prompts(step: int = 0) -> tuple[Tensor, Tensor]:
    """The prompts of `_groups`. The second tensor has the length and the advantage of each answer to come."""
    tokens, advantages = _groups(step)
    ends = _next_lengths("gsm8k_samples", step, 2)[:, 1:].flatten().clamp(max=_LONGEST_ROW)
    return tokens[:, : -advantages.shape[1]], torch.stack([ends, advantages[:, 0]], 1)


def sample_answers(model: Any, prompts: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """A batch as `_groups` gives. An untrained model hardly ends an answer, so a stopping criterion does."""
    start, ends = prompts.shape[1], answers[:, :1].long()
    tokens = model.generate(
        input_ids=prompts,
        attention_mask=(prompts != PADDING).long(),
        do_sample=True,
        top_k=0,
        max_new_tokens=_LONGEST_ROW,
        pad_token_id=PADDING,
        use_cache=True,
        stopping_criteria=[lambda tokens, scores: tokens.shape[1] - start >= ends[:, 0]],
    )
    return tokens, (tokens[:, start:] != PADDING) * answers[:, 1:]


def _sampled_policy_loss(model: Any, prompts: Tensor, answers: Tensor) -> Tensor:
    return _policy_loss(model, *sample_answers(model, prompts, answers))


def _long_prompt() -> tuple[Tensor, Tensor]:
    """As `_groups`, with one prompt and no padding."""
    prompt, answers = _random_tokens(_LONG_PROMPT), _random_tokens(_SFT_ROWS, _SHORT_ANSWER)
    advantages = torch.randn(_SFT_ROWS, 1).repeat(1, _SHORT_ANSWER)
    return torch.cat([prompt.expand(_SFT_ROWS, -1), answers], 1), advantages


def _preferences(step: int = 0) -> tuple[Tensor, Tensor]:
    """Four prompts with their chosen answers, and again with the rejected ones. Answers are marked."""
    rows = _next_lengths("gsm8k_samples", step, 4)
    prompts = rows[:, :1].repeat(2, 1)
    ends = prompts + rows[:, 1:3].t().reshape(-1, 1).clamp(max=_LONGEST_ANSWER)
    positions = torch.arange(int(ends.max()))
    tokens = _random_tokens(len(ends), len(positions))
    tokens = tokens[:4].repeat(2, 1).where(positions < prompts, tokens)
    return tokens.where(positions < ends, PADDING), (prompts <= positions) & (positions < ends)


def _preference_loss(models: Any, tokens: Tensor, is_answer: Tensor) -> Tensor:
    def scores(model: Any) -> Tensor:
        logits = model(input_ids=tokens, attention_mask=(tokens != PADDING).long()).logits[:, :-1]
        return (logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1) * is_answer[:, 1:]).sum(1)

    return dpo_loss(models, scores)


def dpo_loss(models: Any, scores: Callable[[Any], Tensor]) -> Tensor:
    """`scores` gives a model's log-probability of each answer: the chosen ones, and then the rejected."""
    with torch.no_grad():
        reference = scores(models.reference)
    chosen, rejected = (scores(models.policy) - reference).chunk(2)
    return -F.logsigmoid(_DPO_BETA * (chosen - rejected)).mean()


def _pairs(step: int = 0) -> tuple[Tensor, Tensor]:
    is_real = torch.arange(128) < _next_lengths("mrpc", step, 16)[:, None]
    return _random_tokens(16, 128, vocabulary=_BERT_VOCABULARY) * is_real, torch.randint(2, (16,))


def _masked_words() -> tuple[Tensor, Tensor]:
    tokens, is_hidden = _random_tokens(8, 128, vocabulary=_BERT_VOCABULARY), torch.rand(8, 128) < 0.15
    return tokens.masked_fill(is_hidden, _MASK_TOKEN), tokens.masked_fill(~is_hidden, UNLABELLED)


def _padded_loss(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=inputs, attention_mask=(inputs != PADDING).long(), labels=labels).loss


def _own_loss(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=inputs, labels=labels).loss


def _classify(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs), labels)


WORKLOADS = {
    "sft": Workload(_small_llama, functools.partial(_answers, "instructions"), _padded_loss, varies=True),
    "sft_lora": Workload(
        _llama_with_lora, functools.partial(_answers, "instructions"), _padded_loss, varies=True
    ),
    "sft_gsm8k": Workload(_small_llama, functools.partial(_answers, "gsm8k"), _padded_loss, varies=True),
    "sft_checkpointed": Workload(
        _checkpointed_llama, functools.partial(_answers, "instructions"), _padded_loss, varies=True
    ),
    "lora_checkpointed": Workload(
        functools.partial(_llama_with_lora, _checkpointed_llama, dropout=0.05),
        functools.partial(_answers, "instructions"),
        _padded_loss,
        varies=True,
    ),
    "sft_single": Workload(
        _checkpointed_llama, functools.partial(_answers, "gsm8k", count=1), _padded_loss, varies=True
    ),
    "grpo": Workload(_small_llama, _groups, _policy_loss, varies=True),
    "grpo_generate": Workload(_checkpointed_llama, _prompts, _sampled_policy_loss, varies=True),
    "dpo": Workload(_PolicyAndReference, _preferences, _preference_loss, varies=True, compile=_compile_both),
    "long_prompt": Workload(_small_llama, _long_prompt, _policy_loss),
    "glue": Workload(lambda: _bert(4), _pairs, _padded_loss, varies=True),
    "mlm": Workload(lambda: _bert(4, "BertForMaskedLM"), _masked_words, _own_loss),
    "llama": Workload(_llama, _tokens, _own_loss),
    "moe": Workload(_moe, functools.partial(_tokens, _SFT_VOCABULARY), _own_loss),
    "bert": Workload(
        _bert, lambda: (torch.randint(_BERT_VOCABULARY, (8, 128)), torch.randint(2, (8,))), _own_loss
    ),
    "resnet50": _vision("resnet50"),
    "mobilenet_v3_large": _vision("mobilenet_v3_large"),
    "convnext_tiny": _vision("convnext_tiny"),
    "unet": Workload(_unet, _noisy_images, _denoise),
    "wav2vec2": Workload(_wav2vec2, _speech, _transcribe),
    "deformable_detr": Workload(_deformable_detr, _scenes, _detect),
    "tiny": Workload(
        lambda: nn.Sequential(nn.Linear(16, 32), nn.RMSNorm(32), nn.GELU("tanh"), nn.Linear(32, 4)),
        lambda: (torch.randn(4, 16), torch.randint(4, (4,))),
        _classify,
        steps_per_turn=100,
    ),
    "sft_1b": Workload(
        _llama_1b,
        functools.partial(_answers, "instructions", count=16),
        _padded_loss,
        steps_per_turn=5,
        varies=True,
    ),
    "sft_miniature": Workload(
        _miniature_llama, functools.partial(_answers, "instructions", count=2), _padded_loss
    ),
}
#: These run only when they are named. The first needs a large GPU, and the second rehearses it without one.
ONLY_BY_NAME = ("sft_1b", "sft_miniature")
#: A Llama learns the answers in padded rows.
FINE_TUNING = (*(name for name in WORKLOADS if name.startswith("sft")), "lora_checkpointed")
LLAMAS = (*FINE_TUNING, "grpo", "grpo_generate", "dpo", "long_prompt", "llama")
#: Its launches and its host time are measured.
NARROW_LLAMA = Workload(_narrow_llama, _short_rows, _padded_loss)
#: Its memory is measured, not its time.
LARGE_VOCABULARY = Workload(
    _llama_with_a_large_vocabulary, functools.partial(_tokens, _LLAMA_3_VOCABULARY, 8), _own_loss
)


def deep_llama(layers: int) -> Workload:
    """The fine-tuning decoder with more layers, and otherwise transformers' default config."""
    model = functools.partial(_llama, _SFT_VOCABULARY, layers, use_cache=True)
    return Workload(model, functools.partial(_tokens, _SFT_VOCABULARY), _own_loss)
