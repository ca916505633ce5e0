"""How an operator answers for the functions of someone's compiled extension.

An adapter has the signature of one such function, after a first argument `dispatch` that computes for it.
The same adapter makes a missing extension, on the reference, and patches an existing one, behind the guard.
"""

from __future__ import annotations

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from hyperacc.forward_context import context
from hyperacc.guard import Call, Guard, probe
from hyperacc.guard.replacement import Inputs, Output, Pair, Replacement, Tensors
from hyperacc.hardware.backends import backend_for
from hyperacc.hardware.devices import is_out_of_memory
from hyperacc.ops.core.operator import OPERATORS
from hyperacc.runtime.supplying import StubModule


@dataclass(frozen=True)
class Extension:
    #: The module's name, or with a leading dot the end of it.
    module: str
    #: Adapters by name. "Class.method" names a member of a class in the module.
    functions: Mapping[str, Callable[..., object]]
    #: What else a supplied module holds, such as those classes.
    members: Callable[[], Mapping[str, type]] = dict
    #: Wrappers for `Edits.wrap` that make a call work which stock rejects. Auto does not apply them.
    repairs: Mapping[str, Callable[..., object]] = field(default_factory=dict)


class Binding(Replacement[Any, Unpack[Inputs]]):
    """One computation of an extension, as a frozen dataclass of its constants.

    Its context is the extension's module, whose functions have no types. It is one call of the first of its
    `operators`, on what `prepare` gives, unless it overrides `compute`.
    """

    #: The extension has a backward function of its own, which `upstream_gradients` calls.
    has_backward: ClassVar[bool] = False
    #: The result is at least float32. Otherwise it has the first tensor's dtype.
    widens: ClassVar[bool] = False
    #: How many rows of each tensor the guard compares on, unless it overrides `sample`.
    sample_rows: ClassVar[int] = 8192

    @abstractmethod
    def upstream(self, module: ModuleType, /, *tensors: Unpack[Inputs]) -> Output:
        """The result through the extension."""

    def check(self, *tensors: Unpack[Inputs]) -> None:
        """Raises for bad input. The guard asks before it probes, so none of that reaches the extension."""

    def upstream_gradients(self, module: ModuleType, grad: Tensor, /, *tensors: Unpack[Inputs]) -> Tensors:
        """What `gradients` gives, through the extension."""
        raise NotImplementedError

    def prepare(self, *tensors: Unpack[Inputs]) -> Sequence[Any]:
        """The operator's arguments."""
        raise NotImplementedError

    def _result_dtype(self, tensors: Sequence[Any]) -> torch.dtype:
        return torch.promote_types(tensors[0].dtype, torch.float32) if self.widens else tensors[0].dtype

    def compute(self, *tensors: Unpack[Inputs], by_reference: bool) -> Output:
        """The result through the kernels, or in plain, differentiable PyTorch."""
        operator = OPERATORS[self.operators[0]]
        function = operator.reference if by_reference else operator
        return function(*self.prepare(*tensors)).to(self._result_dtype(tensors))

    def fused(self, _: object, /, *tensors: Unpack[Inputs]) -> Output:
        return self.compute(*tensors, by_reference=False)

    def gradients(self, grad: Tensor, /, *tensors: Unpack[Inputs]) -> Tensors:
        """Each tensor's gradient or None, given that of the result."""
        operator, arguments = OPERATORS[self.operators[0]], self.prepare(*tensors)
        found = operator.gradients(grad.to(self._result_dtype(arguments)), *arguments, constant=self.constant)
        # The operator may take more tensors than the extension, or fewer.
        pairs = itertools.zip_longest(found[: len(tensors)], cast("Sequence[Any]", tensors))
        return [None if g is None else g.view(t.shape).to(t.dtype) for g, t in pairs]

    def sample(self, *tensors: Unpack[Inputs]) -> Tensors:
        return [t[: self.sample_rows] for t in cast("Sequence[Tensor]", tensors)]

    def backend(self, *tensors: Unpack[Inputs]) -> str | None:
        self.check(*tensors)
        return OPERATORS[self.operators[0]].served_by(backend_for(*cast(Tensors, tensors)))

    def original(self, module: ModuleType, /, *tensors: Unpack[Inputs]) -> Output:
        if not self.has_backward:
            return self.upstream(module, *tensors)
        return _Joined.apply(self.upstream, self.upstream_gradients, module, *tensors)

    def comparable(self, result: Any, /, *tensors: Unpack[Inputs]) -> Output:
        """What the guard compares of a result, where two that differ may both be right."""
        return result

    def comparison_pair(self, module: ModuleType, /, *tensors: Unpack[Inputs]) -> Pair:
        def theirs(*inputs: Unpack[Inputs]) -> Output:
            return self.comparable(self.original(module, *inputs), *inputs)

        def ours(*inputs: Unpack[Inputs]) -> Output:
            if self.has_backward:
                result = _Joined.apply(self.fused, lambda _, *rest: self.gradients(*rest), module, *inputs)
            else:
                result = self.fused(module, *inputs)
            return self.comparable(result, *inputs)

        return probe.in_float32(theirs, ours), ours


