"""What a trial reads from the job's parameters and device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware import limits

#: About what another order of summation does to a float32 result.
_NUDGE = 4e-6


def local(tensor: Any) -> Tensor:
    """The values that this rank holds."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def gradient_norms(parameters: Iterable[Tensor]) -> list[float]:
    def norm(grad: Tensor) -> float:
        wide = torch.promote_types(grad.dtype, torch.float32)
        return float(torch.linalg.vector_norm(grad, dtype=wide))

    return [0.0 if p.grad is None else norm(local(p.grad)) for p in parameters]


def nudge(parameters: Iterable[Tensor]) -> None:
    """Disturb the weights as rounding would, alike on every rank and without the job's own generators."""
    for index, parameter in enumerate(parameters):
        if not torch.nn.parameter.is_lazy(parameter) and not parameter.is_meta:
            weight = local(parameter.data)
            generator = torch.Generator(weight.device).manual_seed(index)
            noise = torch.randn(weight.shape, generator=generator, device=weight.device)
            weight.mul_(noise.mul_(_NUDGE).add_(1))


def precisions(parameters: Iterable[Tensor], device: torch.device) -> set[str]:
    """The number formats in use at this moment."""
    found = {parameter.dtype for parameter in parameters}
    if torch.is_autocast_enabled(device.type):
        found.add(torch.get_autocast_dtype(device.type))
    # cuDNN convolves float32 in TF32 unless told otherwise.
    return {str(dtype).removeprefix("torch.") for dtype in found} | (
        {"tf32"} if device.type == "cuda" else set()
    )


def synchronize(device: torch.device) -> None:
    getattr(getattr(torch, device.type, None), "synchronize", lambda: None)()


def peak_bytes(device: torch.device) -> int:
    """The most memory in use so far: an accelerator's tensors, or else the resident set."""
    if allocated := getattr(getattr(torch, device.type, None), "max_memory_allocated", None):
        return allocated(device)
    return limits.peak_resident()
