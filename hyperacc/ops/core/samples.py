"""Sample calls, through which every operator joins the contract suite and the self-test."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


class Maker:
    """Makes seeded tensors of one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu", seed: int = 0) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None, grad: bool = True) -> torch.Tensor:
        values = torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32)
        return values.to(self.device, dtype or self.dtype).requires_grad_(grad)

    def uniform(self, low: float, high: float, *shape: int, grad: bool = True) -> torch.Tensor:
        values = torch.rand(shape, generator=self.generator, device="cpu", dtype=torch.float32)
        return (low + (high - low) * values).to(self.device, self.dtype).requires_grad_(grad)

    def integers(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape, generator=self.generator, device="cpu").to(self.device)


@dataclass(frozen=True)
class Sample:
    name: str
    #: The operator's arguments, in the order of its schema.
    arguments: Callable[[Maker], tuple[Any, ...]]
