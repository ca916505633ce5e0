"""Every private torch name that hyperacc uses, each behind a test for its presence."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from types import CodeType
from typing import Any

import torch
from torch.autograd import forward_ad


@functools.cache
def _find(module: str, name: str, default: Any = None) -> Any:
    try:
        return getattr(importlib.import_module(module), name, default)
    except ImportError:
        return default


# Tracing and transforms

_functorch_active = getattr(torch._C, "_are_functorch_transforms_active", bool)
_legacy_batched = getattr(getattr(torch._C, "_functorch", None), "is_legacy_batchedtensor", lambda _: False)
_jit_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)


def is_transformed() -> bool:
    """True under vmap, torch.func.grad, forward-mode AD or jit.trace, which kernels cannot serve."""
    return _functorch_active() or _jit_tracing() or getattr(forward_ad, "_current_level", -1) >= 0


def is_batched(tensor: torch.Tensor) -> bool:
    """True for a gradient under `is_grads_batched` or a vectorised Jacobian."""
    return _legacy_batched(tensor) or _functorch_active()


def no_dispatch_modes() -> AbstractContextManager[Any]:
    """Hides a probe from modes that count operators, such as selective checkpointing."""
    return _find("torch.utils._python_dispatch", "_disable_current_modes", contextlib.nullcontext)()


# Tensors


def version(tensor: torch.Tensor) -> int:
    """A number that in-place operations raise."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def onednn_linear() -> Callable[..., torch.Tensor] | None:
    """`F.linear` through oneDNN, without autograd, or None where torch lacks it."""
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return None
    linear = torch.ops.mkldnn._linear_pointwise.default
    # It ignores the stride of the bias.
    return lambda x, w, bias=None: linear(x, w, None if bias is None else bias.contiguous(), "none", [], "")


def twister_state(state: torch.Tensor) -> torch.Tensor | None:
    """The Mersenne Twister within the CPU generator's state, as csrc/bernoulli.cpp reads it."""
    return state[8:] if state.shape == (5056,) else None


# BatchNorm

BatchNormBase = torch.nn.modules.batchnorm._BatchNorm


