"""Probes: runs an original or a replacement so that the job notices nothing, and compares their results."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from hyperacc.compat.torch.modes import no_dispatch_modes
from hyperacc.forward_context import context, updated
from hyperacc.guard.effects import OwnTensorsOnly
from hyperacc.hardware.devices import adapter

#: The largest difference that rounding explains, relative to the largest value.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


#: Seconds after which an examination is given up, as when it waits for an import that its caller holds.
_PATIENCE = 120

Result = TypeVar("Result")


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]


def exclusively() -> contextlib.AbstractContextManager[object]:
    """Keeps threads from deciding the same thing twice, and from timing at once."""
    return _process.lock


def running() -> contextlib.AbstractContextManager[None]:
    """Within it, every replaced module and function takes its original path."""
    return updated(in_probe=True)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """A probe's scope. Autograd works even in validation or a checkpointed region, and no mode sees the work.

    It changes only this thread's state. So the code within must draw from no global generator, because
    rewinding one afterwards would repeat the numbers that other threads have drawn meanwhile.
    """
    caching = torch.is_autocast_cache_enabled()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        contextlib.nullcontext() if context.in_probe else no_dispatch_modes(),
        running(),
    ):
        torch.set_autocast_cache_enabled(False)  # or the cache would keep our clones alive
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(caching)


def in_thread(examine: Callable[[], Result]) -> Result:
    """Run code that examines a model in a thread of its own, where it can change no tensor or generator.

    That thread is in no trace, mode or autocast. Any OpenMP threads end with it, whereas those of the main
    thread would hang a child that the program forks before it trains.
    """
    outcome: Future[Result] = Future()

    def work() -> None:
        try:
            with running(), OwnTensorsOnly():
                outcome.set_result(examine())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="hyperacc probe", daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    return outcome.result(0)


def as_tuple(result: object) -> tuple[Any, ...]:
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


def varied(tensors: Sequence[Tensor | None], constant: Sequence[int] = ()) -> list[Any]:
    """Randomises each tensor whose values are all alike, as in a dry run. Those would prove nothing."""
    generator, results = torch.Generator().manual_seed(1), list(tensors)
    for i, t in enumerate(tensors):
        if (
            t is not None
            and t.is_floating_point()
            and i not in constant
            and t.numel() > 1
            and t.min() == t.max()
        ):
            factors = 0.25 + 0.75 * torch.rand(
                t.shape, generator=generator, dtype=torch.float32, device="cpu"
            )
            results[i] = torch.empty_like(t).copy_(factors * (float(t.detach().min()) or 1.0))
    return results


def saved_inputs(function: Callable[..., object], tensors: Sequence[Tensor | None]) -> set[int]:
    """The positions of the tensors whose memory the function keeps for backward."""
    kept: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor.detach())
        return kept[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        function(*tensors)
    addresses = {t.untyped_storage().data_ptr() for t in kept if t.layout is torch.strided}
    return {i for i, t in enumerate(tensors) if t is not None and t.untyped_storage().data_ptr() in addresses}


def random_grads(outputs: Sequence[Tensor]) -> list[Tensor]:
    # An unusual seed: a gradient drawn like the input is parallel to it, and a norm's gradient then cancels.
    generator = torch.Generator(outputs[0].device if outputs else "cpu").manual_seed(0x5EED1E55)
    return [torch.randn(y.shape, generator=generator, device=y.device, dtype=y.dtype) for y in outputs]


def evaluate(
    function: Callable[..., object],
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


def in_float32(function: Callable[..., object], like: Callable[..., object]) -> Callable[..., Any]:
    """For code that is unsound in 16 bits: `function` on widened inputs, with the result dtypes of `like`."""

    def is_narrow(t: object) -> bool:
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
    if expected.shape != actual.shape:  # as where two suppressions keep different boxes
        return math.inf
    expected, actual = expected.detach().float(), actual.detach().float()
    if expected.numel() and math.isfinite(gap := float((expected - actual).abs_().max())):
        return gap
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    gaps = (expected - actual).abs().nan_to_num(float("inf"), float("inf")).masked_fill(same, 0)
    return float(gaps.max()) if gaps.numel() else 0.0


def tolerance(*tensors: object) -> float:
    """That of the coarsest dtype among the tensors. TF32 has float16's precision."""
    given = [t for t in tensors if isinstance(t, Tensor)]
    least = TOLERANCE[torch.float16] if adapter(given[0].device).rounds_products() else 0.0
    return max(least, *(TOLERANCE.get(t.dtype, 0.0) for t in given))


def disagreement(expected: Sequence[object], actual: Sequence[object], allowed: float) -> str | None:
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
            scale = float(want.detach().nan_to_num(0.0, 0.0, 0.0).abs_().max())
            # Subnormal float16 values are further apart than their size suggests.
            floor = 4 * 2.0**-24 if want.dtype == torch.float16 else 1e-30
            if (gap := difference(want, got)) > allowed * scale + floor:
                return f"{what} differs by {gap:.3g} where values reach {scale:.3g}"
    return None
