"""Puts guarded replacements into a model. The `FUSION` in each feature's `targets.py` says where."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import dispatcher, modes
from hyperacc.forward_context import context, decided, latest_call, needs_original_ops, updated
from hyperacc.guard import Guard, Policy, probe, selftest
from hyperacc.guard.fingerprint import UNFOLLOWED, Fingerprint, FunctionStateCheck, StateCheck
from hyperacc.guard.route import Router
from hyperacc.guard.sites import Found, FunctionSite, Fusion, OperatorSite, Site, Unknown
from hyperacc.hardware import native
from hyperacc.ops.core.operator import OPERATORS
from hyperacc.options.table import Feature
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass, counted
from hyperacc.passes.model import inference
from hyperacc.passes.model.capture import fusion as graph_fusion
from hyperacc.passes.model.overrides import Override
from hyperacc.runtime import interception
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.interception import Around

#: A function is patched once, however many models call it.
_functions: dict[tuple[int, str], Shared] = {}


class _Composite:
    """Serves an `OperatorSite`."""

    def __init__(self, site: OperatorSite, guard: Guard) -> None:
        self._site, self._guard = site, guard
        self._has_served = False

    def end_step(self) -> bool:
        return self._has_served

    def __call__(self, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if type(args[0]) not in (Tensor, nn.Parameter) or context.in_probe:
            return stock(*args, **kwargs)
        # A recomputation finds nothing on the tape if the override was put in after its forward pass.
        may_serve = decided("operators", lambda: not (context.is_recomputing or needs_original_ops()))
        with updated(missing_modes=-modes.foreign_modes()):  # the guard must not decide otherwise
            result = self._site.answer(self._guard, *args, **kwargs) if may_serve else None
        if result is None:
            return stock(*args, **kwargs)
        self._has_served = True
        return result


def fusion_of(feature: Feature) -> Fusion | None:
    """None for a feature that only answers for extensions, or is another's alias."""
    if feature.stands_for:
        return None
    return getattr(importlib.import_module(f"{feature.module}.targets"), "FUSION", None)


