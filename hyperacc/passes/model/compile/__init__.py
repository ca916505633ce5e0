"""`compile`: `torch.compile` in place, falling back graph by graph."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import compiler
from hyperacc.compat.torch.modes import is_transformed
from hyperacc.errors import ConfigError, StrictError, summary
from hyperacc.guard import probe
from hyperacc.options.kinds import suggestion
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass
from hyperacc.passes.model.compile import regions
from hyperacc.passes.model.skipping import batch
from hyperacc.runtime import interception
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.log import logger

Call = Callable[..., Any]

#: Training, validation and one changing size explain this many compilations of a function.
_EXPECTED_RECOMPILES = 3
_MAX_EXPLANATIONS = 50


class _Thread(threading.local):
    #: A compiled region is running.
    inside = False


_thread = _Thread()
#: A method is hidden once, however many models have it.
_hidden: dict[tuple[type, str], Shared] = {}


def _entry(cls: type, name: str) -> Call:
    """The function at which a class's method is compiled."""
    method = interception.definition(cls, name)[1]

    def entry(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return method(module, *args, **kwargs)

    return interception.own_code(entry, f"{cls.__name__}.{name}")


def _hide_from_compiler(cls: type, name: str, edits: Edits) -> None:
    owner = interception.definition(cls, name)[0]

    def install(shared: Edits) -> None:
        shared.on_undo(lambda: _hidden.pop((owner, name)))
        shared.set_attribute(owner, name, torch.compiler.disable(vars(owner)[name]))

    _hidden.setdefault((owner, name), Shared(install)).acquire(edits)


def _holds_tensor(value: object, depth: int = 3) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return depth > 0 and any(_holds_tensor(item, depth - 1) for item in value[:32])
    return isinstance(value, Tensor)


def _defers_logits(module: nn.Module) -> bool:
    """A graph around the output layer would compute all the logits."""
    return torch.is_grad_enabled() and interception.is_intercepted(module, "ignored_labels")


class Compile(Pass):
    def declines(self, target: nn.Module) -> str | None:
        if any(map(compiler.is_compiled, target.modules())):
            return "the model is already compiled"
        if self.must_keep_random_draws:
            return DETERMINISTIC
        if not self.auto:
            return None
        too_old = "with this torch, a backward graph that fails to compile ends the job; set compile=True"
        reason = self.device.against_compile()
        return reason or (None if compiler.can_compile_backward_now() else too_old)

    def apply(self, target: nn.Module) -> None:
        name, known = self.options["compile_backend"], torch.compiler.list_backends(exclude_tags=())
        if name not in known and name.lower() in known:
            name = name.lower()
        if name not in known:
            allowed = ", ".join(["eager", "aot_eager", *torch.compiler.list_backends()])
            hint = suggestion(name, known)
            raise ConfigError(f"compile_backend cannot be {name!r}. Allowed: {allowed}.{hint}")
        self._user_backend = compiler.compile_backend(name, self.options["compile_mode"])
        self._compiled: dict[object, Call | None] = {}
        self._recompiles: collections.Counter[CodeType] = collections.Counter()
        self._graphs = 0
        self._entered = self._warned = self._stood_back = False
        self._strict_error: StrictError | None = None
        self._limit_compile_threads()
        modules = regions.modules(target, self.options["compile_drilldown_threshold"])
        intercepted = [self._intercept(module) for module in modules]
        if not any(intercepted):
            raise Declined("no module of the model can be compiled in place")
        self.outcome.count("graphs", 0)
        self.outcome.note(f"{name}; random masks may differ from stock")
        self.outcome.waiting = True

    def _limit_compile_threads(self) -> None:
        if (workers := self.options["compile_max_parallel"]) is not None:
            config = compiler.inductor_config()
            before = config.compile_threads
            config.compile_threads = workers
            self.edits.on_undo(lambda: setattr(config, "compile_threads", before))

    def _intercept(self, module: nn.Module) -> bool:
        names = [name for name in regions.methods(module) if interception.can_intercept(module, name)]
        if not names or any(interception.is_intercepted(module, self.name, name) for name in names):
            return False
        # Equal blocks share their graphs. Unequal ones of one class must not share its recompile limit.
        shapes = hash(tuple(p.shape for p in module.parameters() if not nn.parameter.is_lazy(p)))
        for name in names:
            around = functools.partial(self._call, shapes, name)
            interception.intercept(module, name, self.name, around, self.edits)
        if regions.is_lightning(module):
            for name in ("log", "log_dict"):
                _hide_from_compiler(type(module), name, self.edits)
        return True

    def _call(
        self, shapes: int, name: str, proceed: Call, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if _thread.inside or probe.is_running():
            return proceed(module, *args, **kwargs)
        if batch.must_run_eagerly() or _defers_logits(module):
            self._stood_back = True
            return proceed(module, *args, **kwargs)
        in_layer = batch.is_in_layer()
        key = (type(module), name, shapes, in_layer)
        if key not in self._compiled:
            # Other methods count once they are trained through, which leaves `generate` and the like eager.
            trained = torch.is_grad_enabled() and module.training and _holds_tensor((args, kwargs))
            if name != "forward" and not trained:
                return proceed(module, *args, **kwargs)
            self._compiled[key] = torch.compile(
                _entry(type(module), name),
                backend=self._backend,
                fullgraph=self.options["compile_fullgraph"],
                dynamic=in_layer or self.options["compile_dynamic"],
            )
        compiled = self._compiled[key]
        if compiled is None or is_transformed():
            return proceed(module, *args, **kwargs)
        self._entered = _thread.inside = True
        try:
            return self._run(key, compiled, proceed, (module, *args), kwargs)
        finally:
            _thread.inside = False

    def _run(self, key: object, compiled: Call, eagerly: Call, args: Any, kwargs: Any) -> Any:
        fullgraph = self.options["compile_fullgraph"]
        try:
            with contextlib.nullcontext() if fullgraph else compiler.eager_on_tracing_errors():
                result = compiled(*args, **kwargs)
        except (compiler.dynamo_error(), compiler.recompile_limit_error()) as error:
            if not fullgraph:
                raise
            problem = summary(error)
        else:
            if self._graphs:
                self.outcome.calls += 1
            if error_of_backend := self._strict_error:
                self._strict_error = None
                raise error_of_backend
            return result
        # A single graph fails before any of it runs, so nothing is repeated. If the cause was the user's
        # own error, this raises it as it is.
        result = eagerly(*args, **kwargs)
        self._compiled[key] = None
        self.fault(f"{type(args[0]).__name__} runs eagerly, because it is not one graph ({problem})")
        return result

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Call:
        self._explain(graph)
        try:
            with compiler.compile_backward_now():
                compiled = self._user_backend(graph, inputs)
        except compiler.restart_error():
            raise  # torch's own request to trace again
        except Exception as error:
            try:
                self.fault(f"a graph runs eagerly, because compiling it failed ({summary(error)})")
            except StrictError as strict:
                self._strict_error = strict  # torch would swallow or wrap it here
            return graph.forward
        self._graphs += 1
        self.outcome.count("graphs")
        return compiled

    def _explain(self, graph: torch.fx.GraphModule) -> None:
        self._list_event("graph_breaks", "graph break", compiler.graph_break(graph))
        if recompile := compiler.recompile_cause():
            code, cause = recompile
            self._recompiles[code] += 1
            if self._recompiles[code] > _EXPECTED_RECOMPILES and not self._warned:
                self._warned = True
                message = f"{code.co_name} keeps recompiling, and runs eagerly beyond torch's limit: {cause}"
                self.outcome.note(message)
                logger.warning("[compile] %s", message)
            self._list_event("recompiles", "recompile", cause)

    def _list_event(self, key: str, label: str, event: str | None) -> None:
        if event and self.options["compile_explain"]:
            listed = self.outcome.details.setdefault(key, [])
            if event not in listed and len(listed) < _MAX_EXPLANATIONS:
                listed.append(event)
                logger.info("[compile] %s: %s", label, event)

    def after_step(self) -> None:
        if not self.outcome.waiting:
            return
        self.outcome.waiting = False
        if self._entered and not self._graphs and not self.outcome.faulted:
            self.fault("torch captured no graph in the first step")
        elif not self._entered and self._stood_back:
            self.outcome.delegated = True
            self.outcome.note(
                "steps that skip rows compile only their row-wise blocks, and the model has none"
            )
        elif not self._entered:
            self.outcome.note("the first step reached no compiled module")
            logger.warning("[compile] The first step reached no compiled module.")


PASS = Compile