def all_gather(gathered: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    """Fill a flat tensor by the collective that torch's SyncBatchNorm uses."""
    dist = torch.distributed
    if own.device.type == "cpu" or (not torch.compiler.is_compiling() and dist.get_backend(group) == "gloo"):
        dist.all_gather(list(gathered.split(len(own))), own, group=group)
    elif hasattr(dist, "all_gather_single"):
        dist.all_gather_single(gathered, own, group=group)
    else:
        dist.all_gather_into_tensor(gathered, own, group=group)


def wrap_sync_batchnorm_check(wrap: Callable[..., None], around: Callable[..., None]) -> None:
    """Wrap the method, of `(ddp, model)`, in which DDP refuses SyncBatchNorm on CPU."""
    ddp, name = torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"
    if hasattr(ddp, name):
        wrap(ddp, name, around)


def layer_sync(strategy: Any) -> Any:
    """The plugin with which a Lightning strategy converts BatchNorm layers, if it has one."""
    return getattr(strategy, "_layer_sync", None)


# DataLoader


def map_fetcher() -> Any:
    """The class whose `fetch(indices)` loads a batch of a map-style dataset, in whichever process."""
    return _find("torch.utils.data._utils.fetch", "_MapDatasetFetcher")


def reset_loader(loader: Any) -> None:
    """Forget the persistent workers that a copy shares with its original."""
    if "_iterator" in vars(loader):
        loader._iterator = None
    start_workers_eagerly(loader)


def start_workers_lazily(loader: Any, defer: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Make `iter(loader)` return `defer(loader, start)`, where `start()` builds the real iterator."""
    if hasattr(type(loader), "_get_iterator"):
        vars(loader)["_get_iterator"] = functools.partial(_deferred_iterator, loader, defer)


def _deferred_iterator(loader: Any, defer: Any) -> Any:
    return defer(loader, lambda: type(loader)._get_iterator(loader))


def start_workers_eagerly(loader: Any) -> None:
    vars(loader).pop("_get_iterator", None)


def loader_waits() -> list[tuple[type, str]]:
    """The methods in which a loop waits for its DataLoader: for a batch, and for workers to start."""
    names = {"_BaseDataLoaderIter": "__next__", "_MultiProcessingDataLoaderIter": "__init__"}
    found = [(_find("torch.utils.data.dataloader", cls), method) for cls, method in names.items()]
    return [(cls, method) for cls, method in found if cls]


# torch.distributed

_C10D = "torch.distributed.distributed_c10d"
LIGHTNING_SIGTERM_HANDLER = "_sigterm_notifier_fn"


def default_store() -> Any:
    """The default process group's key-value store, or None without a group."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return _find(_C10D, "_get_default_store", lambda: None)()


def _groups() -> dict[Any, Any]:
    """Each process group, with its members' global ranks."""
    return dict(getattr(_find(_C10D, "_world"), "pg_group_ranks", {}))


def process_groups() -> list[tuple[str, str, list[int]]]:
    """Each group's name, description and members."""
    return [(g.group_name, getattr(g, "group_desc", ""), list(ranks)) for g, ranks in _groups().items()]


def set_collective_timeouts(timeout: timedelta) -> Callable[[], None]:
    """Sets the timeout of every process group, and returns the inverse."""

    def assign(backend: Any, value: timedelta) -> None:
        (getattr(backend, "_set_default_timeout", None) or backend.set_timeout)(value)

    def backends() -> dict[tuple[str, str], Any]:
        return {(g.group_name, on.type): g._get_backend(on) for g in _groups() for on in g._device_types}

    # By name, because a backend that outlives `destroy_process_group` keeps its threads and sockets.
    before = {key: getattr(getattr(b, "options", None), "_timeout", None) for key, b in backends().items()}
    for backend in backends().values():
        assign(backend, timeout)

    def restore() -> None:
        for key, backend in backends().items():
            if earlier := before.get(key):
                assign(backend, earlier)

    return restore


def recorded_collectives() -> list[bytes]:
    """The flight recorders' pickles. Gloo, NCCL and HCCL each have their own."""
    c10d = getattr(torch._C, "_distributed_c10d", None)
    dumpers = [getattr(c10d, "_dump_fr_trace", None), getattr(c10d, "_dump_nccl_trace", None)]
    if "torch_npu" in sys.modules:
        dumpers.append(getattr(sys.modules["torch_npu"]._C._distributed_c10d, "_dump_hccl_trace", None))
    return [dump() for dump in dumpers if dump]


def collective_logger() -> Any:
    """Logs a dict with the key "error" for each collective that raises."""
    return _find("torch.distributed.c10d_logger", "_c10d_logger")


def hccl_group_options() -> Any:
    return sys.modules["torch_npu"]._C._distributed_c10d.ProcessGroupHCCL.Options()


# Memory history and profilers


def record_allocations(kind: str, entries: int) -> None:
    """Has the device's allocator keep its last so many events. 0 stops that."""
    record = getattr(torch, kind).memory._record_memory_history
    record("all", stacks="python", max_entries=entries) if entries else record(None)


def allocator_snapshot(kind: str) -> dict[str, Any]:
    return getattr(torch, kind).memory._snapshot()  # torch_npu's `_dump_snapshot` may start a profiler


def observe_out_of_memory(kind: str, observer: Callable[..., None]) -> None:
    extension = sys.modules["torch_npu" if kind == "npu" else "torch"]._C
    if attach := getattr(extension, f"_{kind}_attach_out_of_memory_observer", None):
        attach(observer)


def profile_as_snapshot(profile: Any) -> dict[str, Any]:
    return _find("torch.cuda._memory_viz", "_profile_to_snapshot")(profile)


def is_profiling() -> bool:
    return getattr(torch.autograd, "_profiler_enabled", bool)()


def wrap_profiler_start(wrap: Callable[..., None], around: Callable[..., Any]) -> None:
    """Wrap the function with which torch's profilers begin to record."""
    if hasattr(torch.autograd.profiler, name := "_enable_profiler"):
        wrap(torch.autograd.profiler, name, around)


def npu_utilisation_metrics(profiler: Any) -> Any:
    level, metrics = profiler.ProfilerLevel.Level1, profiler.AiCMetrics.ArithmeticUtilization
    return profiler._ExperimentalConfig(profiler_level=level, aic_metrics=metrics)


# torch.compile

#: Loaded once anything may be compiled.
COMPILER = "torch._dynamo"


def skip_frames(*functions: Any) -> None:
    """Keeps the compiler from starting a graph at these functions. It may still inline them."""
    if skip := _find("torch._dynamo.eval_frame", "skip_code"):
        for function in functions:
            skip(function.__code__)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable` for hooks, which is cheap while no compiled function is running."""
    disabled = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    compiler = getattr(frames, "get_eval_frame_callback", lambda: True)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if compiler() is None else disabled(*args, **kwargs)

    return call


def _patch_config(module: str, name: str, value: Any) -> AbstractContextManager[Any]:
    config = importlib.import_module(f"{module}.config")
    return config.patch(**{name: value}) if hasattr(config, name) else contextlib.nullcontext()


def can_compile_backward_now() -> bool:
    return hasattr(importlib.import_module("torch._functorch.config"), "force_non_lazy_backward_lowering")


def compile_backward_now() -> AbstractContextManager[Any]:
    """Makes a backward graph's compile errors surface where a backend can catch them."""
    return _patch_config("torch._functorch", "force_non_lazy_backward_lowering", True)


def eager_on_tracing_errors() -> AbstractContextManager[Any]:
    return _patch_config("torch._dynamo", "suppress_errors", True)


def inductor_config() -> Any:
    return importlib.import_module("torch._inductor.config")


def dynamo_error() -> type[Exception]:
    """The base class of failures of tracing, as opposed to errors of the traced code at run time."""
    return _find("torch._dynamo.exc", "TorchDynamoException", _Never)


def recompile_limit_error() -> type[Exception]:
    return _find("torch._dynamo.exc", "FailOnRecompileLimitHit", _Never)


class _Never(Exception):
    pass


def compile_backend(name: str, mode: str) -> Callable[..., Any]:
    """The registered backend, with Inductor's mode applied."""
    backend = _find("torch._dynamo", "lookup_backend")(name)
    if name != "inductor" or mode == "default":
        return backend
    patches = _find("torch._inductor", "list_mode_options")(mode)
    return lambda graph, inputs: backend(graph, inputs, config_patches=patches)


def graph_break(graph: torch.fx.GraphModule) -> str | None:
    """Why and where a captured graph ends early, or None if it reaches the function's end."""
    cause = getattr(graph, "compile_subgraph_reason", None)
    if cause is None or not getattr(cause, "graph_break", False):
        return None
    frame = cause.user_stack[-1] if cause.user_stack else None
    where = f"{frame.filename}:{frame.lineno}: " if frame else ""
    return where + str(cause.reason).strip().splitlines()[0]


def recompile_cause() -> tuple[CodeType, str] | None:
    """Inside a backend: the function being compiled again and the guard that failed, if any."""
    try:
        code = _find("torch._dynamo.symbolic_convert", "InstructionTranslator").current_tx().f_code
        failures = _find("torch._dynamo.utils", "guard_failures").get(code)
    except AttributeError:
        return None
    # Each earlier compilation reports a failed guard, as "0/2: cause". The latest one tells what changed.
    found = [re.match(r"(?:\d+/(\d+): )?(.+)", str(failure)) for failure in reversed(failures or ())]
    latest = max(filter(None, found), key=lambda match: int(match[1] or 0), default=None)
    return (code, latest[2]) if latest else None


def is_compiled(module: torch.nn.Module) -> bool:
    """True for the result of `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None


def is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [
        hook
        for name in ("_forward_pre_hooks", "_forward_hooks")
        for hook in getattr(module, name, {}).values()
    ]


def restart_error() -> type[Exception]:
    return _find("torch._dynamo.exc", "RestartAnalysis", _Never)


def has_hooks(module: torch.nn.Module) -> bool:
    """True if calling the module does more than its class's `forward`."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    shared = torch.nn.modules.module
    return "forward" in vars(module) or any(
        getattr(module, name, True) or getattr(shared, f"_global{name}", None) for name in names
    )


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """True if this CPU has matrix instructions for the dtype."""
    name = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(
        dtype
    )
    return name is None or (hasattr(torch.ops.mkldnn, name) and getattr(torch.ops.mkldnn, name)())
