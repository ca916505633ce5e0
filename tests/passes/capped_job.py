"""Trains on ever larger batches under `ulimit -v`, up to the largest that stock can train on."""

import json
import resource
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc.hardware.devices import is_out_of_memory

ROOM, STRIDE = 300 << 20, 512


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 1024), nn.GELU(), nn.Tanh(), nn.Linear(1024, 16))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(8))

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x.square().mean()


def step(model, rows):
    model(torch.randn(rows, 16)).backward()
    model.zero_grad()


def fits(rows):
    try:
        step(stock, rows)
    except RuntimeError as error:
        assert is_out_of_memory(error)
        return False
    return True


torch.set_num_threads(1)
stock, model, small = Model(), Model(), Model()
# What the process imports and starts is mapped before the cap, as it would be under one from the start.
hyperacc.optimize(small, all=False, keep_activations=True)
for rows in (8, 9, 10):
    step(small, rows)
limit = psutil.Process().memory_info().vms + ROOM
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

hyperacc.optimize(model, all=False, keep_activations=True)
outcome, kept, rows = hyperacc.report().features["keep_activations"], [], STRIDE
while True:
    before = outcome.calls
    try:
        step(model, rows)
    except RuntimeError:
        break
    kept.append(outcome.calls - before)
    rows += 0 if len(kept) < 2 else STRIDE if len(kept) < 4 else 6 * STRIDE
assert not fits(rows), f"{rows} rows fit only in stock"
Path("kept.json").write_text(json.dumps(kept))
