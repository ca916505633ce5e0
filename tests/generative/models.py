"""Random models and batches. Each model takes a batch, and gives its logits, hidden states and own loss."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.generative.layers import IMAGES, TOKENS, conv
from tests.invisible.models import Attention, Mlp, Norm
from tests.skipping.jobs import batch_of, groups_of, model_of, with_lora

CLASSES = 96


def turn_dropout_off(model):
    """As trainers for DPO and RL do."""
    for module in model.modules():
        if hasattr(module, "p"):
            module.p = 0.0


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


class MaskedBlock(nn.Module):
    """Attention as people write it, with the padding hidden in one of `MASKINGS`."""

    def __init__(self, tokens, masking, is_causal):
        super().__init__()
        self.norm, self.projection, self.mlp = nn.LayerNorm(16), nn.Linear(16, 48), Mlp()
        self.layers = nn.Sequential(*(TOKENS[name]() for name in tokens))
        self.masking, self.is_causal, self.p = masking, is_causal, 0.1

    def forward(self, x, is_real):
        q, k, v = self.projection(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        visible, positions = is_real[:, None, None], torch.arange(x.shape[1])
        if self.is_causal:  # each query sees itself, or the first token if it is padding
            first = is_real.cumsum(1).eq(1).logical_and(is_real)[:, None, None]
            visible = visible & ((positions <= positions[:, None]) | first)
        x = x + MASKINGS[self.masking](q, k, v, visible, self.p * self.training).transpose(1, 2).flatten(2)
        return x + 0.5 * self.layers(self.mlp(x))


def written_out(hide):
    return lambda q, k, v, visible, p: F.dropout(hide(q @ k.transpose(2, 3) / 3, visible).softmax(-1), p) @ v


MASKINGS = {
    "boolean": F.scaled_dot_product_attention,
    "additive": lambda q, k, v, visible, p: F.scaled_dot_product_attention(q, k, v, ~visible * -1e9, p),
    "filled": written_out(lambda scores, visible: scores.masked_fill(~visible, -torch.inf)),
    "capped": written_out(lambda scores, visible: scores.tanh() + ~visible * torch.finfo().min),
    # These two let a little of the padding through.
    "weak": written_out(lambda scores, visible: scores - 3.0 * ~visible),
    "capped too late": written_out(lambda scores, visible: (scores + ~visible * -1e9).tanh()),
}


class MaskedDecoder(Decoder):
    def __init__(self, tokens, masking, is_causal, has_dropout=True):
        super().__init__([], False)
        self.blocks = nn.ModuleList(MaskedBlock(tokens, masking, is_causal) for _ in range(3))
        if not has_dropout:
            turn_dropout_off(self)

    def forward(self, input_ids, attention_mask, labels, position_ids=None):
        is_real = attention_mask.bool()
        x = hidden = self.blocks[0](self.embedding(input_ids), is_real)
        x, last = self.blocks[1](x, is_real), functools.partial(self.blocks[2], is_real=is_real)
        x = last(x) if self.reentrant is None else checkpoint(last, x, use_reentrant=self.reentrant)
        return Output(self.head(x / 4), hidden)


class Pretrained(nn.Module):
    """One of transformers' architectures."""

    def __init__(self, kind, has_lora, has_dropout=True):
        super().__init__()
        model = model_of(kind, **ARCHITECTURES[kind] | {"initializer_range": 0.1})
        self.model = with_lora(model, 0.0 if kind == "mixtral" else 0.1) if has_lora else model
        if not has_dropout:
            turn_dropout_off(self)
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
GROUPS = {
    "groups": groups_of,
    "groups on the left": functools.partial(groups_of, side="left"),
    "groups with positions": functools.partial(groups_of, side="left", has_positions=True),
    "groups without padding": functools.partial(groups_of, is_padded=False),
}
MODELS = {"vision": Vision, "decoder": Decoder, "transformers": Pretrained, "masked": MaskedDecoder}


def draw_padded_model(random):
    """A model whose blocks get a mask, and a kind of batch with padding."""
    batches = random.choice(["right", "left"])
    if random.random() < 0.5:
        return ("transformers", random.choice(list(ARCHITECTURES)), random.random() < 0.25), batches
    tokens = random.choices(list(TOKENS), k=random.choice([0, 0, 1, 2]))
    return ("masked", tokens, random.choice(list(MASKINGS)), random.random() < 0.5), batches


def draw_merging_model(random):
    """A causal model, in most cases without dropout, and a kind of batch whose examples begin alike."""
    batches, has_dropout = random.choice(list(GROUPS)), random.random() < 0.1
    if random.random() < 0.6:
        kind = random.choice([kind for kind in ARCHITECTURES if kind != "bert"])
        return ("transformers", kind, random.random() < 0.3, has_dropout), batches
    tokens = random.choices(list(TOKENS), k=random.choice([0, 0, 1, 2]))
    return ("masked", tokens, random.choice(list(MASKINGS)), True, has_dropout), batches


def draw_vision_model(random, least=0):
    images = random.choices(list(IMAGES), k=random.randint(least, least + 6))
    return "vision", images, random.choices(list(TOKENS), k=random.randint(0, 3))


def draw_model(random):
    """Its name and arguments, and the kind of its batches."""
    name = random.choice(["vision", "decoder", "transformers"])
    if name == "vision":
        return draw_vision_model(random), "images"
    tokens = random.choices(list(TOKENS), k=random.randint(0, 3))
    batches = random.choice(list(BATCHES)[1:])
    if name == "decoder":
        return (name, tokens, random.random() < 0.3), batches
    kinds = [kind for kind in ARCHITECTURES if kind in transformers.CONFIG_MAPPING]
    return (name, random.choice(kinds), random.random() < 0.25), batches
