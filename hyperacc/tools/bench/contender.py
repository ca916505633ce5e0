"""One contender of the training-step benchmark. It takes a turn each time a line arrives on stdin.

The first turn is its set-up, from a finished model and data to the start of the first step.
"""

from __future__ import annotations

import ctypes
import importlib.util
import json
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from hyperacc.hardware import limits
from hyperacc.tools.bench.workloads import WORKLOADS

MARK = "turn: "


@dataclass
class Job:
    workload: str
    contender: str
    precision: str
    device: str
    turns: int
    options: dict[str, Any]
    steps: int = 0
    started: float = 0.0
    losses: list[Tensor] = field(default_factory=list)

    def model(self) -> Any:
        if self.contender == "liger":
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama()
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
        batches: Any = [workload.batch_at(step) for step in range(self.turns * workload.steps_per_turn + 1)]
        return DataLoader(batches, batch_size=None)

    def step(self, model: nn.Module, batch: Any) -> Tensor:
        """A turn runs from the start of one step to the start of a later one, so it holds every cost."""
        workload = WORKLOADS[self.workload]
        if self.steps % workload.steps_per_turn == 0:
            self.end_turn()
        self.steps += 1
        inputs, labels = batch
        if self.contender == "hand-tuned" and inputs.dim() == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        loss = workload.loss(model, inputs, labels)
        self.losses.append(loss.detach())
        return loss

    def end_turn(self) -> None:
        peak = limits.peak_resident()
        if self.device != "cpu":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        seconds = time.perf_counter() - self.started
        result = {"seconds": seconds, "peak": peak, "losses": [float(loss) for loss in self.losses]}
        self.losses.clear()
        print(f"\n{MARK}{json.dumps(result)}", flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.started = time.perf_counter()


def has_lightning() -> bool:
    return importlib.util.find_spec("lightning") is not None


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

    module, loader = Module(), job.loader()
    job.end_turn()
    settings: dict[str, Any] = {}
    if job.contender in ("callback", "strategy"):
        from hyperacc import HyperAccCallback, HyperAccStrategy

        ways = {"callback": ("callbacks", HyperAccCallback), "strategy": ("strategy", HyperAccStrategy)}
        argument, cls = ways[job.contender]
        settings[argument] = cls(**job.options)
    trainer = lightning.Trainer(
        accelerator=job.device,
        devices=1,
        precision=job.precision,  # type: ignore[arg-type]
        max_epochs=1,
        use_distributed_sampler=False,  # it would shuffle
        **settings,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader)


def with_loop(job: Job) -> None:
    """Accelerate's loop for the plugin and its launcher, and otherwise a plain one."""
    model = job.model()
    optimizer: Any
    loader: Any
    optimizer, loader, backward = job.optimizer(model), job.loader(), Tensor.backward
    if job.contender in ("plugin", "launch"):
        importlib.import_module("accelerate")  # not part of the set-up, as Lightning's import is not
    job.end_turn()
    if job.contender == "optimize":
        import hyperacc

        model, optimizer, loader = (
            hyperacc.optimize(part, **job.options) for part in (model, optimizer, loader)
        )
    elif job.contender in ("plugin", "launch"):
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=job.device == "cpu")
        if job.contender == "plugin":
            from hyperacc import HyperAccPlugin

            HyperAccPlugin(**job.options).attach(accelerator)
        (model, optimizer, loader), backward = (
            accelerator.prepare(model, optimizer, loader),
            accelerator.backward,
        )
    for batch in loader:
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16-mixed"):
            loss = job.step(model, [tensor.to(job.device) for tensor in batch])
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()


if __name__ == "__main__":
    given = Job(**json.loads(sys.argv[1]))
    if given.contender == "auto":
        import hyperacc.auto  # noqa: F401
    in_loop = given.contender in ("optimize", "plugin", "launch", "auto", "run") or not has_lightning()
    (with_loop if in_loop else with_lightning)(given)
