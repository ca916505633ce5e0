"""One contender of the training-step benchmark. It trains a turn each time a line arrives on stdin."""

from __future__ import annotations

import ctypes
import json
import os
import resource
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.workloads import WORKLOADS


@dataclass
class Job:
    workload: str
    contender: str
    precision: str
    device: str
    turns: int
    #: The file descriptor on which the driver listens.
    channel: int
    options: dict[str, Any]
    steps: int = 0
    started: float = 0.0
    losses: list[Tensor] = field(default_factory=list)

    def model(self) -> Any:
        torch.manual_seed(0)
        model: Any = WORKLOADS[self.workload].model().to(self.device)
        if self.contender == "hand-tuned":
            libc = ctypes.CDLL(None)
            libc.mallopt(-4, 0)  # M_MMAP_MAX
            libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            model.to(memory_format=torch.channels_last)
        return torch.compile(model) if self.contender == "compile" else model

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=self.contender == "hand-tuned" or None)

    def loader(self) -> DataLoader[Any]:
        workload = WORKLOADS[self.workload]
        torch.manual_seed(1)
        batches: Any = [workload.batch() for _ in range(self.turns * workload.steps_per_turn + 1)]
        return DataLoader(batches, batch_size=None)

    def step(self, model: nn.Module, batch: Any) -> Tensor:
        """A turn runs from the start of one step to the start of a later one, so it holds every cost."""
        workload = WORKLOADS[self.workload]
        if self.steps % workload.steps_per_turn == 0:
            self._end_turn()
        self.steps += 1
        inputs, labels = batch
        if self.contender == "hand-tuned" and inputs.dim() == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        loss = workload.loss(model, inputs, labels)
        self.losses.append(loss.detach())
        return loss

    def _end_turn(self) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self.device != "cpu":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        seconds = time.perf_counter() - self.started
        result = {"seconds": seconds, "peak": peak, "losses": [float(loss) for loss in self.losses]}
        self.losses.clear()
        os.write(self.channel, json.dumps(result).encode() + b"\n")
        if not sys.stdin.readline():
            sys.exit()
        self.started = time.perf_counter()


def with_lightning(job: Job) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model()

        def training_step(self, batch: Any) -> Tensor:
            return job.step(self.model, batch)

        def configure_optimizers(self) -> Any:
            return job.optimizer(self)

    callbacks: list[Any] = []
    if job.contender == "callback":
        from hyperacc import HyperAccCallback

        callbacks.append(HyperAccCallback(**job.options))
    trainer = lightning.Trainer(
        accelerator=job.device,
        devices=1,
        precision=job.precision,  # type: ignore[arg-type]
        max_epochs=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), job.loader())


if __name__ == "__main__":
    with_lightning(Job(**json.loads(sys.argv[1])))
