"""Dynamo, AOTAutograd and Inductor."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, ModuleType
from typing import Any

import torch

from hyperacc import compat
from hyperacc.compat import Private
from hyperacc.compat.torch.modules import children_of
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.imports import when_imported

#: Loaded once anything may be compiled.
COMPILER = "torch._dynamo"
#: The types of a graph's numbers that depend on sizes.
SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool

_SKIP_CODE = Private("torch._dynamo.eval_frame", "skip_code", "compile")
_LOOK_UP_BACKEND = Private(COMPILER, "lookup_backend", "compile")
_MODE_OPTIONS = Private("torch._inductor", "list_mode_options")
_RUN_ONLY = Private(COMPILER, "run", "generate")
_MARK_DYNAMIC = Private(COMPILER, "maybe_mark_dynamic", "generate")
_SUPPRESS_ERRORS = Private("torch._dynamo.config", "suppress_errors", "compile")
_BACKWARD_NOW = Private("torch._functorch.config", "force_non_lazy_backward_lowering", since="2.10")
_TORCHS_RANDOM = Private("torch._inductor.config", "fallback_random")
_FORCE_LAYOUT = Private("torch._inductor.config", "force_layout_optimization")
_SKIP_HOOK_GUARDS = Private("torch._dynamo.config", "skip_nnmodule_hook_guards")
_NUMPYS_RANDOM = Private("torch._dynamo.config", "use_numpy_random_stream", "compile", "capture")
_COMPTIME = Private("torch._dynamo.comptime", "comptime", "compile", "capture")
_TRACKER = Private("torch._dynamo.comptime", "ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker")
_FIXED_FLOATS = Private("torch._dynamo.config", "specialize_float", since="2.6")
_FIXED_INTEGERS = Private("torch._dynamo.config", "specialize_int")
_EQUAL_SIZES = Private("torch.fx.experimental._config", "use_duck_shape", since="2.5")
_FAKE_TENSOR = Private("torch._subclasses", "FakeTensor")
_MODE_SWITCHES = [
    Private("torch._C", "_set_grad_enabled"),
    *(Private("torch.amp.autocast_mode", name) for name in ("_enter_autocast", "_exit_autocast")),
]
_LOG_USAGE = Private("torch._C", "_log_api_usage_once")
_SPLIT_FOR_DDP = Private("torch._dynamo.config", "optimize_ddp")
_LIMIT = Private("torch._dynamo.config", "recompile_limit", since="2.7")
_TOTAL_LIMIT = Private("torch._dynamo.config", "accumulated_recompile_limit", since="2.7")
_CODE_CACHE = Private("torch._inductor.codecache", "CppCodeCache")
_PICK_INSTRUCTIONS = Private("torch._inductor.cpu_vec_isa", "pick_vec_isa", since="2.5")
_REORDER = Private("torch._C", "_dynamo.eval_frame._set_lru_cache", since="2.10")
_RECOMPILE_LIMIT = Private("torch._dynamo.exc", "FailOnRecompileLimitHit", since="2.6")
_TRANSLATOR = Private("torch._dynamo.symbolic_convert", "InstructionTranslator.current_tx")
_TRACED_CODE = Private("torch._guards", "TracingContext.get_traced_code", "compile", "capture", since="2.8")
_CHANGED = Private(
    "torch._dynamo.side_effects",
    "SideEffects._get_modified_vars",
    "keep_activations",
    "generate",
    since="2.8",
)
_GUARD_FAILURES = Private("torch._dynamo.utils", "guard_failures")
_BREAK_REASON = Private("torch._dynamo.output_graph", "OutputGraph.compile_subgraph_reason")
_WRAPPED_MODULE = Private("torch._dynamo.eval_frame", "OptimizedModule._orig_mod")
_COMPILED_CALL = Private("torch.nn", "Module._compiled_call_impl", "compile", "channels_last")
_FRAME_CALLBACK = Private("torch._C", "_dynamo.eval_frame.get_eval_frame_callback", since="2.6")
_SWAP_FRAME_CALLBACK = Private("torch._C", "_dynamo.eval_frame.set_eval_frame", "compile")
_DISABLE = Private("torch", "_disable_dynamo")

#: Gives the base class of failures of tracing, as opposed to errors of the traced code at run time.
_dynamo_error = Private("torch._dynamo.exc", "TorchDynamoException", "compile", "capture").get
restart_error = Private("torch._dynamo.exc", "RestartAnalysis", "compile").get
skip_frame_error = Private("torch._dynamo.exc", "SkipFrame", "compile", "capture").get
inductor_config = Private("torch._inductor.config", "compile_threads").owner


def skip_frames(*functions: Any) -> None:
    """Keeps the compiler from starting a graph at these functions. It may still inline them."""
    if skip := _SKIP_CODE.get():
        for function in functions:
            skip(function.__code__)


# Before 2.8, each call of torch's getter drops a reference to its result, until the interpreter crashes.
_frame_callback = _FRAME_CALLBACK.get() if torch.__version__ >= "2.8" else None
_swap_frame_callback = _SWAP_FRAME_CALLBACK.get()


def in_dynamo() -> bool:
    """True while a function is traced, and in the eager stretches of a compiled one."""
    if torch.compiler.is_compiling():
        return True
    if _frame_callback or not _swap_frame_callback:
        return _frame_callback is not None and _frame_callback() is not None
    callback = _swap_frame_callback(None)
    _swap_frame_callback(callback)
    return callback is not None


# Otherwise Dynamo would take it for a function to compile, whenever it is asked in an eager stretch.
when_imported(COMPILER, lambda _: skip_frames(in_dynamo))


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable` for hooks, which is cheap while no compiled function is running."""
    # torch sets an attribute on what it is given, which a bound method would refuse.
    disabled = _DISABLE.get(torch.compiler.disable)(functools.partial(function))
    compiler = _frame_callback or (lambda: True if COMPILER in sys.modules else None)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if compiler() is None else disabled(*args, **kwargs)

    return call


