"""What the features cost: compiling, capturing, a fused call's host time, recomputation and checkpoints."""

import argparse
import contextlib
import copy
import functools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

import hyperacc
from hyperacc.hardware import devices
from hyperacc.hardware.backends import use_backend
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.timing import Work, paired_ratios, timed_rounds
from hyperacc.tools.bench import checkpoints, contender, memory
from hyperacc.tools.bench.workloads import WORKLOADS, Workload, deep_llama

Rows = Iterator[dict[str, Any]]

_CALLS_IN_A_TURN = 100
_MB = 1 << 20


def _rows(case: str, times: dict[str, list[float]], extras: dict[str, Any] | None = None) -> Rows:
    first = next(iter(times.values()))
    for name, seconds in times.items():
        share = statistics.median(paired_ratios(seconds, first))
        row = {"case": case, "contender": name, "seconds": statistics.median(seconds), "share": share}
        yield row | (extras or {}).get(name, {})


def _in_turns(works: dict[str, Work], turns: int, seconds: Callable[[Work], float]) -> dict[str, list[float]]:
    rounds = next(found for found in timed_rounds([*works.values()], seconds) if len(found[0]) == turns)
    return dict(zip(works, rounds, strict=True))


def _self_timed_in_turns(works: Mapping[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    """Each of the works returns its own seconds."""
    return _in_turns(dict(works), turns, lambda work: cast(float, work()))


# Training steps, each contender in a process of its own


def _serve(pipe: Connection, workload: Workload, how: dict[str, Any], device: str, precision: str) -> None:
    """Answers "step" with its seconds, and "memory" with what forward and backward allocate at most."""
    torch.manual_seed(0)
    model: Any = workload.model().to(device)
    batch, optimizer = [t.to(device) for t in workload.batch()], torch.optim.AdamW(model.parameters(), 1e-4)

    def forward_and_backward() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16-mixed"):
            loss = workload.loss(model, *batch)
        loss.backward()

    def step() -> None:
        nonlocal model
        if how.pop("checkpoints", False):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if how.pop("torch.compile", False):
            model = torch.compile(model)
        if (options := how.pop("options", None)) is not None:
            for part in (model, optimizer):
                hyperacc.optimize(part, log_level="WARNING", **options)
        forward_and_backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # so that the memory of a step is its activations

    pipe.send(None)
    for request in iter(pipe.recv, None):
        if request == "step":
            pipe.send(devices.adapter(device).seconds(step))
        else:
            blocks = hyperacc.report().features["recompute"].details.get("blocks")
            pipe.send((memory.peak(device, forward_and_backward), blocks))


def _contender(
    workload: Workload, how: dict[str, Any], arguments: argparse.Namespace
) -> contextlib.AbstractContextManager[Callable[[str], Any]]:
    return contender.served(_serve, workload, how, arguments.device, arguments.precision)


def _steps_in_turns(contenders: dict[str, Callable[[str], Any]], turns: int) -> dict[str, list[float]]:
    works = {name: functools.partial(ask, "step") for name, ask in contenders.items()}
    return _self_timed_in_turns(works, turns)


def _first_and_later_steps(workload: Workload, ways: dict[str, Any], arguments: argparse.Namespace) -> Rows:
    with contextlib.ExitStack() as stack:
        asks = {name: stack.enter_context(_contender(workload, how, arguments)) for name, how in ways.items()}
        yield from _rows("cold start", {name: [ask("step")] for name, ask in asks.items()})
        yield from _rows("steady step", _steps_in_turns(asks, arguments.turns))


def cold_start(arguments: argparse.Namespace) -> Rows:
    """A 12-layer Llama that Inductor compiles."""
    ways = {"torch.compile": {"torch.compile": True}, "compile=True": {"options": {"compile": True}}}
    return _first_and_later_steps(deep_llama(12), ways, arguments)


def capture(arguments: argparse.Namespace) -> Rows:
    """`sft`, whose blocks run as they are or as captured graphs. Both have our fused operators."""
    uncaptured = {"compile": False, "padding": False}  # packing would capture the blocks too
    captured = uncaptured | {"compile": True, "compile_backend": "eager", "strict": True}
    ways = {"uncaptured": {"options": uncaptured}, "captured": {"options": captured}}
    return _first_and_later_steps(WORKLOADS["sft"], ways, arguments)


def recompute(arguments: argparse.Namespace) -> Rows:
    """A 24-layer Llama that is given a third of the memory that its activations take in stock."""
    llama = deep_llama(24)
    with _contender(llama, {}, arguments) as stock:
        stock("step")
        budget = stock("memory")[0] / 3 / _MB
    ways: dict[str, dict[str, Any]] = {
        "every block, with our kernels": {"checkpoints": True, "options": {"compile": False}},
        "every block, stock": {"checkpoints": True},
        f"memory_budget_mb={budget:.0f}": {"options": {"compile": False, "memory_budget_mb": budget}},
    }
    with contextlib.ExitStack() as stack:
        asks = {name: stack.enter_context(_contender(llama, how, arguments)) for name, how in ways.items()}
        _steps_in_turns(asks, 2)
        times, extras = _steps_in_turns(asks, arguments.turns), {}
        for name, ask in asks.items():
            peak, blocks = ask("memory")
            extras[name] = {"peak_bytes": peak, "note": f"{blocks} blocks recomputed" if blocks else None}
    yield from _rows("recompute", times, extras)


# The host's time for one call


def _repeated(forward: Callable[[], Any], inputs: list[torch.Tensor]) -> Work:
    results = forward()
    grads = [torch.ones_like(y) for y in (results if isinstance(results, tuple) else [results])]

    def work() -> None:
        for _ in range(_CALLS_IN_A_TURN):
            torch.autograd.grad(forward(), inputs, grads)

    return work


def _wall_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) / _CALLS_IN_A_TURN


def host_time(arguments: argparse.Namespace) -> Rows:
    """Forward and backward on tensors so small that only the host's time counts. Our launches are stubbed."""
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama

    from hyperacc.ops.core import launch

    config = LlamaConfig(
        hidden_size=32, intermediate_size=32, num_attention_heads=4, num_hidden_layers=1, vocab_size=32
    )
    rotary = modeling_llama.apply_rotary_pos_emb
    # With the `kernels` package it is a module, and we patch its instance.
    stock_rotary = copy.copy(rotary) if isinstance(rotary, nn.Module) else rotary
    for dtype in (torch.bfloat16, torch.float32):
        stock = modeling_llama.LlamaModel(config).to(arguments.device, dtype)
        model, edits = copy.deepcopy(stock), Edits()
        make = functools.partial(torch.randn, device=arguments.device, dtype=dtype)
        x, table = make(2, 4, 32, requires_grad=True), make(1, 4, 8)
        q, k = (make(2, 4, heads, 8, requires_grad=True).transpose(1, 2) for heads in (4, 2))
        try:
            hyperacc.optimize(model, all=False, rmsnorm=True, rope=True, strict=True)
            norms = {"stock": stock.norm, "hyperacc": model.norm}
            ropes = {"stock": stock_rotary, "hyperacc": modeling_llama.apply_rotary_pos_emb}
            cases = {
                "rmsnorm": {
                    who: _repeated(functools.partial(f, x), [x, f.weight]) for who, f in norms.items()
                },
                "rope": {
                    who: _repeated(functools.partial(f, q, k, table, table), [q, k])
                    for who, f in ropes.items()
                },
            }
            edits.set_attribute(launch, "run", lambda *_, **__: None)  # the guard has verified both by now
            with use_backend(devices.TRITON):
                for name, works in cases.items():
                    label = f"{name}, {str(dtype).removeprefix('torch.')}"
                    yield from _rows(label, _in_turns(works, 5 * arguments.turns, _wall_seconds))
        finally:
            edits.undo()
            hyperacc.undo()


# How long a checkpoint holds the loop


def _stall(save: Work, folder: Path, in_background: bool) -> float:
    try:
        hyperacc.optimize(nn.Identity(), all=False, async_checkpoint=in_background, strict=True)
        start = time.perf_counter()
        save()
        return time.perf_counter() - start
    finally:
        hyperacc.undo()  # which waits for the write
        shutil.rmtree(folder)
        folder.mkdir()


def checkpoint(arguments: argparse.Namespace) -> Rows:
    """The time until the call that saves returns, in the present folder's file system."""
    for framework, prepare in checkpoints.JOBS.items():
        with tempfile.TemporaryDirectory(prefix="hyperacc-bench-", dir=".") as folder:
            stall = functools.partial(_stall, prepare(Path(folder), arguments.device), Path(folder))
            works = {
                "stock": functools.partial(stall, False),
                "async_checkpoint": functools.partial(stall, True),
            }
            times = _self_timed_in_turns(works, arguments.turns)
        yield from _rows(f"checkpoint, {framework}", times)


#: By their names on the command line.
CASES = {case.__name__: case for case in (host_time, recompute, cold_start, capture, checkpoint)}