#: One that takes its tensors as `*tensors`.
TensorBinding = Binding[Unpack[tuple[Tensor, ...]]]


def _by_autograd(binding: Binding[Unpack[tuple[Any, ...]]], grad: Tensor, tensors: Tensors) -> Tensors:
    """What `Binding.gradients` gives, through the reference."""
    inputs = [
        t if t is None else t.detach().requires_grad_(t.is_floating_point() and i not in binding.constant)
        for i, t in enumerate(tensors)
    ]
    wanted = [t for t in inputs if t is not None and t.requires_grad]
    with torch.enable_grad():
        result = probe.as_tuple(binding.compute(*inputs, by_reference=True))[0]
        found = iter(torch.autograd.grad(result, wanted, grad.to(result), materialize_grads=True))
    return [next(found) if t is not None and t.requires_grad else None for t in inputs]


class _Joined(torch.autograd.Function):
    """Joins a forward and a backward function, so that the guard compares both."""

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., Output], backward: object, module: ModuleType, *tensors: Tensor
    ) -> Output:
        ctx.differentiate, ctx.module = backward, module
        ctx.save_for_backward(*tensors)
        return forward(module, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Tensors:
        return None, None, None, *ctx.differentiate(ctx.module, grad.contiguous(), *ctx.saved_tensors)


class UseOriginal(Exception):
    """The extension's own function must answer this call."""


class Dispatch:
    """What an adapter computes with: the reference, or with a guard the kernel."""

    def __init__(self, module: ModuleType, guard: Guard | None = None) -> None:
        self.module, self._guard = module, guard
        self.is_supplied = isinstance(module, StubModule)

    def __call__(self, binding: Binding[Unpack[Inputs]], *tensors: Unpack[Inputs]) -> Any:
        if self._guard is None or _has_empty(tensors):  # on which extensions crash
            return binding.compute(*tensors, by_reference=True)
        if (result := self._guard.run(binding, self.module, *tensors)) is None:
            raise UseOriginal
        return result

    def gradients(
        self, binding: Binding[Unpack[tuple[Any, ...]]], grad: Tensor, *tensors: Tensor | None
    ) -> Sequence[Any]:
        if self._guard is None or _has_empty(tensors):
            return _by_autograd(binding, grad, tensors)
        if not self._guard.admits(Call(binding, self.module, tensors)):
            raise UseOriginal
        return binding.gradients(grad, *tensors)


def _has_empty(tensors: Sequence[object]) -> bool:
    return any(isinstance(t, Tensor) and not t.numel() for t in tensors)


def guarded(adapter: Callable[..., object], module: ModuleType, guard: Guard) -> Callable[..., object]:
    """What `Edits.wrap` puts around the extension's function."""
    kernel, reference = Dispatch(module, guard), Dispatch(module)
    lacking: set[str] = set()

    # An extension's own functions end a compiled graph too.
    @torch.compiler.disable
    def around(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        with contextlib.suppress(UseOriginal):
            if not context.in_probe:
                return adapter(kernel, *args, **kwargs)
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        device = next((t.device.type for t in tensors), "")
        if device not in lacking:
            try:
                return original(*args, **kwargs)
            except RuntimeError as error:
                # Most extensions have no CPU kernel, and some none for a newer GPU.
                if not context.in_probe or is_out_of_memory(error):
                    raise
                lacking.add(device)
        return adapter(reference, *args, **kwargs)

    return around
