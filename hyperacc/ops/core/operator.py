"""The one declaration that registers an operator with `torch.library` and picks its backend."""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, get_type_hints

import torch
from torch import Tensor

from hyperacc.compat.torch.modes import has_mode, is_batched
from hyperacc.hardware import native
from hyperacc.hardware.backends import backend_for, device_backend
from hyperacc.hardware.devices import REFERENCE, TRITON, dispatch_keys

Tensors = Sequence[Tensor]
#: For each tensor argument: whether it needs a gradient, and then that gradient.
Needs = Sequence[bool]
Grads = Sequence[Tensor | None]

#: The annotations that a reference's arguments may have, and their names in a schema.
_SCHEMA_TYPES: dict[object, str] = {Tensor: "Tensor", Tensor | None: "Tensor?"}
_SCHEMA_TYPES |= {int: "int", float: "float", bool: "bool", str: "str"}
_SCHEMA_TYPES |= {list[int]: "int[]", list[float]: "float[]", list[bool]: "bool[]"}

#: Every declared operator, by name.
OPERATORS: dict[str, Operator] = {}

_library = torch.library.Library("hyperacc", "FRAGMENT")


def _skips_dispatcher(x: Tensor) -> bool:
    """True where nothing would see a registered operator: no compiler, no mode and no tensor subclass."""
    return not (torch.compiler.is_compiling() or has_mode() or x.is_meta or x.is_neg()) and type(x) is Tensor


def like_input(x: Tensor, *_: object) -> tuple[Tensor]:
    """The `allocate` of an operator whose result has its first argument's shape and dtype."""
    return (x.new_empty(size=x.shape),)


@dataclass
class Kernels:
    """One backend of an operator."""

    #: `forward(outputs, *arguments)` fills the tensors that `allocate` has made.
    forward: Callable[..., None]
    #: `backward(grad, stash, needs, *arguments)` gives a new dense gradient for each tensor argument, or
    #: None where none is needed. An operator with an integer result has no backward.
    backward: Callable[..., Grads] = lambda *_: ()


