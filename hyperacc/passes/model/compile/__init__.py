"""`compile`: `torch.compile` in place, block by block, falling back region by region."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat import transformers
from hyperacc.compat.torch import compiler
from hyperacc.compat.torch.modules import has_hooks_within
from hyperacc.errors import summary
from hyperacc.guard import probe
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass
from hyperacc.passes.model import blocks
from hyperacc.passes.model.compile import cache_slots, regions, state
from hyperacc.passes.model.compile.backend import Backend
from hyperacc.passes.model.compile.regions import Role
from hyperacc.passes.model.compile.state import Call, Place, Region, thread
from hyperacc.runtime import interception
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.log import logger

#: A method is hidden once, however many models have it.
_hidden: dict[tuple[type, str], Shared] = {}
_stable_order = Shared(compiler.keep_graphs_in_order)


@dataclass(frozen=True)
class _Site:
    """One method of one module."""

    name: str
    role: Role
    #: Equal modules share their graphs.
    kind: Hashable
    #: The class that has the method. FSDP2 later gives the module a subclass.
    owner: type
    cache_slot: int | None
    stand_ins: cache_slots.StandIns
    #: The function that the method hands to its own checkpoint, when that is compiled in its place.
    inner: Call | None = None


def _entry(site: _Site, label: str) -> Call:
    """The function at which a class's method is compiled."""
    method = site.inner or vars(site.owner)[site.name]

    def entry(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return method(module, *args, **kwargs)

    return interception.own_code(entry, label)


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
        if self.auto and (reason := self.device.against_compile()):
            return reason
        if not compiler.can_compile_backward_now():
            return "it needs torch 2.10, before which a graph that fails to compile can end the job"
        return None

    def apply(self, target: nn.Module) -> None:
        self._backend = Backend(self)
        self._regions: dict[Hashable, Region] = {}
        self._stand_ins: dict[Hashable, cache_slots.StandIns] = {}
        #: The methods other than `forward` that the job has trained through.
        self._trained: set[Hashable] = set()
        self._entered = self._stood_back = False
        self._limit_compile_threads()
        threshold = "compile_drilldown_threshold"
        found = regions.roles(target, self.options[threshold], not self.options.was_set(threshold))
        intercepted = [self._intercept(module, role) and role is not Role.PARENT for module, role in found]
        if not any(intercepted):
            raise Declined("no module of the model can be compiled in place")
        state.recomputation.acquire(self.edits)
        _stable_order.acquire(self.edits)
        self.outcome.count("graphs", 0)
        self.outcome.note(f"{self._backend.name}; random masks may differ from stock")
        self.outcome.waiting = True

    def _limit_compile_threads(self) -> None:
        if (workers := self.options["compile_max_parallel"]) is not None:
            config = compiler.inductor_config()
            before = config.compile_threads
            config.compile_threads = workers
            self.edits.on_undo(lambda: setattr(config, "compile_threads", before))

    def _intercept(self, module: nn.Module, role: Role) -> bool:
        names = [name for name in regions.methods(module) if interception.can_intercept(module, name)]
        if not names or any(interception.is_intercepted(module, self.name, name) for name in names):
            return False
        kind, slot = blocks.kind_of(module), cache_slots.slot_of(module)
        stand_ins = self._stand_ins.setdefault(kind, cache_slots.StandIns())
        for name in names:
            site = _Site(name, role, kind, interception.definition(type(module), name)[0], slot, stand_ins)
            interception.intercept(module, name, self.name, functools.partial(self._call, site), self.edits)
        if regions.is_lightning(module):
            for name in ("log", "log_dict"):
                _hide_from_compiler(type(module), name, self.edits)
        return True

    def _call(self, site: _Site, proceed: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = thread.place
        if outer is Place.COMPILED or outer is Place.EAGER or probe.is_running() or compiler.is_running():
            return proceed(module, *args, **kwargs)
        if outer is Place.OUTSIDE and self._backend.cuda_graphs and not thread.is_recomputing:
            self._backend.cuda_graphs.model_called()
        may_checkpoint = site.inner is None and site.role is not Role.PARENT and torch.is_grad_enabled()
        if may_checkpoint and transformers.checkpoints_itself(module, site.owner, site.name):
            # The checkpoint stays outside the graph. Few layers can be traced through one.
            with transformers.around_checkpointed(module, functools.partial(self._call_inner, site)):
                return proceed(module, *args, **kwargs)
        found = state.decided(lambda: self._decide(site, module, args, kwargs))
        try:
            if isinstance(found, Place):
                thread.place = found
                return proceed(module, *args, **kwargs)
            thread.place, thread.region, thread.module = Place.COMPILED, found, id(module)
            return self._run(found, site, proceed, (module, *args), kwargs)
        finally:
            thread.place = outer

    def _call_inner(self, site: _Site, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(replace(site, inner=function), function, *args, **kwargs)

    def _decide(self, site: _Site, module: nn.Module, args: Any, kwargs: Any) -> Region | Place:
        has_grad = torch.is_grad_enabled()
        if site.name == regions.GENERATE or probe.must_be_stock():
            return Place.EAGER
        if site.name != "forward" and (site.owner, site.name) not in self._trained:
            # Other methods count once they are trained through, which leaves sampling loops eager.
            if not has_grad:
                return Place.EAGER
            if not (module.training and _holds_tensor((args, kwargs))):
                return thread.place
            self._trained.add((site.owner, site.name))
        if site.role is Role.PARENT or (site.role is Role.ENTRY and thread.place is not Place.OUTSIDE):
            return Place.BETWEEN
        if _defers_logits(module):
            self._stood_back = True
            return Place.BETWEEN
        cache = None if has_grad or site.cache_slot is None else cache_slots.find(args, kwargs)
        if cache is not None and not cache_slots.is_empty(cache, site.cache_slot or 0):  # a decoding loop
            return Place.EAGER
        if has_hooks_within(module):
            self._entered = True
            self.outcome.note(f"{type(module).__name__} runs eagerly while a module within it is hooked")
            return Place.BETWEEN
        region = self._region(site, module, has_grad)
        if region.was_written_to and region.was_written_to():
            region.fall_back(Place.EAGER, "its caller writes into its input afterwards")
        region.was_written_to = None
        return region if region.place is Place.COMPILED else region.place

    def _region(self, site: _Site, module: nn.Module, has_grad: bool) -> Region:
        key = site.kind, site.name, site.inner, has_grad
        if key not in self._regions:
            if self.device.is_host and self._backend.name == "inductor":
                compiler.probe_cpu_meanwhile()
            label = f"{type(module).__name__}.{site.name}"
            compiled = torch.compile(
                _entry(site, label),
                backend=self._backend,
                fullgraph=self.options["compile_fullgraph"],
                dynamic=self.options["compile_dynamic"],
            )
            self._regions[key] = Region(label, compiled, self.outcome.note)
        return self._regions[key]

    def _run(self, region: Region, site: _Site, eagerly: Call, args: Any, kwargs: Any) -> Any:
        fullgraph = self.options["compile_fullgraph"]
        self._entered, thread.has_run_graph = True, False
        try:
            with compiler.while_tracing, contextlib.nullcontext() if fullgraph else compiler.eager_on_errors:
                result = site.stand_ins.call(region.compiled, site.cache_slot, args, kwargs)
        except (compiler.dynamo_error(), compiler.recompile_limit_error()) as error:
            if not fullgraph:
                raise
            problem = summary(error)
        else:
            self.outcome.calls += thread.has_run_graph
            if not thread.has_run_graph:
                region.fall_back(Place.BETWEEN, "torch captured no graph in it")
            if error_of_backend := self._backend.strict_error:
                self._backend.strict_error = None
                raise error_of_backend
            return result
        # A single graph fails before any of it runs, so nothing is repeated. If the cause was the user's
        # own error, this raises it as it is.
        thread.place = Place.EAGER
        result = eagerly(*args, **kwargs)
        region.place = Place.EAGER
        self.fault(f"{region.label} runs eagerly, because it is not one graph ({problem})")
        return result

    def after_step(self) -> None:
        if self._backend.cuda_graphs:
            self._backend.cuda_graphs.step_ended()
        if not self.outcome.waiting:
            return
        self.outcome.waiting = False
        if not self._entered and self._stood_back:
            self.outcome.delegated = True
            self.outcome.note("modules around lazy logits stay eager, and the model has no others")
        elif not self._entered:
            self.outcome.note("the first step reached no compiled module")
            logger.warning("[compile] The first step reached no compiled module.")


PASS = Compile
