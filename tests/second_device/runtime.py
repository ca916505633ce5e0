"""This module becomes `torch.sim`. It has the part of `torch.cuda`'s interface that training jobs use."""

import sys
import types

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from . import graphs, ledger, streams
from .library import KIND, native
from .streams import index_of

#: The figures of an H100. A test may set others.
CAPABILITY, MULTIPROCESSORS, TOTAL_BYTES = (9, 0), 132, 80 << 30
_SYNC_DEBUG_MODES = ("default", "warn", "error")

Event, Stream, OutOfMemoryError = streams.Event, streams.Stream, torch.cuda.OutOfMemoryError
device, current_device, set_device = streams.on_device, streams.current_device, streams.set_device
stream, current_stream, default_stream = streams.on_stream, streams.current_stream, streams.default_stream
CUDAGraph = graphs.Graph
synchronize, occupy = streams.synchronize, streams.occupy
#: `torch.utils.checkpoint` saves a device's random state only if this is set.
_initialized = True


def register():
    library = native()
    torch.utils.rename_privateuse1_backend(KIND)
    library.sim_start(ledger.observer)
    torch._register_device_module(KIND, sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend()
    setattr(torch.Tensor, KIND, _move)
    torch.Tensor.record_stream = _record_stream


def _move(tensor, *args, **kwargs):
    """`Tensor.sim()`, with the arguments of `Tensor.cuda()`. torch's own hides some from modes."""
    if has_torch_function_unary(tensor):
        return handle_torch_function(_move, (tensor,), tensor, *args, **kwargs)

    def move(device=None, non_blocking=False, memory_format=torch.preserve_format):
        target = torch.device(KIND, index_of(device))
        return tensor.to(target, non_blocking=non_blocking, memory_format=memory_format)

    return move(*args, **kwargs)


def _record_stream(tensor, stream):
    """Memory is never reused early here, so only the arguments are checked."""
    if tensor.device != stream.device:
        raise RuntimeError(f"a tensor on {tensor.device} was recorded on a stream of {stream.device}")


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def is_current_stream_capturing():
    return False


def device_count():
    return 2


def get_device_name(device=None):
    return "simulated GPU"


def get_device_capability(device=None):
    return CAPABILITY


def get_device_properties(device=None):
    return types.SimpleNamespace(multi_processor_count=MULTIPROCESSORS, total_memory=TOTAL_BYTES)


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def get_sync_debug_mode():
    return native().sim_sync_debug_mode()


def set_sync_debug_mode(mode):
    native().sim_set_sync_debug_mode(mode if isinstance(mode, int) else _SYNC_DEBUG_MODES.index(mode))


def manual_seed_all(seed):
    for index in range(device_count()):
        torch.ops.sim.default_generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return torch.ops.sim.default_generator(index_of(device)).get_state()


def set_rng_state(state, device=None):
    torch.ops.sim.default_generator(index_of(device)).set_state(state)


def memory_allocated(device=None):
    return native().sim_allocated_bytes(index_of(device))


def memory_reserved(device=None):
    """There is no caching allocator, so nothing is reserved beyond the live tensors."""
    return memory_allocated(device)


def max_memory_allocated(device=None):
    return native().sim_peak_bytes(index_of(device))


def reset_peak_memory_stats(device=None):
    native().sim_reset_peak(index_of(device))


def mem_get_info(device=None):
    return TOTAL_BYTES - memory_allocated(device), TOTAL_BYTES
