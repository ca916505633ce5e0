"""Runs one Lightning job twice, stock and then with HyperAccCallback, and prints how the runs compare.

Each run has a process of its own, so that peak memory and the allocator's state are its own too.
"""

import itertools
import logging
import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import lightning
import torch

import hyperacc

WARM_UP = 3


class StepLog(lightning.Callback):
    def __init__(self):
        self.losses, self.ends = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.losses.append(float(outputs["loss"]))
        self.ends.append(time.perf_counter())


def train(build, arguments, accelerated):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    module, loader = build(arguments)
    log = StepLog()
    callbacks = [hyperacc.HyperAccCallback(log_level="WARNING")] if accelerated else []
    trainer = lightning.Trainer(
        callbacks=[*callbacks, log],
        devices=1,
        max_steps=arguments.steps,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=sys.stdout.isatty(),
    )
    trainer.fit(module.train(), loader)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if trainer.strategy.root_device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    ends = log.ends[WARM_UP - 1 :]
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends))
    return seconds, peak, log.losses, hyperacc.report().table(idle=False)


def compare(build, arguments):
    """`build(arguments)` returns the LightningModule and its DataLoader."""
    if arguments.steps <= WARM_UP:
        sys.exit(f"--steps must be above {WARM_UP}, the number of steps that are not timed.")
    results = {}
    for name in ("stock", "hyperacc"):
        print(f"Training for {arguments.steps} steps: {name}", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(train, build, arguments, name == "hyperacc").result()
    print(f"\n{'':<10}{'step, ms':>10}{'peak, MB':>10}{'first loss':>12}{'last loss':>12}")
    for name, (seconds, peak, losses, _) in results.items():
        print(f"{name:<10}{seconds * 1e3:>10.0f}{peak / 2**20:>10.0f}{losses[0]:>12.5f}{losses[-1]:>12.5f}")
    (stock_seconds, _, stock_losses, _), (seconds, _, losses, report) = results.values()
    gap = max(abs(a - b) for a, b in zip(stock_losses, losses, strict=True))
    print(f"\nspeed-up: {stock_seconds / seconds:.2f}x\nlargest loss difference: {gap:.1e}\n\n{report}")
