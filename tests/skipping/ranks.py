"""A fine-tuning job on two ranks, which compares each step with stock's.

Its first argument is ddp or fsdp2. A second names a kind of checkpoint, for which rank 1 has little memory.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import hyperacc
from tests import clean_exit  # noqa: F401
from tests.helpers import as_stock, assert_same, close
from tests.skipping.jobs import batch_of, checkpointed, model_of


def wrapped(model):
    if sys.argv[1] == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def step_of(model, optimizer, step):
    batch = batch_of(2 * step + dist.get_rank(), shared=10)
    if (step, dist.get_rank()) == (1, 0):  # only the other rank has rows to merge
        batch = batch_of(step)
    if (step, dist.get_rank()) == (2, 1):
        batch["labels"].fill_(-100)
    optimizer.zero_grad()
    output = model(**batch, num_items_in_batch=20)
    output.loss.backward()
    grads = [p.grad.clone() if sys.argv[1] == "ddp" else p.grad.full_tensor() for p in model.parameters()]
    optimizer.step()
    return (output.loss, grads, []), output.logits


dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2,))
ours, stock = model_of("llama"), model_of("llama")
options = {"strict": True, "padding": True, "shared_prefix": True}
if sys.argv[2:]:
    ours, stock = (checkpointed(model, sys.argv[2] == "reentrant") for model in (ours, stock))
    options["memory_budget_mb"] = (100, 0.2)[dist.get_rank()]
models = wrapped(hyperacc.optimize(ours, **options)), wrapped(stock)
optimizers = [torch.optim.SGD(model.parameters(), 0.02) for model in models]
for step in range(5):
    result, logits = step_of(models[0], optimizers[0], step)
    expected, expected_logits = as_stock(step_of, models[1], optimizers[1], step)
    assert_same(result, expected, 2e-4)
    if step == 4:
        close(logits, expected_logits, 2e-4)
Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(hyperacc.report().to_dict()))
dist.destroy_process_group()
