"""Makes a rank's `Trace`: batches, losses and output throughout, and the whole model in the warm-up steps."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from hyperacc.compat.torch import module_calls
from hyperacc.compat.torch.dataloader import loader_waits
from hyperacc.compat.transformers import is_cache
from hyperacc.forward_context import context, outermost_call
from hyperacc.guard import probe
from hyperacc.passes.model.blocks import is_wrapper, unwrapped
from hyperacc.runtime import nested, ranks
from hyperacc.runtime.edits import Edits
from hyperacc.tools.harness.inside import frameworks, sketches
from hyperacc.tools.harness.inside.witness import Witness
from hyperacc.tools.harness.protocol import (
    BUFFERS,
    GRADIENTS,
    INITIAL,
    INPUTS,
    SETTINGS,
    UPDATES,
    Channel,
    Trace,
)

Call = Callable[..., Any]

#: A longer list is a module's own log, and no setting.
_LONGEST_SETTING = 8


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _LONGEST_SETTING and all(map(_is_setting, value))
    return value is None or isinstance(value, int | float | str | torch.dtype)


def _settings_of(owner: str, attributes: dict[str, Any]) -> dict[str, Any]:
    public = (name for name in attributes if not str(name).startswith("_"))
    return {f"{owner}.{name}": attributes[name] for name in public if _is_setting(attributes[name])}


class Tracer:
    """`begin` must run before the first look at a model, and `optimizers` gives those that are alive."""

    def __init__(
        self,
        channel: Channel,
        witness: Witness,
        begin: Callable[[], None],
        optimizers: Callable[[], list[Optimizer]],
    ) -> None:
        self._channel, self._begin, self._optimizers = channel, begin, optimizers
        self._witness = witness
        self._steps, self._trace = 0, Trace()
        self._state: dict[str, dict[str, Any]] = {}
        #: The modules that the job calls itself, by name, and each tensor's first sketch.
        self._models: dict[str, nn.Module] = {}
        self._known: set[int] = set()
        self._first: dict[str, list[float]] = {}
        self._wants_inputs = True
        self._watching = Edits()
        module_calls.intercept(self._watching, self._module_called)
        for owner, name in loader_waits():
            if name == "__next__":
                Edits().wrap(owner, name, self._next_batch)

    @property
    def _is_thorough(self) -> bool:
        return self._steps < self._channel.spec.warm_up

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        started = time.perf_counter()
        with probe.running(), torch.no_grad():
            yield
        self._channel.resumed += time.perf_counter() - started

    def _nested(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a model or a loader, whose own calls of modules are not the job's."""
        with outermost_call(self):
            return call(*args, **kwargs)

    def _stands_back(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        return self in context.entered or context.in_probe or bool(get_worker_info())

    def _next_batch(self, fetch: Call, iterator: object, /) -> Any:
        if self._stands_back():
            return fetch(iterator)
        batch = self._nested(fetch, iterator)
        with self._untimed():
            self._trace.batches.append((self._steps + 1, sketches.checksum(batch, self._is_thorough)))
        return batch

    def _module_called(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._stands_back() or not self._optimizers() or next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        self._begin()
        # `generate` may prefill fewer rows than stock. Its tokens are compared when the job trains on them.
        is_sampling = not torch.is_grad_enabled() and any(map(is_cache, kwargs.values()))
        with self._untimed():
            self._meet(*frameworks.trainers_models(), module)
            # They are the samples of a job that has no loader.
            if self._wants_inputs and not is_sampling:
                self._wants_inputs = False
                inputs = self._state.setdefault(INPUTS, {})
                for field in nested.leaves((args, kwargs)):
                    if isinstance(field, Tensor) and sketches.has_values(field) and not field.requires_grad:
                        inputs[f"tensor {len(inputs) + 1}"] = sketches.sketch(field), 0.0
        return self._nested(call, module, *args, **kwargs)

    def _meet(self, *models: nn.Module) -> None:
        for model in map(unwrapped, models):
            if id(model) in self._known:
                continue
            name = type(model).__name__
            self._models[f"{name}#{len(self._models) + 1}" if name in self._models else name] = model
            self._known.update(map(id, model.modules()))
            self._note_first_values()

    def _note_first_values(self) -> None:
        for name, tensor in (self._parameters() | self._buffers()).items():
            if name not in self._first:
                self._first[name] = sketches.sketch(tensor)
                self._state.setdefault(INITIAL, {})[name] = self._first[name], 0.0

    def _parameters(self) -> dict[str, Tensor]:
        named: list[tuple[str, Tensor]] = []
        for prefix, model in self._models.items():
            named += model.named_parameters(prefix)
        for number, optimizer in enumerate(self._optimizers(), start=1):
            own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            named += [(f"parameter {index} of optimizer {number}", p) for index, p in enumerate(own)]
        first_names = {id(tensor): name for name, tensor in reversed(named)}
        return {name: t for name, t in named if first_names[id(t)] == name and sketches.has_values(t)}

    def _buffers(self) -> dict[str, Tensor]:
        named = (pair for prefix, model in self._models.items() for pair in model.named_buffers(prefix))
        return {name: tensor for name, tensor in named if sketches.has_values(tensor)}

    def _settings(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for prefix, model in self._models.items():
            for name, module in model.named_modules(prefix=prefix):
                if not is_wrapper(module):
                    found |= _settings_of(name, vars(module) | {"class": type(module).__name__})
        for name, parameter in self._parameters().items():
            found |= _settings_of(name, {"requires_grad": parameter.requires_grad, "dtype": parameter.dtype})
        for number, optimizer in enumerate(self._optimizers(), start=1):
            for index, group in enumerate(optimizer.param_groups):
                found |= _settings_of(f"optimizer {number}, param_groups[{index}]", group)
        return found

    def _changes(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Since the start, because a step moves a weight by too little to show beside the weight itself."""
        found = {}
        for name, tensor in tensors.items():
            now, first = sketches.sketch(tensor), self._first.get(name, [])
            change = [a - b for a, b in zip(now, first, strict=True)] if len(now) == len(first) else now
            eps = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
            found[name] = change, 2 * eps * math.sqrt(self._steps) * math.hypot(*now)
        return found

    def backward_ended(self) -> None:
        if self._is_thorough:
            with self._untimed():
                grads = ((name, p.grad) for name, p in self._parameters().items() if p.is_leaf)
                found = {name: (sketches.sketch(grad), 0.0) for name, grad in grads if grad is not None}
                self._state[GRADIENTS] = found
                self._wants_inputs = True

    def step_ended(self) -> None:
        was_thorough = self._is_thorough
        self._steps += 1
        self._witness.step_ended()
        if not was_thorough:
            return
        with self._untimed():
            state = {UPDATES: self._changes(self._parameters()), BUFFERS: self._changes(self._buffers())}
            self._trace.states.append(self._state | state | {SETTINGS: self._settings()})
            self._state, self._wants_inputs = {}, True
        if not self._is_thorough:
            self._watching.undo()
            self._models.clear()

    def send(self, losses: list[float], ended: bool = False) -> None:
        """`losses` are those of the steps since the last call."""
        place, self._trace.losses, self._trace.ended = ranks.current(), losses, ended
        self._trace.figures, self._trace.saves = self._witness.take()
        self._channel.send(
            "trace", rank=place.rank, ranks=place.local_size or place.world_size, **vars(self._trace)
        )
        self._trace = Trace()
