"""Runs code on the side, without a trace in the job, and compares results."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc import compat

#: The largest difference that rounding explains, relative to the largest value.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


_state = threading.local()


def is_running() -> bool:
    """True inside a probe, where every replaced module and function must take its original path."""
    return getattr(_state, "running", False)


@contextlib.contextmanager
def aside(device: torch.device | None = None) -> Iterator[None]:
    """Autograd works here even in validation or a checkpointed region, and random state is put back."""
    kind = "cpu" if device is None else device.type
    caching = torch.is_autocast_cache_enabled()
    with (
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        compat.no_dispatch_modes(),
        torch.random.fork_rng(
            [] if kind == "cpu" else [device], device_type="cuda" if kind == "cpu" else kind
        ),
    ):
        warnings.simplefilter("ignore")
        torch.set_autocast_cache_enabled(False)  # or the cache would keep our clones alive
        was_running, _state.running = is_running(), True
        try:
            yield
        finally:
            _state.running = was_running
            torch.set_autocast_cache_enabled(caching)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def leaves(tensors: Sequence[Tensor | None], constant: Sequence[int] = ()) -> list[Any]:
    """Finite clones that require gradients, except at the positions in `constant`."""
    clones: list[Any] = []
    for i, t in enumerate(tensors):
        if t is not None and t.is_floating_point():
            t = t.detach().nan_to_num(0.0, 1.0, -1.0).requires_grad_(i not in constant)
        elif t is not None:
            t = t.clone()
        clones.append(t)
    return clones


def random_grads(outputs: Sequence[Tensor]) -> list[Tensor]:
    # An unusual seed: a gradient drawn like the input is parallel to it, and a norm's gradient then cancels.
    generator = torch.Generator(outputs[0].device if outputs else "cpu").manual_seed(0x5EED1E55)
    return [torch.randn(y.shape, generator=generator, device=y.device, dtype=y.dtype) for y in outputs]


def evaluate(
    function: Callable[..., Any],
    tensors: Sequence[Any],
    grads: Callable[[Sequence[Tensor]], Sequence[Tensor]] = random_grads,
) -> list[Tensor | None]:
    """The function's outputs, followed by the gradient of each input that requires one."""
    outputs = as_tuple(function(*tensors))
    inputs = [t for t in tensors if isinstance(t, Tensor) and t.requires_grad]
    live = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad]
    if not (live and inputs):
        return [*outputs, *[None] * len(inputs)]
    # Training calls backward outside autocast, and a probe runs inside the forward pass.
    with torch.autocast(live[0].device.type, enabled=False):
        return [*outputs, *torch.autograd.grad(live, inputs, grads(live), allow_unused=True)]


def in_float32(function: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    """For code that is unsound in 16 bits: `function` on widened inputs, with the result dtypes of `like`."""

    def is_narrow(t: Any) -> bool:
        return isinstance(t, Tensor) and t.dtype in (torch.float16, torch.bfloat16)

    def widened(*tensors: Any) -> Any:
        if not any(map(is_narrow, tensors)):
            return function(*tensors)
        with torch.no_grad():
            models = as_tuple(like(*tensors))
        results = as_tuple(function(*(t.float() if is_narrow(t) else t for t in tensors)))
        return [
            y.to(model.dtype) if is_narrow(model) else y for y, model in zip(results, models, strict=False)
        ]

    return widened


def difference(expected: Tensor, actual: Tensor) -> float:
    """The largest absolute difference. Equal infinities and NaNs agree; unequal ones differ infinitely."""
    expected, actual = expected.detach().float(), actual.detach().float()
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    gaps = (expected - actual).abs().nan_to_num(float("inf"), float("inf")).masked_fill(same, 0)
    return float(gaps.max()) if gaps.numel() else 0.0


def tolerance(*tensors: Any) -> float:
    """That of the coarsest dtype among the tensors."""
    return max(TOLERANCE.get(t.dtype, 0.0) for t in tensors if isinstance(t, Tensor))


def disagreement(expected: Sequence[Any], actual: Sequence[Any], allowed: float) -> str | None:
    """How two results of `evaluate` differ by more than rounding, or None if they agree."""
    if len(expected) != len(actual):
        return f"{len(actual)} results instead of {len(expected)}"
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        what = "the output" if index == 0 else f"a gradient or further output (number {index})"
        if not isinstance(want, Tensor) or not isinstance(got, Tensor):
            if want is not got:
                return f"{what} is {type(got).__name__} instead of {type(want).__name__}"
        elif (want.shape, want.dtype) != (got.shape, got.dtype):
            return f"{what} is {got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
        elif not want.is_floating_point():
            if not torch.equal(want, got):
                return f"{what} differs in {int((want != got).sum())} of {want.numel()} integers"
        elif want.numel():
            scale = float(want.detach().float().nan_to_num(0.0, 0.0, 0.0).abs().max())
            # Subnormal float16 values are further apart than their size suggests.
            floor = 4 * 2.0**-24 if want.dtype == torch.float16 else 1e-30
            if (gap := difference(want, got)) > allowed * scale + floor:
                return f"{what} differs by {gap:.3g} where values reach {scale:.3g}"
    return None
