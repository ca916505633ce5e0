"""Chooses a kernel for attention over packed rows, and compares it with stock's attention on first use."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import attention
from hyperacc.compat.torch.onednn import cpu_multiplies
from hyperacc.errors import summary
from hyperacc.guard import probe
from hyperacc.hardware import native
from hyperacc.hardware.devices import CPU, adapter
from hyperacc.ops.layers.attention import flash
from hyperacc.passes.base import Pass
from hyperacc.passes.model.packing import operators
from hyperacc.passes.model.packing.operators import Kernel, Tiles
from hyperacc.passes.model.packing.plan import MergedPacking, Packing
from hyperacc.passes.model.packing.tiles import tiles_of
from hyperacc.passes.model.packing.tree import PrefixTree

Reach = tuple[int, int] | None


class Problem(NamedTuple):
    """What the graph tells of one call of `scaled_dot_product_attention`."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    #: None if the queries, the keys and the values differ in it.
    head_dim: int | None
    has_dropout: bool
    trains_mask: bool
    is_causal: bool


def _kernel(queries: Packing, keys: Packing, reach: Reach) -> Kernel:
    keys, key_rows = (keys.keys, keys.key_rows) if isinstance(keys, MergedPacking) else (keys, None)
    if not adapter(queries.layout.device).is_host:
        return Kernel(queries.offsets, reach, key_rows, None if key_rows is None else keys.offsets)
    columns = [table for side in (queries, keys) for table in (side.starts, side.ends, side.first_rows)]
    return Kernel(torch.stack(columns, 1), reach, key_rows)


class Kernels:
    def __init__(self, work: Pass) -> None:
        self._work, self._agrees = work, functools.cache(self._check)
        #: The kernel for the CPU is that feature's.
        self._outcome = work.report.features["attention"] if work.options.enabled("attention") else None

    def choose(
        self, problem: Problem, queries: Packing, keys: Packing, reach: Reach, is_compiled: bool
    ) -> Kernel | Tiles | None:
        """None for stock's attention at the padded shape."""
        # The compiler cannot call the kernel for the CPU.
        if not (is_compiled and adapter(problem.device).is_host) and self._serves(
            problem, queries, keys, reach
        ):
            return _kernel(queries, keys, reach)
        if reach and isinstance(queries, MergedPacking):
            # With its flag for causal attention, torch's own call computes only half of the scores.
            return tiles_of(queries, reach[0], most_share=0.5 if problem.is_causal else 1)
        return None

    def _serves(self, problem: Problem, queries: Packing, keys: Packing, reach: Reach) -> bool:
        # The flag is off where the job has chosen another of torch's backends.
        if problem.trains_mask or not problem.head_dim or not torch.backends.cuda.flash_sdp_enabled():
            return False
        device, dtype = adapter(problem.device), problem.dtype
        if device.is_host:
            is_fast = problem.has_dropout or (
                native.is_tuned() and (dtype == torch.float32 or not cpu_multiplies(dtype))
            )
            fits = self._outcome and flash.serves(dtype, problem.head_dim) and is_fast
        else:
            # No kernel but stock's own draws stock's dropout masks.
            is_plain = reach is not None and queries is keys and not problem.has_dropout
            fits = (
                is_plain and device.has_varlen_attention(dtype, problem.head_dim) and attention.has_varlen()
            )
        windows = reach and (min(reach[0], 5), min(reach[1], 5))
        return bool(fits) and self._agrees(problem, windows, isinstance(queries, MergedPacking))

    def count(self, kernel: Kernel | Tiles | None) -> None:
        if isinstance(kernel, Kernel) and kernel.table.is_cpu and self._outcome:
            self._outcome.calls += 1
            self._outcome.backend, self._outcome.waiting = CPU, False

    def _check(self, problem: Problem, reach: Reach, is_merged: bool) -> bool:
        try:
            with probe.isolated(), torch.autocast(problem.device.type, enabled=False):
                error = _disagreement(problem, reach, is_merged)
        except Exception as raised:
            error = f"it raised {summary(raised)}"
        if error:
            self._work.fault(
                f"attention keeps torch's own kernel, because that for packed rows failed: {error}"
            )
        return not error


def _disagreement(problem: Problem, reach: Reach, is_merged: bool) -> str | None:
    starts, ends = torch.tensor([[0, 0, 11, 0], [40, 17, 40, 33]], device="cpu")
    packing, positions = Packing(starts, ends, 40, problem.device), torch.arange(40, device="cpu")
    if is_merged:  # The second example is a prefix of the first, and the last two branch off it.
        tokens = (positions >= starts.new_tensor([[40], [40], [20], [25]])) * ends[:, None]
        packing = MergedPacking(packing, PrefixTree((tokens,), starts, ends, 40))
    before, after = (40 if n < 0 else n for n in reach or (3, 2))
    is_near = (positions[:, None] - before <= positions) & (positions <= positions[:, None] + after)
    is_kept = (packing.layout.slots >= 0).view(-1, 1, 1, 40)
    mask = adapter(problem.device).send((is_near & is_kept) | ~is_kept.mT)
    heads = problem.heads // problem.key_heads * 2, 2, 2
    shapes: Any = [(1, count, packing.layout.capacity, problem.head_dim) for count in heads]
    like = [torch.empty(shape, dtype=problem.dtype, device=problem.device) for shape in shapes]
    inputs, settings = probe.leaves(probe.random_grads(like)), {"scale": 0.2, "enable_gqa": heads[0] > 2}

    def attend(kernel: Kernel | None, *tensors: Tensor) -> Tensor:
        tables = packing.layout.index, packing.slots, packing.slots
        result = operators.attend(*tensors, mask, settings, problem.dtype, 1, kernel, *tables)  # type: ignore[call-arg, arg-type]
        return result[:, :, : packing.layout.size]

    kernels = None, _kernel(packing, packing, reach)
    expected, actual = (probe.evaluate(functools.partial(attend, kernel), inputs) for kernel in kernels)
    return probe.disagreement(expected, actual, probe.tolerance(*inputs))
