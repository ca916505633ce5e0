"""How an operator answers for the functions of someone's compiled extension.

An adapter has the signature of one such function, after a first argument `dispatch` that computes for it.
The same adapter makes a missing extension, on the reference, and patches an existing one, behind the guard.
"""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hyperacc.guard import Guard, probe
from hyperacc.guard.replacement import Replacement
from hyperacc.hardware.backends import backend_for
from hyperacc.hardware.devices import REFERENCE, TRITON
from hyperacc.ops.core.operator import OPERATORS, is_ruled_out


@dataclass(frozen=True)
class Extension:
    #: The module's name, or with a leading dot the end of it.
    module: str
    #: Adapters by name. "Class.method" names a member of a class in the module.
    functions: Mapping[str, Callable[..., Any]]
    #: What else a supplied module holds, such as those classes. None if it is never supplied.
    members: Callable[[], Mapping[str, Any]] | None = field(default=dict)


class Binding(Replacement):
    """One computation of an extension, as a frozen dataclass of its constants. Its owner is the module."""

    @abstractmethod
    def reference(self, *tensors: Any) -> Any:
        """The result in plain PyTorch, differentiable."""

    @abstractmethod
    def upstream(self, module: Any, *tensors: Any) -> Any:
        """The result through the extension."""

    #: `(module, grad, *tensors)` gives what `gradients` does, where the extension has a backward function.
    upstream_gradients: Any = None

    def gradients(self, grad: Tensor, *tensors: Any) -> Sequence[Tensor | None]:
        """Each tensor's gradient or None, given that of the first result. Override to spare a forward."""
        return self.by_autograd(lambda *t: self.fused(None, *t), grad, tensors)

    def by_autograd(self, function: Callable[..., Any], grad: Tensor, tensors: Sequence[Any]) -> list[Any]:
        with torch.enable_grad():
            inputs = [
                t.detach().requires_grad_(i not in self.constant) if _is_float(t) else t
                for i, t in enumerate(tensors)
            ]
            wanted = [t for t in inputs if t is not None and t.requires_grad]
            result = probe.as_tuple(function(*inputs))[0]
            found = iter(torch.autograd.grad(result, wanted, grad.to(result), materialize_grads=True))
        return [next(found) if t is not None and t.requires_grad else None for t in inputs]

    def backend(self, *tensors: Any) -> str | None:
        backend = backend_for(*tensors)
        return REFERENCE if backend == TRITON and is_ruled_out(OPERATORS[self.operator]) else backend

    def original(self, owner: Any, *tensors: Any) -> Any:
        if self.upstream_gradients is None:
            return self.upstream(owner, *tensors)
        return _Pair.apply(self.upstream, self.upstream_gradients, owner, *tensors)

    def comparison_pair(self, owner: Any, *tensors: Any) -> tuple[Any, Any]:
        def ours(*inputs: Any) -> Any:
            if self.upstream_gradients is None:
                return self.fused(owner, *inputs)
            return _Pair.apply(self.fused, lambda _, *rest: self.gradients(*rest), owner, *inputs)

        return probe.in_float32(lambda *t: self.original(owner, *t), ours), ours


def _is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()


class _Pair(torch.autograd.Function):
    """Joins a forward and a backward function, so that the guard compares both."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, owner: Any, *tensors: Any) -> Any:
        ctx.differentiate, ctx.owner = backward, owner
        ctx.save_for_backward(*tensors)
        return forward(owner, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        return None, None, None, *ctx.differentiate(ctx.owner, grad.contiguous(), *ctx.saved_tensors)


class UseOriginal(Exception):
    """The extension's own function must answer this call."""


class Dispatch:
    """What an adapter computes with: the reference, or with a guard the kernel."""

    def __init__(self, module: ModuleType, guard: Guard | None = None) -> None:
        self.module, self._guard = module, guard

    def __call__(self, binding: Binding, *tensors: Any) -> Any:
        if self._guard is None or _has_empty(tensors):  # on which extensions crash
            return binding.reference(*tensors)
        if (result := self._guard.of(binding)(self.module, *tensors)) is None:
            raise UseOriginal
        return result

    def gradients(self, binding: Binding, grad: Tensor, *tensors: Any) -> Sequence[Any]:
        if self._guard is None or _has_empty(tensors):
            return binding.by_autograd(binding.reference, grad, tensors)
        if not self._guard.of(binding).admits(self.module, *tensors):
            raise UseOriginal
        return binding.gradients(grad, *tensors)


def _has_empty(tensors: Sequence[Tensor | None]) -> bool:
    return any(t is not None and not t.numel() for t in tensors)


def guarded(adapter: Callable[..., Any], module: ModuleType, guard: Guard) -> Callable[..., Any]:
    """What `Edits.wrap` puts around the extension's function."""
    kernel, reference = Dispatch(module, guard), Dispatch(module)
    lacking: set[str] = set()

    # An extension's own functions end a compiled graph too.
    @torch.compiler.disable
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(UseOriginal):
            if not probe.is_running():
                return adapter(kernel, *args, **kwargs)
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        device = next((t.device.type for t in tensors), "")
        if device not in lacking:
            try:
                return original(*args, **kwargs)
            except RuntimeError as error:
                # Most extensions have no CPU kernel, and some none for a newer GPU.
                if not probe.is_running() or isinstance(error, torch.cuda.OutOfMemoryError):
                    raise
                lacking.add(device)
        return adapter(reference, *args, **kwargs)

    return around