class Operator:
    """A differentiable operator, registered as `torch.ops.hyperacc.<name>`.

    `reference(*arguments)` is its specification in plain PyTorch, and its annotations give the schema:
    tensors come first, and there is one result. `allocate(*arguments)` returns the empty result, followed by
    anything to stash for backward. Two modules of the reference's package are loaded only when needed: `gpu`
    has the `forward` and `backward` of its Triton kernels, and `samples` has the `SAMPLES` of the contract
    suite and the self-test, and the `BENCHMARKS`. The keywords are:

    - `stash`: how many more tensors `allocate` returns.
    - `linear`: it is linear in its first argument. That is not saved, and backward gets only its shape.
    - `residual`, with `linear`: its second argument is only added to the result. That is not saved either.
    - `dtypes`: what the kernels take. The caller casts floating-point tensors to one of them or to float64.
    - `gathers`: it reads scattered values, so the tests do not ask its Triton kernels for wide loads.
    - `atomic`: its Triton kernel adds atomically, so deterministic algorithms take the reference.
    - `opaque`: it stays a kernel under `torch.compile`, which otherwise traces the reference.
    - `library`: the library whose kernels `cpu` calls. They serve a GPU too, so there is no `gpu` module.
      Where it is not installed, the reference runs.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Tensor],
        allocate: Callable[..., Tensors],
        cpu: Kernels,
        *,
        stash: int = 0,
        linear: bool = False,
        residual: bool = False,
        dtypes: Sequence[torch.dtype] = tuple(native.DTYPES),
        gathers: bool = False,
        atomic: bool = False,
        opaque: bool = False,
        library: str | None = None,
    ) -> None:
        self.library = library
        self._lacks_library = library is not None and importlib.util.find_spec(library) is None
        self.dtypes, self.gathers, self.atomic, self._opaque = dtypes, gathers, atomic, opaque
        self.name, self.package, self._linear, self._residual = name, reference.__module__, linear, residual
        hints = get_type_hints(reference).items()
        schema = ", ".join(f"{_SCHEMA_TYPES[hint]} {key}" for key, hint in hints if key != "return")
        self._tensors, self._stash = schema.count("Tensor"), stash
        #: How many of the first arguments backward does without.
        self._unsaved = 2 if residual else 1 if linear else 0
        self.reference, self._allocate, self.cpu = reference, allocate, cpu
        returns = f"({', '.join(['Tensor'] * (1 + stash))})" if stash else "Tensor"
        self.registered = self._define(name, f"({schema}) -> {returns}", self._forward, self._fake_forward)
        self._registered_backward = self._define(
            f"{name}_backward",
            f"(Tensor grad, Tensor[] stash, bool[] needs, {schema}) -> Tensor[]",
            self._backward,
            self._fake_backward,
        )
        torch.library.register_autograd(
            f"hyperacc::{name}", self._differentiate, setup_context=self._save, lib=_library
        )
        self._function = self._as_function()
        OPERATORS[name] = self

    def __call__(self, *arguments: Any) -> Tensor:
        if not self._takes_kernel(arguments[: self._tensors]):
            return self.reference(*arguments)
        if _skips_dispatcher(arguments[0]):
            return self._function.apply(*arguments)
        outputs = self.registered(*arguments)
        return outputs[0] if self._stash else outputs

    def _as_function(self) -> Any:
        """The same without `torch.library`, whose wrappers take the host longer than a launch does."""

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            outputs = self._allocate(*arguments)
            self.kernels(arguments[0].device).forward(outputs, *arguments)
            self._keep(ctx, arguments, outputs[1:])
            if not outputs[0].is_floating_point():
                ctx.mark_non_differentiable(outputs[0])
            return outputs[0]

        members = {"forward": staticmethod(forward), "backward": staticmethod(self._differentiate)}
        return type(f"hyperacc::{self.name}", (torch.autograd.Function,), members)

    def _takes_kernel(self, tensors: Sequence[Tensor]) -> bool:
        if self._opaque and tensors[0].is_meta:
            return True  # whose shape needs no values, unlike the reference
        if self._opaque and torch.compiler.is_compiling():
            given = [t for t in tensors if t is not None]
            served = all(t.numel() and (t.dtype in self.dtypes or not t.is_floating_point()) for t in given)
            backend = device_backend(tensors[0].device) if served else REFERENCE
        else:
            backend = backend_for(*tensors)
        return self.served_by(backend) != REFERENCE

    def served_by(self, backend: str) -> str:
        """What computes this operator on tensors that have this backend."""
        # Atomic additions would make a run depend on their order.
        is_ruled_out = backend == TRITON and self.atomic and torch.are_deterministic_algorithms_enabled()
        if backend == REFERENCE or is_ruled_out or self._lacks_library:
            return REFERENCE
        return self.library or backend

    def gradients(
        self, grad: Tensor, *arguments: Any, stash: Sequence[Tensor] = (), constant: Sequence[int] = ()
    ) -> list[Any]:
        """Backward alone: for each tensor argument its gradient, or None for integers and at `constant`."""
        tensors, constants = arguments[: self._tensors], arguments[self._tensors :]
        needs = [t is not None and t.is_floating_point() and i not in constant for i, t in enumerate(tensors)]
        if self._takes_kernel(tensors):
            found = self._registered_backward(grad, list(stash), needs, *arguments)
        else:
            leaves = [t.detach().requires_grad_() if n else t for t, n in zip(tensors, needs, strict=True)]
            found = self._differentiate_reference(grad, leaves, needs, constants)
        remaining = iter(found)
        return [next(remaining) if needed else None for needed in needs]

    def module(self, name: str) -> ModuleType:
        return _import(f"{self.package}.{name}")

    @staticmethod
    def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        _library.define(name + schema)
        for key in dispatch_keys():
            _library.impl(name, kernel, key)
        torch.library.register_fake(f"hyperacc::{name}", fake, lib=_library)
        return getattr(torch.ops.hyperacc, name).default

    @functools.cached_property
    def _gpu(self) -> ModuleType:
        return self.module("gpu")

    def kernels(self, device: torch.device) -> ModuleType | Kernels:
        return self._gpu if device_backend(device) == TRITON and not self.library else self.cpu

    def _fake_forward(self, *arguments: Any) -> Tensor | Tensors:
        outputs = self._allocate(*arguments)
        return outputs if self._stash else outputs[0]

    def _forward(self, *arguments: Any) -> Tensor | Tensors:
        outputs = self._allocate(*arguments)
        self.kernels(arguments[0].device).forward(outputs, *arguments)
        return outputs if self._stash else outputs[0]

    def _fake_backward(
        self, grad: Tensor, stash: list[Tensor], needs: list[bool], *arguments: Any
    ) -> list[Tensor]:
        return [t.new_empty(t.shape) for t, needed in zip(arguments, needs, strict=False) if needed]

    def _backward(
        self, grad: Tensor, stash: list[Tensor], needs: list[bool], *arguments: Any
    ) -> list[Tensor]:
        found = self.kernels(grad.device).backward(grad, stash, needs, *arguments)
        return [*itertools.compress(found, needs)]  # type: ignore[list-item]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        stash = output[1:] if self._stash else ()
        ctx.mark_non_differentiable(*stash)
        self._keep(ctx, inputs, stash)

    def _keep(self, ctx: Any, inputs: tuple[Any, ...], stash: Tensors) -> None:
        ctx.set_materialize_grads(False)  # or each stashed tensor would get a gradient of zeros
        ctx.save_for_backward(*stash, *[None] * self._unsaved, *inputs[self._unsaved : self._tensors])
        ctx.constants, ctx.input_shape = inputs[self._tensors :], inputs[0].shape

    def _differentiate(self, ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        asked = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(asked)
        saved = list(ctx.saved_tensors)
        stash, tensors, needs = saved[: self._stash], saved[self._stash :], list(asked[: self._tensors])
        if self._linear:
            shape = ctx.input_shape
            tensors[0] = grad if grad.shape == shape else grad.new_zeros(()).expand(shape)
        if self._residual:
            needs[1] = False
        if not any(needs):
            found: Sequence[Tensor] = ()
        elif torch.is_grad_enabled() or is_batched(grad):
            found = self._differentiate_reference(grad, tensors, needs, ctx.constants)
        else:
            backward = self._backward if _skips_dispatcher(grad) else self._registered_backward
            found = backward(grad, stash, needs, *tensors, *ctx.constants)
        remaining = iter(found)
        grads = [next(remaining) if needed else None for needed in needs]
        if self._residual and asked[1]:
            grads[1] = grad
        return *grads, *[None] * (len(asked) - len(grads))

    def _differentiate_reference(
        self, grad: Tensor, tensors: list[Tensor], needs: list[bool], constants: tuple[Any, ...]
    ) -> Sequence[Tensor]:
        """For `create_graph=True` and batched gradients, which the backward kernels cannot serve."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            if self._linear:
                zeros = torch.zeros(tensors[0].shape, dtype=grad.dtype, device=grad.device)
                tensors[0] = zeros.requires_grad_()
            # An alias each, so that a tensor passed twice gets each of its two gradients once.
            tensors = [t.view_as(t) if needed else t for t, needed in zip(tensors, needs, strict=True)]
            result = self.reference(*tensors, *constants)
        wanted = [t for t, needed in zip(tensors, needs, strict=True) if needed]
        return torch.autograd.grad(result, wanted, grad, create_graph=create_graph)


_import = functools.cache(importlib.import_module)