class Settings(threading.local):
    """A context with other values for those of these settings that exist. It may be entered at every call.

    Some releases refuse to enter a patch twice, so each thread has its own, and only the outermost use acts.
    """

    def __init__(self, values: dict[Private, object]) -> None:
        self._values, self._depth = values, 0

    @functools.cached_property
    def _patches(self) -> list[Any]:
        # Made once, because each patch leaves a ContextVar behind.
        owners: dict[Any, dict[str, object]] = {}
        for setting, value in self._values.items():
            if setting.exists:
                owners.setdefault(setting.owner(), {})[setting.name] = value
        return [owner.patch(changes) for owner, changes in owners.items()]

    def __enter__(self) -> None:
        for patch in () if self._depth else self._patches:
            patch.__enter__()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        for patch in () if self._depth else self._patches:
            patch.__exit__(None, None, None)


eager_on_errors = Settings({_SUPPRESS_ERRORS: True})
#: Late hooks are noticed, NumPy keeps its generator, DDP splits no graph, and recompiles have our own limit.
while_tracing = Settings(
    {_SKIP_HOOK_GUARDS: False, _NUMPYS_RANDOM: True, _SPLIT_FOR_DDP: False, _LIMIT: 4096, _TOTAL_LIMIT: 4096}
)
#: Under `dynamic=True` only tensors' sizes vary, and two that happen to be equal get a symbol each.
with_symbolic_sizes = Settings({_FIXED_FLOATS: True, _FIXED_INTEGERS: True, _EQUAL_SIZES: False})
#: A backward graph's errors surface where a backend can catch them, and random numbers are torch's own.
while_compiling = Settings({_BACKWARD_NOW: True, _TORCHS_RANDOM: True})
_forced_layout = Settings({_FORCE_LAYOUT: True})


def channels_last(is_wanted: bool) -> AbstractContextManager[Any]:
    """By itself Inductor declines it for dynamic shapes: https://github.com/pytorch/pytorch/issues/102670"""
    return _forced_layout if is_wanted else contextlib.nullcontext()


@functools.cache
def probe_cpu_meanwhile() -> None:
    """Inductor first builds test programs for the CPU's instruction sets. That can overlap with tracing."""
    _CODE_CACHE.get()  # two threads must not import it at once

    def probe() -> None:
        with contextlib.suppress(Exception):  # Inductor asks again, and raises then
            _PICK_INSTRUCTIONS.get()()

    threading.Thread(target=probe, name="hyperacc compiler probe", daemon=True).start()


