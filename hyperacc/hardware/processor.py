"""Which CPU this is."""

from __future__ import annotations

import functools
import platform
from pathlib import Path

from hyperacc.hardware import limits

_FIELDS = ("vendor_id", "cpu family", "model", "model name", "cache size", "CPU implementer", "CPU part")


@functools.cache
def identity() -> str:
    """Equal for hosts with the same kind of CPU, whatever they are called."""
    first = limits.read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    lines = [line for line in first.splitlines() if line.partition(":")[0].strip() in _FIELDS]
    return "\n".join([platform.machine(), *(lines or [platform.processor()])])


def is_intel() -> bool:
    return "GenuineIntel" in identity()
