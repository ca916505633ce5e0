"""Random models and batches. Each model takes a batch, and gives its logits, hidden states and own loss."""

import functools
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.generative.layers import IMAGES, TOKENS, conv
from tests.invisible.models import Attention, Mlp, Norm
from tests.skipping.jobs import batch_of, model_of, with_lora

CLASSES = 96


class Output(NamedTuple):
    logits: torch.Tensor
    hidden: torch.Tensor
    loss: torch.Tensor | None = None


class Vision(nn.Module):
    def __init__(self, images, tokens):
        super().__init__()
        self.features = nn.Sequential(conv(), *(IMAGES[name]() for name in images), conv())
        self.layers = nn.Sequential(*(TOKENS[name]() for name in tokens))
        self.head = nn.Linear(16, CLASSES)

    def forward(self, images, labels):
        hidden = self.layers(self.features(images).flatten(2).transpose(1, 2).contiguous())
        return Output(self.head(hidden), hidden)


class Block(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.norm, self.attention, self.mlp = Norm(), Attention(), Mlp()
        self.layers = nn.Sequential(*(TOKENS[name]() for name in tokens))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + 0.5 * self.layers(self.mlp(x))


class Decoder(nn.Module):
    """A language model as people write it by hand."""

    reentrant = None

    def __init__(self, tokens, is_tied):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 16)
        self.blocks = nn.ModuleList(Block(tokens) for _ in range(3))
        self.head = nn.Linear(16, CLASSES)
        if is_tied:
            self.head.weight = self.embedding.weight

    def gradient_checkpointing_enable(self, settings):
        self.reentrant = settings["use_reentrant"]

    def forward(self, input_ids, attention_mask, labels):
        x = hidden = self.blocks[0](self.embedding(input_ids))
        x, last = self.blocks[1](x), self.blocks[2]
        x = last(x) if self.reentrant is None else checkpoint(last, x, use_reentrant=self.reentrant)
        return Output(self.head(x / 4), hidden)


class Pretrained(nn.Module):
    """One of transformers' architectures."""

    def __init__(self, kind, has_lora):
        super().__init__()
        model = model_of(kind, **ARCHITECTURES[kind] | {"initializer_range": 0.1})
        self.model = with_lora(model, 0.0 if kind == "mixtral" else 0.1) if has_lora else model
        self.gradient_checkpointing_enable = model.gradient_checkpointing_enable

    def forward(self, **batch):
        output = self.model(**batch, output_hidden_states=True)
        return Output(output.logits, output.hidden_states[1], output.loss)


ARCHITECTURES = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gpt2": {},
    "bert": {"head": "MaskedLM"},
    # Every token goes to both experts, so that rounding cannot change its route.
    "mixtral": {"num_local_experts": 2},
}


def image_batch(step):
    generator = torch.Generator().manual_seed(step)
    rows = 2 + step % 2
    labels = torch.randint(-30, CLASSES, (rows, 36), generator=generator)
    images = torch.randn(rows, 16, 6, 6, generator=generator)
    return {"images": images, "labels": labels.masked_fill(labels < 0, -100)}


def dense_batch(step):
    tokens = torch.randint(3, CLASSES, (4, 14), generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


BATCHES = {
    "images": image_batch,
    "dense": dense_batch,
    "right": batch_of,
    "left": functools.partial(batch_of, side="left"),
    "shared": functools.partial(batch_of, shared=8),
}
MODELS = {"vision": Vision, "decoder": Decoder, "transformers": Pretrained}


def draw_model(random):
    """Its name and arguments, and the kind of its batches."""
    name = random.choice(list(MODELS))
    tokens = random.choices(list(TOKENS), k=random.randint(0, 3))
    if name == "vision":
        return (name, random.choices(list(IMAGES), k=random.randint(0, 6)), tokens), "images"
    batches = random.choice(list(BATCHES)[1:])
    if name == "decoder":
        return (name, tokens, random.random() < 0.3), batches
    kinds = [kind for kind in ARCHITECTURES if kind in transformers.CONFIG_MAPPING]
    return (name, random.choice(kinds), random.random() < 0.25), batches