def without_tracing(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """Runs one of the function's existing graphs if its guards hold, and otherwise the function itself."""
    run_only = _RUN_ONLY.get()
    return run_only and run_only(function)


def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    """A graph that is traced with this tensor takes any size for the axis, if the code allows."""
    _MARK_DYNAMIC.require()(tensor, axis)


def can_compile_backward_now() -> bool:
    return _BACKWARD_NOW.exists


def recompile_limit() -> int:
    return _LIMIT.get(8)


def _keep_graphs_in_order(edits: Edits) -> None:
    """A recomputation must find its forward's graph: https://github.com/pytorch/pytorch/issues/166926"""
    if reorder := _REORDER.get():
        reorder(False)
        edits.on_undo(lambda: reorder(True))


stable_order = Shared(_keep_graphs_in_order)


def is_tracing_error(error: Exception) -> bool:
    return isinstance(error, (_dynamo_error(), _RECOMPILE_LIMIT.get(())))


def failure(error: BaseException) -> str:
    """The line at which tracing failed, and Dynamo's reason. It passes over torch's lines and ours."""
    ours = (
        os.path.dirname(torch.__file__) + os.sep,
        os.path.dirname(os.path.dirname(compat.__file__)) + os.sep,
    )
    frames = [
        frame for frame in getattr(error, "real_stack", None) or () if not frame.filename.startswith(ours)
    ]
    reason = str(error).strip().partition("\n")[0][:120] or type(error).__name__
    return f"{frames[-1].filename}:{frames[-1].lineno}: {reason}" if frames else reason


#: `comptime(function)` in traced code has Dynamo call `function(tracer)` there and then.
comptime: Any = None
when_imported(COMPILER, lambda _: globals().update(comptime=_COMPTIME.get()))


def traced_object(tracer: Any, name: str) -> object:
    """Within `comptime`: the object that a local variable of the traced function holds, or None."""
    tracker = _TRACKER.of(tracer.get_local(name), lambda: None)()
    return getattr(tracker, "value", None)


def attribute_behind(tracer: Any, name: str, root: str) -> str | None:
    """Within `comptime`: the attribute that a local variable was read from. Asking adds no guard.

    None unless it belongs to the module that the traced function has as `root`, or to one within that.
    """
    source = getattr(_TRACKER.of(tracer.get_local(name), lambda: None)(), "source", None)
    found = re.fullmatch(rf"L\['{root}'\](?:\._modules\['[^']+'\])*\.(\w+)", _path_of(source))
    return found and found[1]


def compile_backend(name: str, mode: str) -> Callable[..., Any]:
    """The registered backend, with Inductor's mode applied."""
    backend = _LOOK_UP_BACKEND.require()(name)
    if name != "inductor" or mode == "default":
        return backend
    patches = _MODE_OPTIONS.require()(mode)
    return lambda graph, inputs: backend(graph, inputs, config_patches=patches)


def generate_code(graph: torch.fx.GraphModule) -> None:
    """Brings `graph.forward` up to date. Dynamo's graphs put that off, and then run global hooks."""
    graph.recompile()
    graph.code  # noqa: B018  (reading it does the work)


def switches_mode(node: torch.fx.Node) -> bool:
    """True for the nodes with which a graph enters and leaves autocast or `no_grad`."""
    return any(node.target is switch.get() for switch in _MODE_SWITCHES)


def launches_nothing(node: torch.fx.Node) -> bool:
    """True for a node that only names a value, switches a mode or logs."""
    return not node.op.startswith("call_") or switches_mode(node) or node.target is _LOG_USAGE.get()


def is_custom_function(node: torch.fx.Node) -> bool:
    """Its first two arguments are the graphs of an `autograd.Function`'s forward and backward."""
    is_nested = getattr(node.target, "namespace", None) == "higher_order"
    return is_nested and getattr(node.target, "__name__", "") == "autograd_function_apply"


def loses_its_gradient(node: torch.fx.Node) -> bool:
    """True for a traced `autograd.Function` whose backward would get zeros in place of its gradient.

    Dynamo has the traced forward return its intermediate values after its results. Where a step such as `to`
    or `mul_` gave back its argument, torch 2.11 so returns a result twice, and the gradient goes to the
    second, which backward does not read.
    """
    if not is_custom_function(node):
        return False
    owner: Any = node.graph.owning_module
    forward, backward = (owner.get_submodule(body.target).graph for body in node.all_input_nodes[:2])
    outputs: list[Any] = []
    torch.fx.map_arg(
        list(forward.nodes)[-1].args[0][0], lambda x: outputs.append(x.meta.get("example_value"))
    )
    intermediates = sum(x.op == "placeholder" and x.name.startswith("unused_") for x in backward.nodes)
    results = [x for x in outputs[: len(outputs) - intermediates] if isinstance(x, torch.Tensor)]
    return any(result is other for result in results for other in outputs[len(outputs) - intermediates :])


def is_plain_example(value: torch.Tensor) -> bool:
    """For a graph's example of a tensor: False if that is sparse, or a subclass that acts on its own."""
    return type(value) is _FAKE_TENSOR.get() and value.layout is torch.strided and not value.is_nested


def size_at(size: Any, symbols: dict[str, int]) -> int:
    """A graph's size or stride, with these values for its symbols."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    return int(expression.xreplace({symbol: symbols[str(symbol)] for symbol in expression.free_symbols}))


def as_traced(sizes: Any) -> tuple[Any, ...]:
    """A graph's sizes or strides as they were in the traced call. Asking adds no guard."""
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)


