"""What torch keeps for each thread: modes, saved-tensor hooks, and whether backward is running."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hyperacc.compat import find

_C: Any = torch._C
#: Where the modes live that change no operator: the default device, and selective checkpointing.
_HARMLESS = ("torch.utils._device", "torch.utils.checkpoint")


class OwnMode(TorchFunctionMode):
    """A function mode of ours, which does not count as an observer."""


def has_observer() -> bool:
    """True under a mode that may count, record or change the operators that a model calls."""
    functions, dispatches = _C._len_torch_function_stack(), _C._len_torch_dispatch_stack()
    if not (functions or dispatches):
        return False
    modes = [*map(_C._get_function_stack_at, range(functions))]
    modes += map(_C._get_dispatch_stack_at, range(dispatches))
    return any(not isinstance(mode, OwnMode) and type(mode).__module__ not in _HARMLESS for mode in modes)


def in_backward() -> bool:
    """True inside a backward pass, where a forward call is a recomputation."""
    return _C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """True inside the `forward` of an `autograd.Function`."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def no_transforms() -> AbstractContextManager[Any]:
    """Steps outside vmap and its kin."""
    return getattr(_C, "_DisableFuncTorch", nullcontext)()


def has_saved_tensor_hooks() -> bool:
    """True under activation checkpointing and offloading."""
    if top := getattr(_C._autograd, "_top_saved_tensors_default_hooks", None):
        return top(False) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return False
    except RuntimeError:
        return True


class DrawsRandomNumbers(RuntimeError):
    pass


class NoRandomDraws(TorchDispatchMode):
    """Stops this thread's code before it draws from a global generator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
            raise DrawsRandomNumbers(f"it draws random numbers in {op.overloadpacket.__name__}")
        return op(*args, **kwargs)


_functorch_active = getattr(torch._C, "_are_functorch_transforms_active", bool)


_legacy_batched = getattr(getattr(torch._C, "_functorch", None), "is_legacy_batchedtensor", lambda _: False)


_jit_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)


def is_transformed() -> bool:
    """True under vmap, torch.func.grad, forward-mode AD or jit.trace, which kernels cannot serve."""
    return _functorch_active() or _jit_tracing() or getattr(forward_ad, "_current_level", -1) >= 0


def is_batched(tensor: torch.Tensor) -> bool:
    """True for a gradient under `is_grads_batched` or a vectorised Jacobian."""
    return _legacy_batched(tensor) or _functorch_active()


def no_dispatch_modes() -> AbstractContextManager[Any]:
    """Hides a probe from modes that count operators, such as selective checkpointing."""
    return find("torch.utils._python_dispatch", "_disable_current_modes", nullcontext)()
