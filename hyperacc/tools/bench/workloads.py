"""The models and batches of the training-step benchmark."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SFT_VOCABULARY, _SFT_ROWS, _LONGEST_PROMPT, _LONGEST_ROW = 8192, 8, 128, 256
_PADDING, _UNLABELLED = 0, -100


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[..., tuple[Tensor, Tensor]]
    loss: Callable[[Any, Tensor, Tensor], Tensor]
    #: Steps in one timed turn, so that a turn is long enough to time.
    steps_per_turn: int = 1
    #: Each step has other lengths, and `batch` takes the step's number.
    varies: bool = False

    def batch_at(self, step: int) -> tuple[Tensor, Tensor]:
        return self.batch(step) if self.varies else self.batch()


def _llama(vocabulary: int = 32000) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def _llama_with_lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model

    model: Any = _llama(_SFT_VOCABULARY)
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def _bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=6)
    return BertForSequenceClassification(config)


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


def _tokens() -> tuple[Tensor, Tensor]:
    tokens = torch.randint(32000, (4, 256))
    return tokens, tokens


@functools.cache
def _instruction_lengths() -> list[list[int]]:
    return json.loads((resources.files("hyperacc.tools.bench") / "lengths.json").read_text())["instructions"]


def _instructions(step: int = 0) -> tuple[Tensor, Tensor]:
    """Random tokens in the lengths of real prompts and answers, padded on the right. Answers are labelled."""
    lengths = _instruction_lengths()
    rows = torch.tensor([lengths[(step * _SFT_ROWS + row) % len(lengths)] for row in range(_SFT_ROWS)])
    prompts = rows[:, :1].clamp(max=_LONGEST_PROMPT)
    ends = (prompts + rows[:, 1:]).clamp(max=_LONGEST_ROW)
    positions = torch.arange(int(ends.max()))
    tokens = torch.randint(_PADDING + 1, _SFT_VOCABULARY, (_SFT_ROWS, len(positions)))
    tokens[positions >= ends] = _PADDING
    return tokens, tokens.masked_fill((positions < prompts) | (positions >= ends), _UNLABELLED)


def _padded_loss(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=inputs, attention_mask=(inputs != _PADDING).long(), labels=labels).loss


def _own_loss(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=inputs, labels=labels).loss


def _classify(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs), labels)


WORKLOADS = {
    "llama": Workload(_llama, _tokens, _own_loss),
    "bert": Workload(_bert, lambda: (torch.randint(30522, (8, 128)), torch.randint(2, (8,))), _own_loss),
    "sft": Workload(lambda: _llama(_SFT_VOCABULARY), _instructions, _padded_loss, varies=True),
    "sft_lora": Workload(_llama_with_lora, _instructions, _padded_loss, varies=True),
    "resnet50": _vision("resnet50"),
    "mobilenet_v3_large": _vision("mobilenet_v3_large"),
    "deformable_detr": Workload(_deformable_detr, _scenes, _detect),
    "tiny": Workload(
        lambda: nn.Sequential(nn.Linear(16, 32), nn.RMSNorm(32), nn.GELU("tanh"), nn.Linear(32, 4)),
        lambda: (torch.randn(4, 16), torch.randint(4, (4,))),
        _classify,
        steps_per_turn=100,
    ),
}
