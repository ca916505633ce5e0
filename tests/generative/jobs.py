"""Draws a whole training job from a seed, runs it, and records all that its script can observe."""

import contextlib
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader

from hyperacc.options import FEATURES
from tests.generative.habits import BEFORE_RECOMPUTATION, HABITS, LOSSES, ON_COPIES, SAMPLING
from tests.generative.layers import AUXILIARY, SETTINGS
from tests.generative.models import (
    BATCHES,
    CLASSES,
    GROUPS,
    MODELS,
    draw_merging_model,
    draw_model,
    draw_padded_model,
    draw_vision_model,
)

STEPS = 4
#: Where a gradient is almost zero, a small `eps` would turn its rounding error into a full step.
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.02, 0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, 1e-3, eps=0.05),
}
#: `dropout` is left out, because it draws other masks on purpose. The others have jobs of their own.
SWITCHES = [
    feature.name
    for feature in FEATURES
    if feature.package in ("ops.transformer", "ops.layers", "passes.model", "passes")
    and feature.name not in ("dropout", "compile", "recompute", "dataloader", "keep_activations", "generate")
]
#: The features that capture blocks, alone and together. So small a budget stands for a full device.
_COMPILING = [{"compile": True, "compile_backend": backend} for backend in ("eager", "aot_eager")]
_RECOMPUTING = [{"recompute": True}, {"memory_budget_mb": 0.01}]
CAPTURING = [*_COMPILING, *_RECOMPUTING, *(a | b for a in _COMPILING for b in _RECOMPUTING)]


@dataclass
class Job:
    model: tuple
    batches: str
    #: None for the model's own.
    loss: str | None
    optimizer: str
    accumulation: int
    autocast: bool
    #: Each has its moment, its name, the steps in which it acts, and the number of its layer.
    habits: list
    options: dict


def draw_job(seed, captures=False, packs=False, merges=False, keeps=False, samples=False, sees=False):
    draw = random.Random(seed)
    model, batches = (draw_merging_model if merges else draw_padded_model if packs else draw_model)(draw)
    if sees:
        model, batches = draw_vision_model(draw, least=4), "images"
    habits = []
    for moment in draw.choices(list(HABITS), (5, 4, 1, 2), k=draw.randint(0, 6)):
        first = draw.randrange(STEPS)
        steps = [first] if moment == "before forward" or draw.random() < 0.5 else [*range(first, STEPS)]
        habits.append((moment, draw.choice(list(HABITS[moment])), steps, draw.randrange(100)))
    options = {name: draw.random() < 0.5 for name in draw.sample(SWITCHES, draw.choice([0, 0, 2, 5]))}
    if packs:
        options["padding"] = True
    if merges:
        options["shared_prefix"] = True
        for _ in range(draw.choice([0, 1, 1, 2])):
            moment, first = draw.choice(list(ON_COPIES)), draw.randrange(STEPS)
            habits.append((moment, draw.choice(list(ON_COPIES[moment])), [first], draw.randrange(100)))
    if keeps:
        habits.append(("before forward", draw.choice(["checkpoint", "reentrant checkpoint"]), [0], 0))
        # Rows that packing computes later have the forward pass's weights and settings.
        if draw.random() < 0.4 and not (packs or merges):
            late = draw.choice(list(BEFORE_RECOMPUTATION))
            habits.append(("after forward", late, [draw.randrange(1, STEPS)], draw.randrange(100)))
    if samples:
        habits.append(("before forward", draw.choice(list(SAMPLING)), [*range(STEPS)], 0))
    if captures:
        options |= draw.choice(CAPTURING)
    loss = None if model[0] == "transformers" and draw.random() < 0.5 else draw.choice(list(LOSSES))
    optimizer, accumulation = draw.choice(list(OPTIMIZERS)), draw.choice([1, 1, 1, 2])
    autocast = draw.random() < 0.2 and not samples  # its rounding would decide tokens
    return Job(model, batches, loss, optimizer, accumulation, autocast, habits, options)


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if value is None or isinstance(value, torch.Tensor) else []


class Run:
    """One run of a job. `seen` has a label and a value for all that it has observed."""

    def __init__(self, job, optimize):
        torch.manual_seed(0)
        SETTINGS["mixing"] = 0.0
        self.job, self.step, self.around_forward = job, 0, contextlib.nullcontext
        self.model = optimize(MODELS[job.model[0]](*job.model[1:]))
        self.optimizer = optimize(OPTIMIZERS[job.optimizer](self.model.parameters()))
        self.loader = optimize(
            DataLoader([*map((BATCHES | GROUPS)[job.batches], range(STEPS * job.accumulation))], None)
        )
        self.layers = list(self.model.modules())[1:]
        self.head = [m for m in self.layers if isinstance(m, nn.Linear) and m.out_features == CLASSES][-1]
        self.seen, self.kept, self.handles, self.after_backward, self.bank = [], [], [], [], None

    def see(self, label, value):
        for tensor in tensors_in(value):
            facts = None if tensor is None else (tensor.dtype, tensor.shape, strides_of(tensor))
            self.seen.append((f"step {self.step}: {label}", facts, facts and tensor.detach().clone()))

    def keep(self, label, value):
        """It is read only when training has ended."""
        self.kept.append((f"{label} of step {self.step}", value))

    def act(self, moment):
        for when, name, steps, layer in self.job.habits:
            if when == moment and self.step in steps:
                habits = HABITS[when] | ON_COPIES.get(when, {}) | BEFORE_RECOMPUTATION | SAMPLING
                habits[name](self, self.layers[layer % len(self.layers)])

    def train(self):
        try:
            batches = iter(self.loader)
            for self.step in range(STEPS):
                self.one_step(batches)
        except RuntimeError as error:  # such as an impossible view, or a write to something that was saved
            self.seen.append((f"step {self.step}: an error", (type(error), str(error)[:40]), None))
            return self.seen
        for label, value in self.kept:
            self.see(label, value)
        for name, tensor in self.model.state_dict().items():
            self.see(name, tensor)
        self.seen += [("a class", type(module), None) for module in self.model.modules()]
        self.see("versions", torch.tensor([weight._version for weight in self.model.parameters()]))
        return self.seen

    def one_step(self, batches):
        for _ in range(self.job.accumulation):
            self.batch = next(batches)
            self.act("before forward")
            AUXILIARY.clear()
            with torch.autocast("cpu", enabled=self.job.autocast), self.around_forward():
                self.output = self.model(**self.batch)
                loss_of = LOSSES.get(self.job.loss)
                self.loss = loss_of(self.output.logits, self.batch["labels"]) if loss_of else self.output.loss
            self.loss = self.loss + sum(term for term in AUXILIARY if term.requires_grad)
            self.act("after forward")
            (self.loss / self.job.accumulation).backward()
            self.see("the loss", self.loss)
            while self.after_backward:
                self.after_backward.pop()()
        for name, weight in self.model.named_parameters():
            self.see(f"the gradient of {name}", weight.grad)
        self.act("after backward")
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.act("after the update")
        self.see("buffers", [*self.model.buffers()])
        self.see("the random state", torch.get_rng_state())


def strides_of(tensor):
    """An axis of one entry has no stride that matters."""
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
