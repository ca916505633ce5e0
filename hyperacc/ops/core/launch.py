"""What the Triton kernels share. Importing this needs Triton."""

import functools
from typing import Any

import torch
import triton.language as tl
from triton import JITFunction

from hyperacc.hardware.devices import adapter

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def run(kernel: JITFunction, grid: tuple[int, ...], *arguments: Any, **constants: object) -> None:
    """Launch on the device of the first argument. Triton itself would use the current device."""
    with adapter(arguments[0].device).as_current():
        kernel[grid](*arguments, **constants)


# Triton's own two take several microseconds on the host.
def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


def warps(block: int, per_thread: int = 16) -> int:
    """Enough warps to keep a block in registers. AMD's are 64 wide, and 16 of them fill a work group."""
    return min(16, max(1, block // (32 * per_thread)))


@functools.cache
def processors(device: torch.device) -> int:
    return adapter(device).multiprocessors()


#: Values that one program of an element-wise kernel handles: 16 bytes or more for each of its 128 threads.
SPAN = 1024


def spans(rows: int, width: int) -> tuple[int]:
    """The grid for a kernel whose programs each take one span of one row."""
    return (rows * cdiv(width, SPAN),)