class Fuse(Pass):
    yields_to_compiler = True

    @functools.cached_property
    def _fusion(self) -> Fusion:
        fusion = fusion_of(self.feature)
        assert fusion is not None
        return fusion

    @functools.cached_property
    def _policy(self) -> Policy:
        return Policy.of(self.name, self.report, self.device, self.options, self.fault)

    def declines(self, target: nn.Module) -> str | None:
        fusion = self._fusion
        if fusion.changes_draws and self.must_keep_random_draws:
            return DETERMINISTIC
        if fusion.routes and not self.device.is_host:
            return "it applies to CPU training only"
        if not all(dispatcher.operator(route.operator) for route in fusion.routes):
            return "this torch lacks its operators"
        if fusion.routes and fusion.routes_need_kernels and not native.available():
            return f"it needs the C++ kernels: {native.describe()}"
        return fusion.declines(target, self._policy)

    def _sites(self, model: nn.Module) -> list[Found]:
        found = probe.in_thread(lambda: list(self._fusion.find(model, self._policy)))
        return found if self.auto else [*found, *self._fusion.torch_functions]

    def apply(self, target: nn.Module) -> None:
        fusion = self._fusion
        self._guards: dict[type, Guard] = {}
        self._overrides = [
            Override(self.name, route.operator, Router(route, self._policy)) for route in fusion.routes
        ]
        modules, functions, left_alone = set(), set(), {}
        sites = self._sites(target)
        if any(isinstance(site, Site | FunctionSite) for site in sites):
            home = f"{self.feature.module}."
            selftest.expect(
                [n for n, op in OPERATORS.items() if f"{op.package}.".startswith(home)], self._policy
            )
        for site in sites:
            if isinstance(site, Unknown):
                left_alone[site.name] = "unknown variant"
            elif isinstance(site, OperatorSite):
                server = _Composite(site, Guard(self._policy, site.name))
                self._overrides.append(Override(self.name, site.name, server, composite_on="CPU"))
            elif isinstance(site, FunctionSite):
                self._patch(site)
                functions.add(site.label or site.name)
            elif not interception.can_intercept(site.module, site.interceptor.method):
                left_alone[type(site.module).__name__] = "patched by other code"
            elif not interception.is_intercepted(site.module, self.name, site.interceptor.method):
                fingerprint = Fingerprint(site.module) if site.expires else None
                if fingerprint and not fingerprint.is_complete:
                    left_alone[type(site.module).__name__] = UNFOLLOWED
                    continue
                self._intercept(site, fingerprint)
                modules.add(id(site.module))
        for override in self._overrides:
            self.edits.on_undo(override.remove)
            override.install()
        if self._overrides and self.auto:
            inference.follow_generate(target, self.name, self.edits)
        self.outcome.left_alone |= left_alone
        named = ", ".join(f"{layer} ({why})" for layer, why in sorted(left_alone.items()))
        notes = [f"left alone: {named}"] if named else []
        counts = [counted(len(modules), "module")] if modules else []
        found = ", ".join([*counts, *sorted(functions)])
        supplies = self.feature.supplies and self.outcome.status in ("pending", "applied")
        has_others = self._overrides or supplies
        if not (found or has_others):
            raise Declined(notes[0] if notes else f"the model has no {fusion.sought}")
        for note in filter(None, (found, *notes, fusion.changes_draws)):
            self.outcome.note(note)
        if fusion.changes_draws and interception.can_intercept(target):
            # Every recomputation must draw the forward pass's masks, also in another library's checkpoint.
            interception.intercept(target, "forward", "latest call", latest_call.around, self.edits)
            self.edits.on_undo(latest_call.forget)
        if fusion.patch:
            fusion.patch.acquire(self.edits)
        self._awaits_modules = bool(found)
        self.outcome.waiting = True
        if not fusion.routes and self.device.is_host and not native.available():
            self.outcome.note(f"only the reference is available: {native.describe()}")

    @property
    def _skips_small_calls(self) -> bool:
        """Random draws must not depend on grad mode, because a job may repeat a call with gradients."""
        return self.auto and not self._fusion.changes_draws

    def _guard(self, site: Site) -> Guard:
        cls = type(site.module)
        return self._guards.setdefault(cls, Guard(self._policy, cls.__name__))

    def _intercept(self, site: Site, fingerprint: Fingerprint | None) -> None:
        guard = self._guard(site)
        answer: Around = functools.partial(site.interceptor.around, guard)
        check = fingerprint and StateCheck(fingerprint, answer, self._examine_again, self._policy)
        around = inference.unless_small(check) if check and self._skips_small_calls else check or answer
        traced, in_graph = site.interceptor.traced if self._may_trace(guard, site) else None, site.in_graph

        def under_dynamo(stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
            result = traced(module, args, kwargs) if traced else None
            if result is None:
                return graph_fusion.marked_call(module, functools.partial(stock, module), args, kwargs)
            return result

        def rewrite(module: nn.Module, marked: graph_fusion.Marked) -> None:
            if (present := check.interceptor(module) if check else answer) is None:
                return
            if in_graph:
                in_graph(guard, marked.nodes)
            else:
                graph_fusion.replace_module_call(marked, module, present)

        interception.intercept(
            site.module, site.interceptor.method, self.name, around, self.edits, under_dynamo
        )
        graph_fusion.register(site.module, rewrite, self.edits)

    def _examine_again(self, module: nn.Module) -> Around | None:
        try:
            sites = self._sites(module)
        except Exception:  # whatever it has become, it runs as it is
            return None
        site = next((site for site in sites if isinstance(site, Site) and site.module is module), None)
        return None if site is None else functools.partial(site.interceptor.around, self._guard(site))

    def _may_trace(self, guard: Guard, site: Site | FunctionSite) -> bool:
        if site.rehearsal is None:
            return True
        on_gpu_by_auto = self.options.enabled("compile") and not self.device.is_host
        compiles = self.options.is_on("compile") or on_gpu_by_auto
        return compiles and guard.rehearse(site.rehearsal)

    def _patch(self, site: FunctionSite) -> None:
        guard, key = Guard(self._policy, site.label or site.name), (id(site.owner), site.name)
        traced = site.traced if self._may_trace(guard, site) else None
        check = FunctionStateCheck(site.label or site.name, self._policy)
        skips_small_calls, stock = self._skips_small_calls, getattr(site.owner, site.name)

        def around(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            if torch.compiler.is_compiling():
                result = None if traced is None else traced(args, kwargs)
                return graph_fusion.marked_call(check, original, args, kwargs) if result is None else result
            if needs_original_ops():
                # A function mode leaves the stack and then calls us again, which must be stock's call too.
                with updated(missing_modes=1):
                    return original(*args, **kwargs)
            is_small = skips_small_calls and inference.is_small(args)
            holds = not is_small and check.holds(site.inner or original)
            result = site.answer(guard, original, args, kwargs) if holds else None
            return original(*args, **kwargs) if result is None else result

        def rewrite(check: FunctionStateCheck, marked: graph_fusion.Marked) -> None:
            if check.holds(site.inner or stock):
                graph_fusion.replace(marked, lambda args, kwargs, _: site.answer(guard, stock, args, kwargs))

        def install(edits: Edits) -> None:
            edits.on_undo(lambda: _functions.pop(key))
            edits.wrap(site.owner, site.name, around)
            graph_fusion.register(check, rewrite, edits)
            if inspect.isfunction(stock):
                getattr(site.owner, site.name).__prepare_scriptable__ = lambda: stock

        _functions.setdefault(key, Shared(install)).acquire(self.edits)

    def after_step(self) -> None:
        if self.auto:
            for override in self._overrides:
                override.after_step()
        if self._overrides and not self._awaits_modules:
            self.outcome.waiting = False
