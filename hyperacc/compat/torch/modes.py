"""What torch keeps for each thread: modes, saved-tensor hooks, and whether backward is running."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from hyperacc.compat import Private, missing
from hyperacc.runtime.log import logger

_PYTHON_DISPATCH = "torch.utils._python_dispatch"


def _binding(path: str, default: Any) -> Any:
    """Without one of these, nobody can tell whether a replacement would be seen."""
    return Private("torch._C", path, "model", "optimizer").get(default)


_functorch_active = _binding("_are_functorch_transforms_active", None)
_is_legacy_batched = _binding("_functorch.is_legacy_batchedtensor", lambda tensor: True)
_is_forward_grad_enabled = _binding("_is_fwd_grad_enabled", lambda: False)
_function_mode_count = _binding("_len_torch_function_stack", lambda: 1)
_dispatch_mode_count = _binding("_len_torch_dispatch_stack", lambda: 1)
_function_mode_at = _binding("_get_function_stack_at", None)
_dispatch_mode_at = _binding("_get_dispatch_stack_at", None)
#: A number for the backward pass that this thread is in, or -1.
graph_task_id = _binding("_current_graph_task_id", lambda: -1)
#: A context that steps outside vmap and its kin.
no_transforms = _binding("_DisableFuncTorch", nullcontext)
#: A context in which no function mode or subclass sees a call. Reading a tensor's node or the identity of its
#: storage there does not make `channels_last` restore the tensor.
no_torch_function = _binding("DisableTorchFunction", nullcontext)
#: A context that hides a probe from modes that count operators, such as selective checkpointing.
no_dispatch_modes = Private(_PYTHON_DISPATCH, "_disable_current_modes", "model").get(nullcontext)
_DISPATCH_MODE = Private(_PYTHON_DISPATCH, "TorchDispatchMode", "model")
Private(_PYTHON_DISPATCH, "TorchDispatchMode._should_skip_dynamo", since="2.14")
Private("torch.autograd.forward_ad", "_current_level", "model", "optimizer")
_jit_tracing = Private("torch._C", "_is_tracing").get(torch.jit.is_tracing)
_top_hooks = Private(
    "torch._C", "_autograd._top_saved_tensors_default_hooks", "keep_activations", since="2.8"
).get()

#: Where the modes live that change no operator: the default device, and selective checkpointing.
DEFAULT_DEVICE = Private("torch.utils._device", "DeviceContext").module
_HARMLESS = (DEFAULT_DEVICE, "torch.utils.checkpoint")


def stand_back(reason: str) -> None:
    """Count every later call as transformed, so that it runs the model's own code."""
    global _functorch_active
    logger.warning("Replacements stand back, because %s", reason)
    _functorch_active = lambda: True  # noqa: E731


if _reason := missing("model"):
    stand_back(_reason)
    _function_mode_at = _dispatch_mode_at = lambda index: None  # an unknown mode, which counts as foreign


class OwnMode(TorchFunctionMode):
    """A function mode of ours, which does not count as foreign."""


def active_modes() -> list[Any]:
    functions = map(_function_mode_at, range(_function_mode_count()))
    return [*functions, *map(_dispatch_mode_at, range(_dispatch_mode_count()))]


def innermost_function_mode() -> Any:
    count = _function_mode_count()
    return _function_mode_at(count - 1) if count else None


def foreign_modes() -> int:
    """How many modes are active that may count, record or change the operators that a model calls."""
    if not has_mode():
        return 0
    return sum(not isinstance(m, OwnMode) and type(m).__module__ not in _HARMLESS for m in active_modes())


def in_backward() -> bool:
    """True inside a backward pass, where a forward call is a recomputation."""
    return graph_task_id() != -1


def in_custom_function() -> bool:
    """True inside the `forward` of an `autograd.Function`."""
    return not (_is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def may_lead_to_backward() -> bool:
    """Also in a reentrant checkpoint's forward pass, which runs without gradients."""
    return torch.is_grad_enabled() or in_custom_function()


def has_saved_tensor_hooks() -> bool:
    """True under activation checkpointing and offloading."""
    if _top_hooks:
        return _top_hooks(False) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return False
    except RuntimeError:
        return True


def saved_tensor_hooks() -> tuple[Any, Any]:
    """The innermost pair, which packs and unpacks."""
    return _top_hooks(False)


def in_checkpoint() -> bool:
    """True in the forward pass of a non-reentrant checkpoint. With an older torch, also in offloading."""
    if not _top_hooks:
        return has_saved_tensor_hooks()
    hooks = _top_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def has_dispatch_mode() -> bool:
    return _dispatch_mode_count() > 0


def has_mode() -> bool:
    return _function_mode_count() > 0 or _dispatch_mode_count() > 0


class OwnDispatchMode(_DISPATCH_MODE.get(object)):  # type: ignore[misc]
    """A dispatch mode of ours. Without its base, entering raises."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler


class DrawsRandomNumbers(RuntimeError):
    pass


class NoRandomDraws(OwnDispatchMode):
    """Stops this thread's code before it draws from a global generator."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
            raise DrawsRandomNumbers(f"it draws random numbers in {op.overloadpacket.__name__}")
        return op(*args, **kwargs)


def is_transformed() -> bool:
    """True under vmap, torch.func.grad, forward-mode AD or jit.trace, which kernels cannot serve."""
    return _functorch_active() or _jit_tracing() or forward_ad._current_level >= 0


def is_batched(tensor: torch.Tensor) -> bool:
    """True for a gradient under `is_grads_batched` or a vectorised Jacobian."""
    return _is_legacy_batched(tensor) or _functorch_active()
