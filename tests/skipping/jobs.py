"""Small fine-tuning jobs, and their comparison with stock."""

import copy
import warnings

import peft
import torch
import transformers
from torch import nn

from tests.helpers import as_stock, assert_same, feature, needs, only

#: With these, a feature that finds nothing to do is no error, and a check that fails still is.
AUTO = dict.fromkeys(("ignored_labels", "padding", "attention", "cross_entropy"), "auto")
needs_lazy_logits = needs("torch", "2.6")
needs_packing = needs("torch", "2.10"), needs("transformers", "5.0")
SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}


def model_of(kind, head="CausalLM", **changes):
    """One of transformers' models, small, and otherwise with its default config."""
    torch.manual_seed(0)
    sizes = SIZES | {"num_attention_heads": 4, "initializer_range": 0.2}
    if hasattr(transformers.AutoConfig.for_model(kind), "num_key_value_heads"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def with_lora(model, dropout=0.0, **settings):
    """Its adapters do not start at zero, so that all of them get a gradient."""
    settings = {
        "target_modules": "all-linear",
        "lora_dropout": dropout,
        "init_lora_weights": False,
    } | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def checkpointed(model, reentrant=False):
    with warnings.catch_warnings():  # Newer releases prefer a name that older ones lack.
        warnings.simplefilter("ignore", FutureWarning)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def batch_of(step, side="right", rows=4, shared=0, pad=0):
    """Each step has other lengths. Sequences begin with `shared` equal tokens, and end with labels."""
    generator = torch.Generator().manual_seed(step)
    length = 14 + step % 5 + shared
    tokens = torch.randint(3, 96, (rows, length), generator=generator)
    tokens[:, :shared] = tokens[0, :shared].clone()
    ends = torch.randint(shared + 3, length - 3, (rows, 1), generator=generator)
    ends[0] = length
    mask = torch.arange(length) < ends
    is_labelled = mask & (torch.arange(length) >= (ends + shared) // 2)
    batch = {
        "input_ids": tokens.masked_fill(~mask, pad),
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~is_labelled, -100),
    }
    if side == "left":
        order = (torch.arange(length) + ends) % length
        batch = {name: t.gather(1, order) for name, t in batch.items()}
    return batch


def groups_of(step, side="right", has_positions=False, is_padded=True):
    """Two prompts behind one system prompt, with three answers each. Two of those begin alike.

    With `side="left"`, the prompts end in one column, as in GRPO.
    """
    generator = torch.Generator().manual_seed(step)

    def words(count):
        return torch.randint(3, 96, (count,), generator=generator)

    system, rows = words(5 + step % 3), []
    for extra in (4, 2 if is_padded else 4):
        prompt, opening = torch.cat([system, words(extra)]), words(2)
        start = 4 - extra if side == "left" else 0
        for answer in (
            [opening, words(5)],
            [opening, words(2 if is_padded else 5)],
            [words(4 if is_padded else 7)],
        ):
            tokens = torch.cat([prompt, *answer])
            labels = tokens.masked_fill(torch.arange(len(tokens)) < len(prompt), -100)
            margins = start, len(system) + 11 - start - len(tokens)
            rows.append([nn.functional.pad(tokens, margins), nn.functional.pad(labels, margins, value=-100)])
    tokens, labels = (torch.stack(column)[[3, 0, 4, 1, 2, 5]] for column in zip(*rows, strict=True))
    batch = {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}
    return batch | ({"position_ids": ((tokens != 0).cumsum(1) - 1).clamp(min=0)} if has_positions else {})


def unlabelled(batch):
    return {name: t for name, t in batch.items() if name != "labels"}


def own_loss(**settings):
    return lambda model, step: model(**batch_of(step, **settings)).loss


def causal_loss(logits, labels):
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def one_step(model, loss_of, step):
    """The loss, the gradients, and with the buffers the state of the random generator."""
    torch.manual_seed(step)
    model.zero_grad()
    loss = loss_of(model, step)
    loss.backward()
    return loss.detach(), [p.grad for p in model.parameters()], [*model.buffers(), torch.get_rng_state()]


class Pair:
    """A model, accelerated and stock. `follow` trains both and compares every step."""

    def __init__(self, model, **options):
        self.stock = copy.deepcopy(model)
        self.model = only(model, **AUTO | options)
        self._optimizer, self.steps = torch.optim.SGD(model.parameters(), 0.02), 0

    def follow(self, loss_of, steps=3, tolerance=1e-4):
        for _ in range(steps):
            self.stock.load_state_dict(self.model.state_dict())
            expected = as_stock(one_step, self.stock, loss_of, self.steps)
            assert_same(one_step(self.model, loss_of, self.steps), expected, tolerance)
            self._optimizer.step()
            self.steps += 1
        return self


def follows(model, loss_of, steps=3, tolerance=1e-4, **options):
    return Pair(model, **options).follow(loss_of, steps, tolerance)


def packs(model, loss_of, steps=3, tolerance=1e-4, **options):
    """Also asserts that blocks were packed, and that nothing had to be computed after all."""
    pair = follows(model, loss_of, steps, tolerance, padding=True, **options)
    assert skipped("padding") and not feature("padding")["fills"], feature("padding")["reason"]
    return pair


def merges(model, loss_of, steps=3, tolerance=1e-4, **options):
    """Also asserts that every step merged rows, and that nothing had to be computed after all."""
    pair = follows(model, loss_of, steps, tolerance, shared_prefix=True, **options)
    found = feature("shared_prefix")
    assert found["calls"] >= steps and found["rows_skipped"] and not found["fills"], found["reason"]
    return pair


def skipped(name):
    """The rows that a feature has left out."""
    return feature(name).get("rows_skipped", 0)


class Encoder(nn.Module):
    """A hand-written classifier on torch's own layers."""

    def __init__(self, batch_first=True, **settings):
        super().__init__()
        self.batch_first, self.embedding, self.head = batch_first, nn.Embedding(96, 32), nn.Linear(32, 3)
        # At ReLU's kink, rounding would change a gradient.
        layer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=batch_first, **settings)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens, pools_padding=False):
        x, is_padding = self.embedding(tokens), tokens == 0
        x = self.encoder(x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=is_padding)
        x = x if self.batch_first else x.transpose(0, 1)
        return self.head((x if pools_padding else x.masked_fill(is_padding[..., None], 0)).mean(1))


def classify(side="right", **settings):
    def loss_of(model, step):
        logits = model(batch_of(step, side)["input_ids"], **settings)
        return nn.functional.cross_entropy(logits, torch.arange(4) % 3)

    return loss_of
