"""Tells torch's CUDA graphs where a step begins, and takes out of their memory what must outlive it.

Left alone, they take each compiled call for a step, so that a block overwrites the last one's output:
https://github.com/pytorch/pytorch/issues/160281. A gradient that accumulates is overwritten likewise:
https://github.com/pytorch/pytorch/issues/169545.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch.tensors import base_of
from hyperacc.runtime.weak import WeakIdSet

#: The modes that record CUDA graphs, and what each is without them.
WITHOUT = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class CudaGraphs:
    def __init__(self) -> None:
        #: The calls whose backward pass may still come.
        self._pending: WeakIdSet[object] = WeakIdSet()

    def model_called(self) -> None:
        if not self._pending:
            torch.compiler.cudagraph_mark_step_begin()

    def forward_ran(self, call: object, outputs: Sequence[Any]) -> list[Any]:
        self._pending.add(call)
        bases = [base_of(y) for y in outputs if isinstance(y, Tensor)]
        # A view and its base stay together.
        is_alone = (isinstance(y, Tensor) and not any(y is base for base in bases) for y in outputs)
        return [
            y.clone() if alone and base_of(y) is None else y
            for y, alone in zip(outputs, is_alone, strict=True)
        ]

    def backward_runs(self, call: object) -> None:
        self._pending.discard(call)

    def step_ended(self) -> None:
        self._pending.clear()

    @staticmethod
    def own_copies(grads: Sequence[Tensor | None], parameters: Collection[int]) -> list[Tensor | None]:
        return [
            grad.clone() if grad is not None and i in parameters else grad for i, grad in enumerate(grads)
        ]
