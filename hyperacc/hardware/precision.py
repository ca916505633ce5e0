"""The number formats that a job uses, and how fast the device multiplies in each."""

import functools
from collections.abc import Iterable

import torch

from hyperacc.hardware.devices import Device

#: A product that takes this long shows the device's speed, and no longer that of the call.
_SECONDS = 2e-3
_SIZES = (128, 256, 512, 1024, 2048, 4096)


def in_use(parameters: Iterable[torch.Tensor], device: Device) -> set[str]:
    """At this moment, by torch's names."""
    dtypes = {parameter.dtype for parameter in parameters}
    if torch.is_autocast_enabled(device.kind):
        dtypes.add(torch.get_autocast_dtype(device.kind))
    return {str(dtype).removeprefix("torch.") for dtype in dtypes}


def gflops(name: str, device: Device) -> float:
    """Of torch's matrix product in that format, measured in some tens of milliseconds."""
    with torch.autocast(device.kind, enabled=False):
        for size in _SIZES:
            matrix = torch.full((size, size), 1 / size, dtype=getattr(torch, name), device=device.device)
            product = functools.partial(torch.nn.functional.linear, matrix, matrix)
            if (seconds := min(device.seconds(product) for _ in range(3))) > _SECONDS:
                break
    return 2 * size**3 / seconds / 1e9
