"""Loads the device's C++ side."""

import contextlib
import ctypes
import functools

import torch
from torch.utils._pytree import tree_map_only

from .build import shared_library

#: torch's name for the device.
KIND = "sim"


@functools.cache
def native():
    """The functions of csrc/library.cpp. Loading them registers the device's kernels with torch."""
    library = ctypes.PyDLL(str(shared_library()))
    library.sim_launches.restype = ctypes.c_char_p
    for function in (library.sim_allocated_bytes, library.sim_peak_bytes, library.sim_kernel_nanoseconds):
        function.restype = ctypes.c_int64
    return library


@contextlib.contextmanager
def kernel(*launches):
    """The body is the device's work: it counts as the named launches, and its time is not the host's."""
    native().sim_enter_kernel()
    try:
        for name in launches:
            native().sim_count_launch(name.encode())
        yield
    finally:
        native().sim_leave_kernel()


def host_views(values):
    """In place of each tensor among the values, a CPU tensor over the same memory."""
    return tree_map_only(torch.Tensor, lambda tensor: torch.ops.sim.host_view(tensor.detach()), values)
