"""One small adapter for each kind of device."""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Callable
from time import perf_counter

import torch


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_version() -> str | None:
    return importlib.import_module("triton").__version__ if has_triton() else None


class Device:
    """A device about which we know nothing, so that auto leaves its model alone."""

    pins_memory = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def name(self) -> str:
        return self.device.type

    def against_compile(self) -> str | None:
        """Why auto should not compile here."""
        return f"auto does not compile on {self.device.type}; set compile=True"

    def against_channels_last(self, half_precision: bool) -> str | None:
        """Why auto should not use channels_last here."""
        return f"no gain is known on {self.device.type}; set channels_last=True"

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes for `work`."""
        synchronize = getattr(getattr(torch, self.device.type, None), "synchronize", lambda: None)
        synchronize()
        start = perf_counter()
        work()
        synchronize()
        return perf_counter() - start


class Cpu(Device):
    def against_compile(self) -> str | None:
        return "auto leaves CPU models eager; set compile=True"

    def against_channels_last(self, half_precision: bool) -> str | None:
        return None if torch.backends.mkldnn.is_available() else "this torch has no oneDNN convolutions"


class Cuda(Device):
    pins_memory = True

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def against_compile(self) -> str | None:
        if not has_triton():
            return "Triton is not installed"
        return None if torch.cuda.get_device_capability(self.device) >= (7, 0) else "Triton needs sm_70"

    def against_channels_last(self, half_precision: bool) -> str | None:
        major, _ = torch.cuda.get_device_capability(self.device)
        if major >= 8 or (major == 7 and half_precision):
            return None
        return "it pays only on tensor cores (sm_80, or sm_70 in half precision); set channels_last=True"

    def seconds(self, work: Callable[[], object]) -> float:
        with torch.cuda.device(self.device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            work()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / 1000


class Rocm(Cuda):
    """AMD GPUs and Hygon DCUs."""

    def against_compile(self) -> str | None:
        return None if has_triton() else "Triton is not installed"

    def against_channels_last(self, half_precision: bool) -> str | None:
        return "MIOpen's gain depends on the card and its version; set channels_last=True"


class Npu(Device):
    pins_memory = True


def adapter(device: torch.device | str, index: int | None = None) -> Device:
    device = torch.device(device if index is None else f"{device}:{index}")
    kinds: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Rocm if torch.version.hip else Cuda, "npu": Npu}
    return kinds.get(device.type, Device)(device)


def likely_device() -> torch.device:
    """Where a job on this host probably trains. Counting devices does not initialise their runtime."""
    for kind in ("cuda", "npu"):
        if hasattr(torch, kind) and getattr(torch, kind).device_count():
            return torch.device(kind)
    return torch.device("cpu")


def device_of(target: torch.nn.Module | torch.optim.Optimizer) -> torch.device:
    """Where the target trains, judged by where it is now."""
    if isinstance(target, torch.optim.Optimizer):
        tensors = itertools.chain.from_iterable(group["params"] for group in target.param_groups)
    else:
        tensors = itertools.chain(target.parameters(), target.buffers())
    found = {tensor.device for tensor in tensors if tensor.device.type != "meta"}
    return max(found, key=lambda device: device.type != "cpu", default=None) or likely_device()
