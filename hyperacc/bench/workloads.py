"""The models and batches of the training-step benchmark."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]
    loss: Callable[[Any, Tensor, Tensor], Tensor]
    #: Steps in one timed turn, so that a turn is long enough to time.
    steps_per_turn: int = 1


def _llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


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


def _own_loss(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=inputs, labels=labels).loss


def _classify(model: Any, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs), labels)


WORKLOADS = {
    "llama": Workload(_llama, _tokens, _own_loss),
    "bert": Workload(_bert, lambda: (torch.randint(30522, (8, 128)), torch.randint(2, (8,))), _own_loss),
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
