"""Records a trial's steps, and holds it until the harness allows more.

It knows no framework: a loss is what `backward` is called on, and the step clock says when a step ends.

This module loads as soon as torch has, perhaps in the middle of importing another part of hyperacc. So it
uses those parts only once the job has made an optimizer.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from hyperacc import outcomes
from hyperacc.hardware import devices
from hyperacc.runtime import random_state, ranks
from hyperacc.runtime.edits import Edits
from hyperacc.tools.harness.inside import frameworks, patches, pinning
from hyperacc.tools.harness.inside.sketches import local
from hyperacc.tools.harness.protocol import CHECKED_STEPS, Channel, Facts

if TYPE_CHECKING:
    from hyperacc.tools.harness.inside.tracer import Tracer
    from hyperacc.tools.harness.inside.witness import Witness

Call = Callable[..., Any]

#: About what another order of summation does to a float32 result.
_PERTURBATION = 4e-6


def _gradient_norms(parameters: Iterable[Tensor]) -> list[float]:
    def norm(grad: Tensor) -> float:
        wide = torch.promote_types(grad.dtype, torch.float32)
        return float(torch.linalg.vector_norm(grad, dtype=wide))

    return [0.0 if p.grad is None else norm(local(p.grad)) for p in parameters]


def _perturb(parameters: Iterable[Tensor], times: int) -> None:
    """Disturb the weights as rounding would, alike on every rank and without the job's own generators."""
    for index, parameter in enumerate(parameters):
        if not nn.parameter.is_lazy(parameter) and not parameter.is_meta:
            weight = local(parameter.data)
            generator = torch.Generator(weight.device).manual_seed(index)
            noise = torch.randn(weight.shape, generator=generator, device=weight.device)
            # A 16-bit weight would round a smaller change away.
            least = torch.finfo(weight.dtype).eps / 16 if weight.is_floating_point() else 0.0
            weight.mul_(noise.mul_(math.copysign(max(abs(times) * _PERTURBATION, least), times)).add_(1))


def _precisions(parameters: Iterable[Tensor], device: devices.Device) -> set[str]:
    """The number formats in use at this moment."""
    from hyperacc.hardware import precision

    names = precision.in_use(parameters, device)
    return names | {"tf32"} if device.convolves_in_tf32 else names


def _guard_is_probing() -> bool:
    from hyperacc.forward_context import context

    return context.in_probe


