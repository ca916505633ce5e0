"""Sample calls, through which every operator joins the contract suite, the self-test and the benchmark."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


class Maker:
    """Makes seeded tensors of one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu", seed: int = 0) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None, grad: bool = True) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32)
        return values.to(self.device, dtype or self.dtype).requires_grad_(grad)

    def uniform(self, low: float, high: float, *shape: int, grad: bool = True) -> Tensor:
        values = torch.rand(shape, generator=self.generator, device="cpu", dtype=torch.float32)
        return (low + (high - low) * values).to(self.device, self.dtype).requires_grad_(grad)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device="cpu").to(self.device)


@dataclass(frozen=True)
class Sample:
    name: str
    #: The operator's arguments, in the order of its schema.
    arguments: Callable[[Maker], tuple[Any, ...]]


@dataclass(frozen=True)
class Case:
    """An operator at production size, with the code that `hyperacc bench` times it against."""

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
        if tensors[0].is_cpu:
            raise ImportError("Liger-Kernel has no CPU kernels")
        functional = importlib.import_module("liger_kernel.transformers.functional")
        return getattr(functional, f"liger_{name}")(*tensors, *constants)

    return {"Liger": call}


def mmcv(name: str, *constants: Any, on_cpu: bool = False) -> dict[str, Callable[..., Any]]:
    def call(*tensors: Tensor) -> Any:
        if tensors[0].is_cpu and not on_cpu:
            raise ImportError("mmcv has no such CPU kernel")
        found: Any = functools.reduce(getattr, name.split("."), importlib.import_module("mmcv.ops"))
        return found(*tensors, *constants)

    return {"mmcv": call}
