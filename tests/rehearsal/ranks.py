"""Fine-tunes on two ranks of the simulated device, stock and accelerated, and compares every step.

Its arguments are the ways to distribute. Each leaves its report in a file.
"""

import functools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import hyperacc
from tests import clean_exit, second_device  # noqa: F401
from tests.helpers import as_stock, assert_same
from tests.rehearsal import gpu
from tests.second_device.collectives import BACKEND
from tests.skipping.jobs import model_of


def ddp(model, change):
    return torch.nn.parallel.DistributedDataParallel(change(model))


def sharded(model):
    """As Accelerate does it: the last norm and the output layer are one unit, with hooks of their own."""
    for unit in (*model.model.layers, model.model.embed_tokens):
        fully_shard(unit, mesh=mesh)
    fully_shard([model.model.norm, model.lm_head], mesh=mesh, reshard_after_forward=False)
    return fully_shard(model, mesh=mesh)


def fsdp2(model, change):
    return sharded(change(model))


def fsdp2_first(model, change):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return change(sharded(model))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def train(way, change):
    model = way(model_of("llama", num_hidden_layers=3).to(gpu.DEVICE), change)
    optimizer = change(torch.optim.AdamW(model.parameters(), 0.01, eps=0.01))
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(3):
        tokens = torch.randint(3, 96, (2, 28), generator=generator).to(gpu.DEVICE)
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        yield loss.detach(), [whole(p.grad) for p in model.parameters()], [*map(whole, model.parameters())]


WAYS = {
    "ddp": (ddp, {}),
    "fsdp2": (fsdp2, {}),
    "fsdp2_first": (fsdp2_first, {}),
    "fsdp2_eager": (fsdp2, {"compile": False}),
    "ddp_recomputed": (ddp, {"recompute": True, "compile": False}),
    "fsdp2_recomputed": (fsdp2, {"recompute": True}),
}

second_device.install()
dist.init_process_group(BACKEND)
torch.sim.set_device(dist.get_rank())
mesh = dist.init_device_mesh(gpu.DEVICE, (2,))
for name in sys.argv[1:]:
    way, options = WAYS[name]
    gpu.runs.clear()
    steps = list(train(way, functools.partial(hyperacc.optimize, **gpu.OPTIONS | options)))
    for actual, expected in zip(steps, as_stock(list, train(way, lambda part: part)), strict=True):
        assert_same(actual, expected, 2e-4)
    report = hyperacc.report().to_dict()["features"] | {"runs": gpu.runs}
    Path(f"{name}{dist.get_rank()}.json").write_text(json.dumps(report))
    hyperacc.undo()
dist.destroy_process_group()