class Recorder:
    def __init__(self, channel: Channel, witness: Witness) -> None:
        self._witness = witness
        self._channel, self._spec, self._edits = channel, channel.spec, Edits()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._steps = self._recorded = 0
        self._began = self._has_losses = self._in_backward = False
        #: For each step since the last record, what `backward` was called on.
        self._losses: list[list[Tensor]] = [[]]
        self._norms: list[float] = []
        self._precisions: set[str] = set()
        self._fingerprints: set[int] = set()
        self._facts = Facts()
        self._tracer: Tracer | None = None
        self._watching = Edits()
        self._edits.wrap(Optimizer, "add_param_group", self._optimizer_made)
        self._edits.wrap(DataLoader, "__iter__", self._loader_iterated)

    def _alive(self) -> list[Optimizer]:
        return list(filter(None, (reference() for reference in self._optimizers)))

    def _parameters(self) -> list[Tensor]:
        groups = [group for optimizer in self._alive() for group in optimizer.param_groups]
        return list(dict.fromkeys(p for group in groups for p in group["params"]))

    @functools.cached_property
    def _device(self) -> devices.Device:
        """Where the parameters are when training begins."""
        return next((devices.adapter(p.device) for p in self._parameters() if not p.is_cpu), devices.host())

    def _optimizer_made(self, add: Call, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        add(optimizer, *args, **kwargs)
        if _guard_is_probing() or any(known() is optimizer for known in self._optimizers):
            return
        if not self._optimizers:
            from hyperacc.compat.torch import module_calls, steps

            # Only now, because `disable` loads the compiler, which an optimizer has just done anyway.
            self._edits.wrap(torch.autograd, "backward", torch.compiler.disable(self._backward))
            steps.subscribe(self._edits, self._step_ended, break_graphs=True)
            # A global hook would make the features that yield to hooks act otherwise than in the real job.
            module_calls.intercept(self._watching, self._module_called)
            if self._spec.trace:
                self._start_tracing()
        self._optimizers.append(weakref.ref(optimizer))

    def _start_tracing(self) -> None:
        from hyperacc.tools.harness.inside.tracer import Tracer

        tracer = self._tracer = Tracer(self._channel, self._witness, self._begin, self._alive)

        def send_the_rest() -> None:
            if self._steps:
                has_raised = hasattr(sys, "last_value")  # Python sets it for an error that nothing caught
                tracer.send(self._step_losses()[:-1], ended=not has_raised)

        atexit.register(send_the_rest)
        frameworks.before_exit.append(send_the_rest)

    def _loader_iterated(self, iterate: Call, loader: DataLoader[object], /) -> object:
        # The training loader is the one that was started last before the first step.
        if not self._steps:
            self._facts.workers, self._facts.epoch = loader.num_workers, None
            with contextlib.suppress(TypeError, NotImplementedError):
                self._facts.epoch = len(loader)
        return iterate(loader)

    def _module_called(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        stands_back = torch.compiler.is_compiling() or _guard_is_probing() or get_worker_info()
        if not stands_back and next(module.parameters(), None) is not None:
            self._meet(module)
        return call(module, *args, **kwargs)

    def _meet(self, module: nn.Module) -> None:
        self._begin()
        if self._spec.derandomize:
            patches.derandomize_modules(module.modules())
        elif self._spec.watch_precision:
            self._precisions |= _precisions(module.parameters(recurse=False), self._device)
        else:
            self._watching.undo()

    def _begin(self) -> None:
        """Trials start up side by side, and wait here: from the first call on, the guard times kernels."""
        if self._began:
            return
        self._began = True
        parameters = self._parameters()
        self._precisions |= _precisions(parameters, self._device)
        if self._spec.perturb:
            _perturb(parameters, self._spec.perturb)
        if self._spec.derandomize:
            patches.derandomize_functions()
        self._send("ready")
        self._channel.wait(self._steps)

    def _backward(self, backward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or _guard_is_probing():  # reentrant checkpointing calls it again
            return backward(*args, **kwargs)
        self._in_backward = True
        try:
            result = backward(*args, **kwargs)
        finally:
            self._in_backward = False
        roots = args[0] if args else kwargs["tensors"]
        for root in roots if isinstance(roots, list | tuple) else [roots]:
            if isinstance(root, Tensor):
                self._losses[-1].append(local(root).sum())
        # Here and not at the step, by which time clipping may have made every norm the same.
        if self._tracer:
            self._tracer.backward_ended()
        elif self._steps < CHECKED_STEPS:
            self._norms = _gradient_norms(self._parameters())
        return result

    def _step_ended(self, _: Optimizer) -> None:
        # An end that the clock tells late is followed by another at once, with no loss or time of its own.
        if _guard_is_probing() or (self._has_losses and not self._losses[-1]):
            return
        self._has_losses = bool(self._losses[-1])
        self._begin()
        self._steps += 1
        if self._tracer:
            self._tracer.step_ended()
        if self._steps == 1:
            self._after_first_step()
        turn_ends = self._recorded + self._spec.turn if self._spec.turn else self._channel.limit
        if self._steps <= self._spec.warm_up or self._steps == turn_ends:
            self._record()
        self._losses.append([])

    def _after_first_step(self) -> None:
        self._watching.undo()
        facts, device = self._facts, self._device
        facts.device, facts.is_host, facts.has_graphs = device.kind, device.is_host, device.has_graphs
        facts.is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        facts.batches_per_step = max(1, len(self._losses[-1]))
        facts.length, facts.precisions = frameworks.job_length(), sorted(self._precisions)

    def _step_losses(self) -> list[float]:
        return [sum(map(float, step)) for step in self._losses]

    def _record(self) -> None:
        self._device.synchronize()
        seconds = time.perf_counter() - self._channel.resumed
        record: dict[str, object] = {"steps": self._steps, "seconds_per_step": seconds / len(self._losses)}
        record["losses"] = losses = self._step_losses()
        if self._tracer:
            self._tracer.send(losses)
        if self._steps <= CHECKED_STEPS:
            record["norms"] = self._norms or _gradient_norms(self._parameters())
            self._fingerprints.add(random_state.fingerprint(self._device.random_state().tolist()))
        if self._steps >= self._channel.allowed() or self._steps == CHECKED_STEPS:
            facts = self._facts
            facts.draws_random_numbers = len(self._fingerprints) > 1
            facts.peak_bytes = self._device.peak_bytes()
            facts.report, facts.overrides = outcomes.current().to_dict(), pinning.overrides
            record["facts"] = vars(facts)
        self._send("steps", **record)
        self._losses, self._norms, self._recorded = [], [], self._steps
        self._channel.wait(self._steps)

    def _send(self, kind: str, **content: object) -> None:
        if ranks.current().rank == 0:
            self._channel.send(kind, **content)
