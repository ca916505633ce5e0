"""One adapter for each kind of device. Other code asks the adapter, and never tests a device's name."""

import contextlib
import functools
import importlib.util
import itertools
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import torch

from hyperacc.hardware import heap, limits, locate, native, topology
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits

#: The backends of an operator: C++ kernels, Triton kernels, and plain PyTorch.
CPU, TRITON, REFERENCE = "cpu", "triton", "reference"

#: The most that a process's own context, libraries and collectives are taken to need on a GPU.
_OWN_CONTEXT_BYTES = 2 << 30

#: For each GPU and thread: the stream that records CUDA graphs, and the last one, for its memory pool.
_recordings: dict[object, tuple[Any, Any]] = {}

#: A copy on its way. `upload(blocking)` gives the tensor, for use on the current stream.
Upload = Callable[[bool], torch.Tensor]


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_version() -> str | None:
    return importlib.import_module("triton").__version__ if has_triton() else None


@functools.cache
def _tensors_use_malloc() -> bool:
    """Some builds of torch bring mimalloc."""
    before, trial = heap.allocated() or 0, torch.empty(1 << 14, dtype=torch.uint8, device=CPU)
    return (heap.allocated() or 0) - before >= len(trial)


class Device:
    """A device about which we know nothing, so that auto leaves its model alone."""

    #: The model computes on the host's own cores, and its tensors are in the host's memory.
    is_host = False
    #: The key under which torch's dispatcher finds our operators. None where only references run.
    dispatch_key: str | None = None
    #: Batches reach it sooner from pinned memory.
    pins_memory = False
    #: `runtime.Event` can time its work without waiting for it.
    has_events = False
    #: `upload` can copy to it beside its other work.
    has_streams = False
    #: Compiled code can be replayed as CUDA graphs.
    has_graphs = False
    #: torch has fused Adam and SGD kernels for it.
    has_fused_optimizers = False
    #: float32 convolutions round to TF32 unless told otherwise.
    convolves_in_tf32 = False
    #: Its autocast computes `torch.pow` in float32.
    autocast_widens_pow = False
    #: `free_bytes` has an answer.
    tells_free_memory = False
    #: The library that runs its collectives.
    collectives = "NCCL or RCCL"
    #: The package whose `profiler` traces it, and the category of its work in such a trace.
    profiler_package, trace_category = "torch", "cpu_op"
    #: Why channels_last is never used here, even when it is on.
    refuses_channels_last: str | None = None

    def __init__(self, kind: str, index: int | None = None) -> None:
        #: torch's name for it, and its number among the visible ones if that is known.
        self.kind, self.index = kind, index

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    @property
    def device(self) -> torch.device:
        return torch.device(str(self))

    @property
    def runtime(self) -> Any:
        """torch's module for it, such as `torch.cuda`, or None."""
        return getattr(torch, self.kind, None)

    @property
    def name(self) -> str:
        """The product, where the runtime tells it."""
        return self.kind

    def count(self) -> int:
        """How many accelerators of this kind are visible. It does not initialise their runtime."""
        return 0

    def numbered(self) -> "Device":
        """With the number that its tensors have."""
        return self

    def has_bfloat16(self) -> bool:
        return True

    def has_grouped_gemm(self, dtype: torch.dtype) -> bool:
        """Whether torch's `grouped_mm` is the way to multiply by stacked weights of this dtype here."""
        return False

    def rounds_products(self) -> bool:
        """True while its float32 matrix products are computed in TF32 or bfloat16."""
        return False

    def backend(self) -> str:
        """Which kernels serve its tensors."""
        return REFERENCE

    def fingerprint(self) -> tuple[object, ...]:
        """All that a kernel's speed may depend on here."""
        return topology.cpu_identity(), self.name, triton_version()

    def against_compile(self) -> str | None:
        """Why auto should not compile here."""
        return f"auto does not compile on {self.kind}; set compile=True"

    def against_channels_last(self, half_precision: bool) -> str | None:
        """Why auto should not use channels_last here."""
        return f"no gain is known on {self.kind}; set channels_last=True"

    def as_current(self) -> AbstractContextManager[object]:
        """Makes it the device on which Triton launches."""
        return contextlib.nullcontext()

    def multiprocessors(self) -> int:
        """How many Triton programs run side by side. Two stand for them in the interpreter."""
        return 2

    def is_capturing(self) -> bool:
        """True while the program records a CUDA graph, in which nothing may be probed or timed."""
        return False

    def recorded(self, work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Where it `has_graphs`: runs `work`, and gives a function that launches the same kernels again.

        That returns the same tensor at each call. A later recording may overwrite it.
        """
        raise NotImplementedError

    def synchronize(self) -> None:
        if hasattr(self.runtime, "synchronize"):
            self.runtime.synchronize()

    def upload(self, tensor: torch.Tensor) -> Upload:
        """Starts to copy a tensor of the host's."""
        raise NotImplementedError

    def send(self, table: torch.Tensor) -> torch.Tensor:
        """The device's copy of a small tensor that nobody will write to. The host does not wait for it."""
        if self.is_host:
            return table
        return (table.pin_memory() if self.has_streams else table).to(self.device, non_blocking=True)

    def has_varlen_attention(self, dtype: torch.dtype, head_dim: int) -> bool:
        """Whether torch has a kernel here for attention over sequences that lie end to end."""
        return False

    def warn_of_synchronisations(self, edits: Edits) -> bool:
        """Has each call that waits for the device give a warning, until undone. False if it cannot."""
        return False

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes for `work`."""
        self.synchronize()
        start = perf_counter()
        work()
        self.synchronize()
        return perf_counter() - start

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        """Call the result to stop it. That gives a function for the seconds, and only that one waits."""
        if not self.has_events:
            start = perf_counter()
            return lambda: functools.partial(float, perf_counter() - start)
        first, last = (self.runtime.Event(enable_timing=True) for _ in range(2))
        first.record(self.runtime.current_stream(self.index))

        def seconds() -> float:
            last.synchronize()
            return first.elapsed_time(last) / 1000

        def stop() -> Callable[[], float]:
            last.record(self.runtime.current_stream(self.index))
            return seconds

        return stop

    def random_state(self) -> torch.Tensor:
        """That of its default generator, which the host keeps."""
        has_own = hasattr(self.runtime, "get_rng_state")
        return self.runtime.get_rng_state(self.device) if has_own else torch.get_rng_state()

    def set_random_state(self, state: torch.Tensor) -> None:
        if hasattr(self.runtime, "set_rng_state"):
            self.runtime.set_rng_state(state, self.device)
        else:
            torch.set_rng_state(state)

    def free_bytes(self) -> int:
        """What new tensors could take. It does not wait for the device."""
        raise NotImplementedError

    def spare_bytes(self) -> int:
        """What would still be free at the job's peak so far."""
        if self.is_host:  # the heap keeps what the job has freed
            return self.free_bytes()
        return self.free_bytes() + (self.allocated_bytes() or 0) - self.peak_bytes()

    def memory_gauges(self) -> list[limits.Gauge]:
        allocated = self.allocated_bytes() or 0
        return [limits.Gauge(allocated, allocated, self.peak_bytes(), self.free_bytes())]

    def is_shared(self) -> bool:
        """True for an accelerator on which another process computes, whose memory may grow at any time."""
        return False

    def allocated_bytes(self) -> int | None:
        """It rises and falls with the tensors that are alive. None where that cannot be told."""
        return (
            self.runtime.memory_allocated(self.index) if hasattr(self.runtime, "memory_allocated") else None
        )

    def peak_bytes(self) -> int:
        """The most memory in use so far: an accelerator's tensors, or else the resident set."""
        if hasattr(self.runtime, "max_memory_allocated"):
            return self.runtime.max_memory_allocated(self.device)
        return limits.peak_resident()


class Cpu(Device):
    is_host = has_fused_optimizers = tells_free_memory = True
    dispatch_key = "CPU"
    collectives = "Gloo"

    def backend(self) -> str:
        return CPU if native.available() else REFERENCE

    def free_bytes(self) -> int:
        return limits.memory()[1] // (ranks.current().local_size or 1)

    def memory_gauges(self) -> list[limits.Gauge]:
        return limits.gauges(self.allocated_bytes(), self.free_bytes())

    def allocated_bytes(self) -> int | None:
        return heap.allocated() if _tensors_use_malloc() else None

    def fingerprint(self) -> tuple[object, ...]:
        return topology.cpu_identity(), native.build(), torch.get_num_threads()

    def against_compile(self) -> str | None:
        return "auto leaves CPU models eager; set compile=True"

    def against_channels_last(self, half_precision: bool) -> str | None:
        return None if torch.backends.mkldnn.is_available() else "this torch has no oneDNN convolutions"


class Accelerator(Device):
    """One whose runtime has the interface of `torch.cuda`."""

    pins_memory = has_events = True

    @property
    def name(self) -> str:
        return self.runtime.get_device_name(self.index)

    def count(self) -> int:
        return self.runtime.device_count() if self.runtime else 0

    def free_bytes(self) -> int:
        free, total = self.runtime.mem_get_info(self.index)
        allowed = total * getattr(self.runtime, "get_per_process_memory_fraction", lambda _: 1)(self.index)
        usable = min(allowed, free + self.runtime.memory_reserved(self.index))
        return int(usable) - self.runtime.memory_allocated(self.index)

    def synchronize(self) -> None:
        self.runtime.synchronize(self.index)

    def numbered(self) -> Device:
        return type(self)(self.kind, self.runtime.current_device()) if self.index is None else self

    def is_capturing(self) -> bool:
        return self.runtime.is_current_stream_capturing()


class Cuda(Accelerator):
    has_graphs = has_fused_optimizers = convolves_in_tf32 = autocast_widens_pow = tells_free_memory = True
    has_streams = True
    dispatch_key = "CUDA"
    trace_category = "kernel"
    #: The major compute capabilities for which torch has a grouped kernel, in bfloat16 only.
    grouped_gemm_majors: tuple[int, ...] = (9, 10)

    def backend(self) -> str:
        return TRITON if has_triton() else REFERENCE

    def has_bfloat16(self) -> bool:
        return torch.cuda.get_device_capability(self.index) >= (8, 0)

    def is_shared(self) -> bool:
        uuid = getattr(torch.cuda.get_device_properties(self.index), "uuid", None)
        if count := uuid and locate.computing_processes(f"GPU-{uuid}"):
            return count > 1
        # Without NVML's list, as on ROCm and in some containers, others show only by their memory.
        free, total = torch.cuda.mem_get_info(self.index)
        return total - free - torch.cuda.memory_reserved(self.index) > _OWN_CONTEXT_BYTES

    @functools.cached_property
    def _upload_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.index)

    def recorded(self, work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        # `torch.cuda.graph` would also wait for the device, collect garbage and empty the allocator's cache.
        key, graph = (self.index, threading.get_ident()), torch.cuda.CUDAGraph()
        stream, earlier = _recordings.get(key) or (torch.cuda.Stream(self.index), None)
        current = torch.cuda.current_stream(self.index)
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            work()  # libraries make their workspaces for this stream
            graph.capture_begin(pool=earlier and earlier.pool(), capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        current.wait_stream(stream)
        _recordings[key] = stream, graph

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay

    def upload(self, tensor: torch.Tensor) -> Upload:
        with torch.cuda.stream(self._upload_stream):
            copy = tensor.to(self.device, non_blocking=True)
        arrived = self._upload_stream.record_event()

        def finish(blocking: bool) -> torch.Tensor:
            if blocking:  # the caller may then write to the original
                arrived.synchronize()
            current = torch.cuda.current_stream(self.index)
            current.wait_event(arrived)
            copy.record_stream(current)  # or its memory could be reused while that stream reads it
            return copy

        return finish

    def warn_of_synchronisations(self, edits: Edits) -> bool:
        if torch.cuda.get_sync_debug_mode():  # the job's own choice
            return False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("warn")
        edits.on_undo(lambda: torch.cuda.set_sync_debug_mode("default"))
        return True

    def has_grouped_gemm(self, dtype: torch.dtype) -> bool:
        # Elsewhere torch loops over the groups, with a wait in every product, and tracing rejects float32.
        if dtype != torch.bfloat16 or not hasattr(torch.nn.functional, "grouped_mm"):
            return False
        return torch.cuda.get_device_capability(self.index)[0] in self.grouped_gemm_majors

    def has_varlen_attention(self, dtype: torch.dtype, head_dim: int) -> bool:
        fits = dtype in (torch.float16, torch.bfloat16) and head_dim <= 256 and head_dim % 8 == 0
        return fits and torch.cuda.get_device_capability(self.index) >= (8, 0)

    def rounds_products(self) -> bool:
        matmul = torch.backends.cuda.matmul
        # Where both settings exist, reading the older one raises once the newer has been set.
        return (
            matmul.fp32_precision == "tf32"
            if hasattr(torch.backends, "fp32_precision")
            else matmul.allow_tf32
        )

    def against_compile(self) -> str | None:
        if not has_triton():
            return "Triton is not installed"
        return None if torch.cuda.get_device_capability(self.index) >= (7, 0) else "Triton needs sm_70"

    def against_channels_last(self, half_precision: bool) -> str | None:
        major, _ = torch.cuda.get_device_capability(self.index)
        if major >= 8 or (major == 7 and half_precision):
            return None
        return "it pays only on tensor cores (sm_80, or sm_70 in half precision); set channels_last=True"

    def as_current(self) -> AbstractContextManager[object]:
        is_current = self.index == torch.cuda.current_device()
        return contextlib.nullcontext() if is_current else torch.cuda.device(self.index)

    def multiprocessors(self) -> int:
        return torch.cuda.get_device_properties(self.index).multi_processor_count

    def seconds(self, work: Callable[[], object]) -> float:
        stop = self.start_timer()
        with self.as_current():
            work()
        return stop()()


class Rocm(Cuda):
    """AMD GPUs and Hygon DCUs."""

    grouped_gemm_majors = ()

    def against_compile(self) -> str | None:
        return None if has_triton() else "Triton is not installed"

    def against_channels_last(self, half_precision: bool) -> str | None:
        return "MIOpen's gain depends on the card and its version; set channels_last=True"


class Npu(Accelerator):
    collectives = "HCCL"
    profiler_package = "torch_npu"
    refuses_channels_last = "Ascend has its own layouts"

    def is_capturing(self) -> bool:
        return hasattr(self.runtime, "is_current_stream_capturing") and super().is_capturing()


#: By torch's name for the device. A test that puts its own class here changes every decision for that kind.
ADAPTERS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Rocm if torch.version.hip else Cuda, "npu": Npu}


def adapter(device: torch.device | str, index: int | None = None) -> Device:
    """For a `torch.device`, or for a kind and an index."""
    kind, index = (device, index) if isinstance(device, str) else (device.type, device.index)
    return ADAPTERS.get(kind, Device)(kind, index)


def host() -> Device:
    return adapter("cpu")


def dispatch_keys() -> set[str]:
    return {cls.dispatch_key for cls in ADAPTERS.values() if cls.dispatch_key}


def likely_device() -> Device:
    """Where a job on this host probably trains."""
    return next((found for found in map(adapter, ADAPTERS) if found.count()), None) or host()


def device_of(target: torch.nn.Module | torch.optim.Optimizer) -> Device:
    """Where the target trains, judged by where it is now."""
    if isinstance(target, torch.optim.Optimizer):
        tensors = itertools.chain.from_iterable(group["params"] for group in target.param_groups)
    else:
        tensors = itertools.chain(target.parameters(), target.buffers())
    found = map(adapter, {tensor.device for tensor in tensors if not tensor.is_meta})
    return min(found, key=lambda device: device.is_host, default=None) or likely_device()


def is_out_of_memory(error: BaseException) -> bool:
    """For any allocator. Those of the CPU and of Ascend raise a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(limits.OUT_OF_MEMORY.search(str(error)))