def graph_break(graph: torch.fx.GraphModule) -> str | None:
    """Why and where a captured graph ends early, or None if it reaches the function's end."""
    cause = _BREAK_REASON.of(graph)
    if cause is None or not getattr(cause, "graph_break", False):
        return None
    frame = cause.user_stack[-1] if cause.user_stack else None
    where = f"{frame.filename}:{frame.lineno}: " if frame else ""
    return where + str(cause.reason).strip().splitlines()[0]


def traced_code() -> list[CodeType]:
    """Inside a backend: the code of each function that went into the graph."""
    return _TRACED_CODE.require()() or []


def has_traced_hook() -> bool:
    """Inside a backend: True if Dynamo has made a tensor's hook an `autograd.Function`, as 2.11 does."""
    return any(
        code.co_name == "backward" and code.co_filename.endswith("external_utils.py")
        for code in traced_code()
    )


def changes_state(apart_from: tuple[str, ...]) -> bool:
    """Inside a backend: True if the traced call changes a Python object that it has not made.

    Changes to the globals of the Python modules whose names begin with one of `apart_from` do not count.
    """
    output = _TRANSLATOR.require()().output
    for changed in _CHANGED.of(output.side_effects, list)():
        if "Existing" in type(changed.mutation_type).__name__:
            # Dynamo imports each module that it reads globals from into its own.
            root = re.match(r"G\['(\w+)'\]", _path_of(changed.source))
            owner = root and output.global_scope.get(root[1])
            if not (isinstance(owner, ModuleType) and owner.__name__.startswith(apart_from)):
                return True
    return False


def _path_of(source: Any) -> str:
    path = getattr(source, "name", "")
    return path() if callable(path) else path


def recompile_cause() -> tuple[CodeType, str] | None:
    """Inside a backend: the function being compiled again and the guard that failed, if any."""
    try:
        code = _TRANSLATOR.require()().f_code
        failures = _GUARD_FAILURES.require().get(code)
    except AttributeError:
        return None
    # Each earlier compilation reports a failed guard, as "0/2: cause". The latest one tells what changed.
    found = [re.match(r"(?:\d+/(\d+): )?(.+)", str(failure)) for failure in reversed(failures or ())]
    latest = max(filter(None, found), key=lambda match: int(match[1] or 0), default=None)
    return (code, latest[2]) if latest else None


def is_compiled(module: torch.nn.Module) -> bool:
    """True for the result of `torch.compile(module)` or `module.compile()`."""
    is_wrapper = _WRAPPED_MODULE.name in children_of(module) or type(module).__module__.startswith(COMPILER)
    return is_wrapper or _COMPILED_CALL.of(module) is not None
