"""One of two Gloo ranks. It runs every case of test_syncbn.py and saves what it saw."""

import contextlib
import datetime
import functools
import importlib
import importlib.util
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hyperacc
from hyperacc import outcomes
from hyperacc.hardware.backends import use_backend
from hyperacc.ops import SyncBatchNorm
from tests import clean_exit  # noqa: F401
from tests.helpers import feature, only, randomized

BACKENDS = ["cpu", "reference", "triton" if importlib.util.find_spec("triton") else "cpu"]
#: The size of each rank's batch, the other axes, and the layer's arguments.
LAYERS = {
    "even": ((3, 3), (5, 4, 3), {}),
    "uneven": ((1, 6), (19,), {"momentum": None}),
    "first-empty": ((0, 4), (5, 7), {"momentum": 0.3}),
    "last-empty": ((4, 0), (5, 2, 3, 2), {"affine": False}),
    "channels-last": ((2, 5), (11, 3, 4), {"track_running_stats": False}),
}
RULES = [*dict.fromkeys(BACKENDS), "mixed", "swapped", "penalty"]
#: Older compilers cannot trace the collectives.
COMPILES = torch.__version__ >= "2.6"
CASES = [(name, rule) for name in LAYERS for rule in RULES]
CASES += [("channels-last", "compiled"), ("first-empty", "compiled")] * COMPILES
WAYS = ["module", "optimize", *["compile"] * (torch.__version__ >= "2.10"), "accelerate", "shim"]
SPLIT = (2, 5)


def layer_case(name, cls):
    """A layer, and two steps' inputs and output gradients for the joined batch."""
    sizes, shape, settings = LAYERS[name]
    torch.manual_seed(0)
    batches = torch.randn(2, 2, sum(sizes), *shape)
    batches[:, 0, sizes[0] :] += 3  # or the ranks' means would hardly differ
    return randomized(cls(shape[0], **settings)), batches


def run_layer(layer, batches, penalty=False, channels_last=False):
    for x, grad in batches:
        x = x.clone(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        y = layer(x.requires_grad_())
        if penalty:
            torch.autograd.grad(y.sin(), x, grad, create_graph=True)[0].square().sum().backward()
        else:
            y.backward(grad)
    assert y.stride() == x.stride() or not channels_last
    return {
        "y": y.detach(),
        "dx": x.grad,
        "grads": [p.grad for p in layer.parameters()],
        "buffers": [*layer.buffers()],
    }


def layer_on_rank(name, rule, rank):
    layer, batches = layer_case(name, nn.SyncBatchNorm if rule in ("swapped", "compiled") else SyncBatchNorm)
    if rule in ("swapped", "compiled"):
        only(layer, syncbn=True)
    if rule == "compiled":
        torch.compiler.reset()
        layer.compile(backend="aot_eager", fullgraph=True)
    backend = BACKENDS[rank] if rule == "mixed" else rule if rule in BACKENDS else "cpu"
    own = batches.split(LAYERS[name][0], 2)[rank]
    with use_backend(backend):
        return run_layer(layer, own, rule == "penalty", name == "channels-last")


def traffic(rank):
    """The collectives and the reads of a device value that two steps make, the guard's checks included."""
    layer, batches = layer_case("uneven", nn.SyncBatchNorm)
    own, seen = batches.split(LAYERS["uneven"][0], 2)[rank], {}
    only(layer, syncbn=True)
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in ("all_gather", "all_reduce")
        ]
        run_layer(layer, own)
    seen["collectives"] = [
        [call.args[1 - i].numel() for call in spy.mock_calls] for i, spy in enumerate(spies)
    ]
    seen["message"] = spies[0].mock_calls[-1].args[1]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_layer(layer, own)
    seen["operators"] = {event.key for event in profile.key_averages()}
    return seen


def odd_groups(rank):
    own_group = [dist.new_group([member]) for member in range(2)][rank]
    alone, nobody = SyncBatchNorm(3, process_group=own_group), SyncBatchNorm(3)
    swapped = only(nn.SyncBatchNorm(3, process_group=own_group), syncbn=True)
    for layer in (alone, swapped):
        layer(torch.full((4, 3), 10.0 * rank))
    nobody(torch.empty(0, 3, requires_grad=True)).sum().backward()
    return {
        "alone": [alone.running_mean, swapped.running_mean],
        "nobody": [nobody.running_var, nobody.weight.grad],
    }


def network():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.SiLU(inplace=True), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(24, 5), nn.BatchNorm1d(5, momentum=None), nn.Tanh())


def steps(rank=None):
    batches = torch.randn(3, sum(SPLIT), 3, 4, 4, generator=torch.Generator().manual_seed(1))
    return list(batches if rank is None else batches.split(SPLIT, 1)[rank])


def loss_of(model, x, ranks=2):
    return (model(x) - x[:, 0].flatten(1)[:, :5]).square().sum() * ranks  # DDP averages the gradients


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, batches, ranks=2):
    optimizer = sgd(model)
    for x in batches:
        optimizer.zero_grad()
        loss_of(model, x, ranks).backward()
        optimizer.step()


def through_ddp(way, rank):
    model = (SyncBatchNorm if way == "module" else nn.SyncBatchNorm).convert_sync_batchnorm(network())
    if way == "accelerate":
        from accelerate import Accelerator

        wrapped = (
            hyperacc.HyperAccPlugin(strict=True, numabind=False).attach(Accelerator(cpu=True)).prepare(model)
        )
    else:
        if way == "optimize":
            hyperacc.optimize(model, strict=True, numabind=False)
        elif way == "compile":
            torch.compiler.reset()
            only(model, syncbn=True, compile=True, compile_backend="aot_eager", compile_fullgraph=True)
        elif way == "shim":
            os.environ["HA_USE_SYNCBN"] = "1"
            importlib.import_module("hyperacc.auto")
        wrapped = DistributedDataParallel(model)
    assert isinstance(wrapped, DistributedDataParallel)
    train(wrapped, steps(rank))
    return {"state": model.state_dict(), "report": feature("syncbn"), "compile": feature("compile")}


def through_lightning(rank):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, x):
            return loss_of(self.model, x)

        def configure_optimizers(self):
            return sgd(self)

    module, off = Module(), ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        sync_batchnorm=True,
        callbacks=[hyperacc.HyperAccCallback(strict=True, numabind=False)],
        max_epochs=1,
        **dict.fromkeys(off, False),
    ).fit(module, iter(steps(rank)))
    reverted = not any(isinstance(m, nn.SyncBatchNorm) for m in module.modules())
    return {"state": module.model.state_dict(), "report": feature("syncbn"), "reverted": reverted}


def refusal(rank):
    model = only(nn.SyncBatchNorm(3), syncbn=True)
    hyperacc.undo()
    try:
        DistributedDataParallel(model)
    except ValueError as error:
        return str(error)


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
    cases = {case: functools.partial(layer_on_rank, *case) for case in CASES}
    cases |= {"traffic": traffic, "groups": odd_groups, "refusal": refusal, "lightning": through_lightning}
    cases |= {way: functools.partial(through_ddp, way) for way in WAYS}
    rank, seen = dist.get_rank(), {}
    for key, case in cases.items():
        outcomes.begin()
        seen[key] = case(rank)
        hyperacc.undo()
    torch.save(seen, f"{os.environ['RESULTS']}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
