"""The one declaration that registers an operator with `torch.library` and picks its backend."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc import compat
from hyperacc.hardware.devices import has_triton
from hyperacc.ops import native

CPU, TRITON, REFERENCE = "cpu", "triton", "reference"

#: Every declared operator, by name.
OPERATORS: dict[str, Operator] = {}

_PLAIN = (Tensor, nn.Parameter)
_library = torch.library.Library("hyperacc", "FRAGMENT")
_forced: list[str] = []


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Force a backend in all threads, for tests and benchmarks. Triton on CPU needs TRITON_INTERPRET=1."""
    _forced.append(backend)
    try:
        yield
    finally:
        _forced.pop()


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """True for ordinary dense, non-empty tensors on one device, outside any transform."""
    first = tensors[0]
    if type(first) not in _PLAIN or compat.is_transformed():
        return False
    assert first is not None
    device = first.device
    for t in tensors:
        if t is not None and (
            type(t) not in _PLAIN
            or t.layout is not torch.strided
            or t.is_nested
            or t.device != device
            or not t.numel()
        ):
            return False
    return device.type != "meta"


def _device_backend(device: torch.device) -> str:
    if _forced:
        return _forced[-1]
    if device.type == "cpu":
        return CPU if native.available() else REFERENCE
    return TRITON if device.type == "cuda" and has_triton() else REFERENCE


def backend_for(*tensors: Tensor | None) -> str:
    """The backend that serves these tensors."""
    if torch.compiler.is_compiling() or not is_plain(tensors):
        return REFERENCE
    for t in tensors:
        if t is not None and t.dtype not in native.DTYPES and (t.is_floating_point() or t.is_complex()):
            return REFERENCE
    assert tensors[0] is not None
    return _device_backend(tensors[0].device)


class Operator:
    """A differentiable operator whose folder `package` holds its three implementations.

    - `reference.forward(*arguments)` is the specification in plain PyTorch, and
      `reference.allocate(*arguments)` returns the empty results followed by anything to stash for backward.
    - `cpu` and `gpu` each have `forward(outputs, *arguments)`, which fills those tensors, and
      `backward(grads, stash, needs, *arguments)`, which returns a new contiguous gradient (or None where
      none is needed) for each tensor argument.
    - `samples.SAMPLES` feeds the contract suite and the self-test.

    Tensor arguments come first in `schema`. An operator that is linear in its first `results` arguments
    says so with `linear`; they are then not kept for backward, where the gradients stand in for them.
    """

    def __init__(
        self, name: str, package: str, schema: str, *, results: int = 1, stash: int = 0, linear: bool = False
    ) -> None:
        self.name, self.package, self._results, self._linear = name, package, results, linear
        self._tensors = schema.count("Tensor")
        self._single = results + stash == 1
        self._reference = self.module("reference")
        returns = "Tensor" if self._single else f"({', '.join(['Tensor'] * (results + stash))})"
        self.registered = self._define(name, f"({schema}) -> {returns}", self._forward, self._fake_forward)
        self._registered_backward = self._define(
            f"{name}_backward",
            f"(Tensor[] grads, Tensor[] stash, bool[] needs, {schema}) -> Tensor[]",
            self._backward,
            self._fake_backward,
        )
        torch.library.register_autograd(
            f"hyperacc::{name}", self._differentiate, setup_context=self._save, lib=_library
        )
        OPERATORS[name] = self

    def __call__(self, *arguments: Any) -> Any:
        if backend_for(*arguments[: self._tensors]) == REFERENCE:
            return self._reference.forward(*arguments)
        outputs = self.registered(*arguments)
        if self._single:
            return outputs
        return outputs[0] if self._results == 1 else outputs[: self._results]

    def module(self, name: str) -> ModuleType:
        return _import(f"{self.package}.{name}")

    @staticmethod
    def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        _library.define(name + schema)
        for key in ("CPU", "CUDA"):
            _library.impl(name, kernel, key)
        torch.library.register_fake(f"hyperacc::{name}", fake, lib=_library)
        return getattr(torch.ops.hyperacc, name).default

    def _kernels(self, device: torch.device) -> ModuleType:
        return self.module("gpu" if device.type != "cpu" or TRITON in _forced[-1:] else "cpu")

    def _fake_forward(self, *arguments: Any) -> Any:
        outputs = self._reference.allocate(*arguments)
        return outputs[0] if self._single else outputs

    def _forward(self, *arguments: Any) -> Any:
        outputs = self._reference.allocate(*arguments)
        self._kernels(arguments[0].device).forward(outputs, *arguments)
        return outputs[0] if self._single else outputs

    def _fake_backward(self, grads: Any, stash: Any, needs: list[bool], *arguments: Any) -> list[Tensor]:
        return [t.new_empty(t.shape) for t, needed in zip(arguments, needs, strict=False) if needed]

    def _backward(self, grads: Any, stash: Any, needs: list[bool], *arguments: Any) -> list[Tensor]:
        found = self._kernels(grads[0].device).backward(grads, stash, needs, *arguments)
        return [grad for grad, needed in zip(found, needs, strict=True) if needed]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        stash = () if self._single else output[self._results :]
        ctx.mark_non_differentiable(*stash)
        ctx.save_for_backward(*stash, *inputs[self._results if self._linear else 0 : self._tensors])
        ctx.stashed, ctx.constants = len(stash), inputs[self._tensors :]

    def _differentiate(self, ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        grads, saved = list(incoming[: self._results]), ctx.saved_tensors
        stash, tensors = list(saved[: ctx.stashed]), [*(grads if self._linear else ()), *saved[ctx.stashed :]]
        needs = list(ctx.needs_input_grad[: self._tensors])
        if torch.is_grad_enabled() or compat.is_batched(grads[0]):
            found = self._differentiate_reference(grads, tensors, needs, ctx.constants)
        else:
            found = self._registered_backward(grads, stash, needs, *tensors, *ctx.constants)
        remaining = iter(found)
        return tuple(next(remaining) if needed else None for needed in ctx.needs_input_grad)

    def _differentiate_reference(
        self, grads: list[Tensor], tensors: list[Tensor], needs: list[bool], constants: tuple[Any, ...]
    ) -> Sequence[Tensor]:
        """For `create_graph=True` and batched gradients, which the backward kernels cannot serve."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            if self._linear:
                for i, grad in enumerate(grads):
                    tensors[i] = torch.zeros(
                        grad.shape, dtype=grad.dtype, device=grad.device
                    ).requires_grad_()
            # An alias each, so that a tensor passed twice gets each of its two gradients once.
            tensors = [t.view_as(t) if needed else t for t, needed in zip(tensors, needs, strict=True)]
            results = self._reference.forward(*tensors, *constants)
        wanted = [t for t, needed in zip(tensors, needs, strict=True) if needed]
        return torch.autograd.grad(results, wanted, grads, create_graph=create_graph)


_import = functools.cache(importlib.import_module)
