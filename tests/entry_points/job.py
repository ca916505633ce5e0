"""One training job as a script, in each style. It knows nothing of hyperacc unless `--add` says so.

Every style sees the same samples in the same order, so all give the same losses.
"""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests import clean_exit  # noqa: F401
from tests.helpers import Mixed, images

parser = argparse.ArgumentParser()
parser.add_argument("style")
parser.add_argument("--add", nargs="*", default=[])
parser.add_argument("--strategy", default="auto")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--break-rank", type=int)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--config", help="the script's own flag, which a launcher must pass on")
arguments = parser.parse_args()
DATA = TensorDataset(*images(16))


def build():
    torch.manual_seed(0)
    if arguments.break_rank == int(os.environ.get("LOCAL_RANK", 0)):
        from hyperacc.ops.transformer.rmsnorm import cpu

        cpu.backward = lambda *_: 1 / 0
    return Mixed()


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5)


def record(rank, losses):
    threads = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
    facts = {"losses": losses, "cpus": sorted(set().union(*threads)), "config": arguments.config}
    Path(f"rank{rank}.json").write_text(json.dumps(facts | {"loaded": "hyperacc.engine" in sys.modules}))


def loop(model, optimizer, loader, backward=torch.Tensor.backward):
    losses = []
    for x, y in loader:
        optimizer.zero_grad()
        backward(loss := nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        losses.append(loss.item())
    return losses


def plain():
    model = bare = build()
    rank, sampler = int(os.environ.get("RANK", 0)), None
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        sampler = DistributedSampler(DATA, shuffle=False)
        if arguments.strategy == "fsdp":
            from torch.distributed.fsdp import FullyShardedDataParallel

            model = FullyShardedDataParallel(bare, device_id=torch.device("cpu"), use_orig_params=True)
        elif arguments.strategy == "fsdp2":
            torch.distributed.fsdp.fully_shard(bare, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        else:
            model = nn.parallel.DistributedDataParallel(bare)
    optimizer, loader = optimizer_for(model), DataLoader(DATA, 4, sampler=sampler)
    if arguments.resume:
        for part, state in zip((bare, optimizer), torch.load("plain.pt"), strict=True):
            part.load_state_dict(state)
    if "late" in arguments.add:
        import hyperacc.auto  # noqa: F401
    record(rank, loop(model, optimizer, loader) + loop(model, optimizer, loader))
    if rank == 0 and arguments.strategy == "auto":
        torch.save((bare.state_dict(), optimizer.state_dict()), "plain.pt")


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    if "plugin" in arguments.add:
        from hyperacc import HyperAccPlugin

        HyperAccPlugin().attach(accelerator)
    model = build()
    # Accelerate deals out whole batches, so lay the samples out as DistributedSampler would deal them.
    order = torch.arange(16).view(-1, 4, accelerator.num_processes).mT.flatten().tolist()
    parts = accelerator.prepare(model, optimizer_for(model), DataLoader(DATA, 4, sampler=order))
    if arguments.resume:
        accelerator.load_state("state")
    record(accelerator.process_index, loop(*parts, accelerator.backward) + loop(*parts, accelerator.backward))
    accelerator.save_state("state")


if arguments.style == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses = build(), []

        def configure_model(self):
            if arguments.strategy == "fsdp2":
                torch.distributed.fsdp.fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.losses.append(loss.item())
            return loss

        def train_dataloader(self):
            return DataLoader(
                DATA, 4, sampler=DistributedSampler(DATA, self.trainer.world_size, self.global_rank, False)
            )

        def configure_optimizers(self):
            return optimizer_for(self)

        def on_train_end(self):
            record(self.global_rank, self.losses)


def with_lightning():
    callbacks, strategy = [], arguments.strategy
    if "callback" in arguments.add:
        from hyperacc import HyperAccCallback

        callbacks.append(HyperAccCallback())
    if strategy == "fsdp2":
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=arguments.devices,
        strategy=strategy,
        callbacks=callbacks,
        max_epochs=4 if arguments.resume else 2,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=arguments.strategy != "fsdp2",
    )
    trainer.fit(Module(), ckpt_path=next(Path("checkpoints").iterdir()) if arguments.resume else None)


if __name__ == "__main__":
    if "auto" in arguments.add:
        import hyperacc.auto
    if arguments.strategy == "hyperacc":
        import hyperacc  # noqa: F401
    if arguments.strategy.startswith("fsdp"):
        import torch.distributed.fsdp
    {"plain": plain, "accelerate": accelerate, "lightning": with_lightning}[arguments.style]()
    with contextlib.suppress(AssertionError, ValueError):
        torch.distributed.destroy_process_group()
