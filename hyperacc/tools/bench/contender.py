"""One contender of the training-step benchmark. It reports to the harness itself, so stock stays stock.

Each turn is one step to the harness. The first is the set-up, from a finished model and data to the start of
the first training step.
"""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import hyperacc
from hyperacc.hardware import devices
from hyperacc.tools.bench import expert, trl_job
from hyperacc.tools.bench.workloads import WORKLOADS, lengths
from hyperacc.tools.harness.protocol import FOLDER_VARIABLE, Channel

#: Besides tuning by hand, these turn activation checkpoints off.
_EXPERTS = ("expert", "trl", "liger")
_WITHOUT_THIS_RELEASE = ("stock", "compile", "hand-tuned", "baseline", *_EXPERTS)


class Contender:
    def __init__(
        self, name: str, workload: str, precision: str, device: str, turns: int, options: dict[str, Any]
    ) -> None:
        self.name, self.precision, self.options = name, precision, options
        self.device = devices.adapter(device)
        self._workload_name, self._workload, self._turns = workload, WORKLOADS[workload], turns
        self._is_tuned = name in ("hand-tuned", *_EXPERTS)
        self._loss = self._workload.loss
        self._channel = Channel(os.environ[FOLDER_VARIABLE])
        self._steps = self._turn = 0
        self._losses: list[Tensor] = []

    def model(self) -> Any:
        if self.name == "liger":
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama()
        torch.manual_seed(0)
        with torch.device(self.device.kind):
            model: Any = self._workload.model().to(self.device.kind)
        if self._is_tuned:
            libc = ctypes.CDLL(None)
            libc.mallopt(-4, 0)  # M_MMAP_MAX
            libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            model.to(memory_format=torch.channels_last)
        if self.name in _EXPERTS:
            expert.turn_off_checkpoints(model)
        if self.name == "expert":
            self._loss = expert.rewrite(self._workload_name, model)
        return self._workload.compile(model) if self.name == "compile" else model

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        fused = True if self._is_tuned else None
        return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)

    def batches(self) -> Any:
        torch.manual_seed(1)
        steps = self._turns * self._workload.steps_per_turn + 1  # the start of the last ends the last turn
        return [self._workload.batch_at(step) for step in range(steps)]

    def loader(self) -> DataLoader[Any]:
        return DataLoader(self.batches(), batch_size=None)

    def step(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        def forward() -> Tensor:
            inputs, labels = batch
            if self._is_tuned and inputs.dim() == 4:
                inputs = inputs.contiguous(memory_format=torch.channels_last)
            return self._loss(model, inputs, labels)

        return self.begin_step(forward)

    def begin_step(self, forward: Callable[[], Tensor]) -> Tensor:
        """A turn runs from the start of one step to the start of a later one, so it holds every cost."""
        if self._steps % self._workload.steps_per_turn == 0:
            self._end_turn()
        self._steps += 1
        loss = forward()
        self._losses.append(loss.detach().clone())  # the Trainer may scale the loss in place
        return loss

    def wait_for_set_up(self) -> None:
        self.device.synchronize()
        self._channel.send("ready")
        self._channel.wait(0)

    def _end_turn(self) -> None:
        self.device.synchronize()
        seconds = time.perf_counter() - self._channel.resumed
        facts: dict[str, Any] = {"peak_bytes": self.device.peak_bytes()}
        if self._turn == self._turns and self.name not in _WITHOUT_THIS_RELEASE:
            facts["report"] = hyperacc.report().to_dict()
        losses = [float(loss) for loss in self._losses]
        self._losses.clear()
        self._turn += 1
        self._channel.send("steps", steps=self._turn, seconds_per_step=seconds, losses=losses, facts=facts)
        self._channel.wait(self._turn)


class OtherRelease:
    """Makes `import hyperacc` find the package in a folder, ahead of an editable installation's finder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def install(self) -> None:
        lengths()  # while it is still this release's file
        for name in [name for name in sys.modules if name.partition(".")[0] == "hyperacc"]:
            del sys.modules[name]
        sys.meta_path.insert(0, self)
        importlib.import_module("hyperacc")

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if name.partition(".")[0] != "hyperacc":
            return None
        return importlib.machinery.PathFinder.find_spec(name, path or [self._folder])


def cache_variables(folder: str) -> dict[str, str]:
    return dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HA_CACHE_DIR"), folder)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _with_caches_in(folder: str, serve: Callable[..., None], *arguments: Any) -> None:
    os.environ.update(cache_variables(folder))
    serve(*arguments)


@contextlib.contextmanager
def served(serve: Callable[..., None], *arguments: Any) -> Iterator[Callable[[str], Any]]:
    """Runs `serve(pipe, *arguments)` in a new process with empty caches, and gives a function that asks it.

    `serve` sends once when it is ready, and then answers each request until it receives None.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()

    def ask(request: str) -> Any:
        ours.send(request)
        return ours.recv()

    with tempfile.TemporaryDirectory() as cache:
        process = context.Process(target=_with_caches_in, args=(cache, serve, theirs, *arguments))
        process.start()
        theirs.close()
        try:
            ours.recv()
            yield ask
        finally:
            with contextlib.suppress(OSError):
                ours.send(None)
            process.join()


def has_lightning() -> bool:
    return importlib.util.find_spec("lightning") is not None


def with_lightning(contender: Contender) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = contender.model()

        def training_step(self, batch: Sequence[Tensor]) -> Tensor:
            return contender.step(self.model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return contender.optimizer(self)

    module, loader = Module(), contender.loader()
    contender.wait_for_set_up()
    settings: dict[str, Any] = {}
    if contender.name == "callback":
        settings["callbacks"] = hyperacc.HyperAccCallback(**contender.options)
    elif contender.name == "baseline":
        settings["callbacks"] = importlib.import_module("hyperacc").HyperAccCallback()
    elif contender.name == "strategy":
        settings["strategy"] = hyperacc.HyperAccStrategy(**contender.options)
    trainer = lightning.Trainer(
        accelerator=contender.device.kind,
        devices=1,
        precision=contender.precision,  # type: ignore[arg-type]
        max_epochs=1,
        use_distributed_sampler=False,  # it would shuffle
        **settings,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader)


def with_loop(contender: Contender) -> None:
    """Accelerate's loop for the plugin and its launcher, and otherwise a plain one."""
    model = contender.model()
    optimizer: Any
    loader: Any
    optimizer, loader, backward = contender.optimizer(model), contender.loader(), Tensor.backward
    if contender.name in ("plugin", "launch"):
        importlib.import_module("accelerate")  # not part of the set-up, as Lightning's import is not
    contender.wait_for_set_up()
    if contender.name == "optimize":
        model, optimizer, loader = (
            hyperacc.optimize(part, **contender.options) for part in (model, optimizer, loader)
        )
    elif contender.name in ("plugin", "launch"):
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=contender.device.is_host)
        if contender.name == "plugin":
            hyperacc.HyperAccPlugin(**contender.options).attach(accelerator)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        backward = accelerator.backward
    kind = contender.device.kind
    for batch in loader:
        with torch.autocast(kind, torch.bfloat16, enabled=contender.precision == "bf16-mixed"):
            loss = contender.step(model, [tensor.to(kind) for tensor in batch])
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()


def with_trl(contender: Contender) -> None:
    model = contender.model()
    train = trl_job.prepare(
        model,
        contender.optimizer(model),
        contender.batches(),
        contender.begin_step,
        on_host=contender.device.is_host,
        in_bfloat16=contender.precision == "bf16-mixed",
    )
    contender.wait_for_set_up()
    train()


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    baseline = settings.pop("baseline")
    given = Contender(**settings)
    if given.name == "baseline":
        OtherRelease(baseline).install()
    if given.name == "auto":
        importlib.import_module("hyperacc.auto")
    if given.name == "trl":
        with_trl(given)
    elif given.name in ("optimize", "plugin", "launch", "auto", "run") or not has_lightning():
        with_loop(given)
    else:
        with_lightning(given)
