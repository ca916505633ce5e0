"""One operator at one size, with the code that it is timed against."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Tensor]
    eager: Callable[..., Any]
    ours: Callable[..., Any]
    #: Bytes that forward and backward must read and write. Zero where arithmetic is the limit.
    least_bytes: int
    #: Other libraries' versions, by name. One that raises ImportError is not installed, and is left out.
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    #: False where the eager side has shapes that depend on the data, which the compiler only falls back on.
    compiles: bool = True


def liger(name: str, *constants: Any) -> dict[str, Callable[..., Any]]:
    def call(*tensors: Tensor) -> Any:
        if tensors[0].device.type == "cpu":
            raise ImportError("Liger-Kernel has no CPU kernels")
        functional = importlib.import_module("liger_kernel.transformers.functional")
        return getattr(functional, f"liger_{name}")(*tensors, *constants)

    return {"Liger": call}
