"""Follows the mask and the labels through a call of one of transformers' models.

Its code expands the mask to every pair of positions, and waits for the device twice to see whether it must.
With the mask [batch, positions] at hand, the plan is made from that, and one wait serves for the mask, the
plan, the labels and the tokens. None is needed for a batch that `device_prefetch` has uploaded.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat import transformers
from hyperacc.compat.torch import compiler, subclass
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.forward_context import context, needs_original_ops
from hyperacc.guard.replacement import HasHostCopy
from hyperacc.hardware.devices import adapter
from hyperacc.passes import host_copies
from hyperacc.passes.model.deferred.layout import host_range
from hyperacc.passes.model.packing import masks, plan
from hyperacc.runtime import interception, nested
from hyperacc.runtime.edits import Edits, Shared

#: With these, a loss shifts and flattens its labels.
_MIRRORED = {"pad", "__getitem__", "contiguous", "view", "reshape", "flatten", "to"}


class _Thread(threading.local):
    #: In a model's call: the mask that it was given, with its version and its values.
    mask: tuple[Tensor, int, Tensor] | None = None
    #: The tokens that it was given and their values, if the wait for the mask has brought those too.
    tokens: tuple[Tensor, Tensor] | None = None
    #: The boolean form of that, from which a mask is about to be made.
    converted: Tensor | None = None
    #: On CPU, the positions whose hidden states the model's own loss or its `logits_to_keep` will read.
    scored: Tensor | None = None


_thread = _Thread()


class _Labels(HasHostCopy):
    """Repeats on the host's copy what the model does to its labels. Once flat, they are a plain tensor."""

    host: Tensor
    host_version: int

    @classmethod
    def of(cls, labels: Tensor, host: Tensor) -> Tensor:
        if labels.dim() < 2:
            host_copies.remember(labels, host)
            return labels
        result = labels.as_subclass(cls)
        result.host, result.host_version = host, version_counter(labels)
        return result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1:
            args, kwargs = subclass.tree_map_only(cls, _as_ordinary, (args, kwargs or {}))
            return function(*args, **kwargs)
        with subclass.as_base_class():
            result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
            if name not in _MIRRORED or not isinstance(first := args[0], cls) or result is first:
                return result
            is_same = (result.dtype, result.device) == (first.dtype, first.device)
            is_alone = len(nested.tensors((args, kwargs))) == 1
            if not (is_same and is_alone and first.host_version == version_counter(first)):
                return result
            return cls.of(
                result, first.host if name == "to" else function(first.host, *args[1:], **(kwargs or {}))
            )


def _as_ordinary(labels: Tensor) -> Tensor:
    with subclass.as_base_class():
        return labels.as_subclass(Tensor)


def _around_model(proceed: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    mask: Any = kwargs.get("attention_mask")
    labels: Any = kwargs.get("labels")
    if _thread.mask or not host_copies.could_be_mask(mask) or context.capture or needs_original_ops():
        return proceed(module, *args, **kwargs)
    # In decoding, the mask is longer than the tokens. An inference tensor has no version counter.
    tokens: Any = next(
        (x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None
    )
    is_whole = (
        isinstance(tokens, Tensor) and tokens.shape[:2] == mask.shape and transformers.expands_masks(module)
    )
    if not is_whole or (mask.is_inference() and not mask.is_cpu) or adapter(mask.device).is_capturing():
        return proceed(module, *args, **kwargs)
    has_labels = (
        host_copies.could_be_mask(labels) and labels.device == mask.device and torch.is_grad_enabled()
    )
    has_labels = has_labels and transformers.has_own_loss(module)
    wanted = {"mask": mask} | ({"labels": labels} if has_labels and not mask.is_cpu else {})
    if host_copies.could_be_mask(tokens) and tokens.device == mask.device and host_copies.find(mask) is None:
        wanted["tokens"] = tokens
    host = dict(zip(wanted, host_copies.fetch([*wanted.values()]), strict=True))
    if "labels" in host:
        kwargs["labels"] = _Labels.of(labels, host["labels"].contiguous())
    _thread.tokens = (tokens, host["tokens"]) if "tokens" in host else None
    wants_states = kwargs.get("output_hidden_states", module.config.output_hidden_states)
    if has_labels and mask.is_cpu and not wants_states:
        has_label = labels >= 0
        _thread.scored = has_label.roll(-1, 1) if transformers.predicts_next_token(module) else has_label
    elif mask.is_cpu and not wants_states and type(kept := kwargs.get("logits_to_keep")) is int and kept > 0:
        _thread.scored = (host_range(mask.shape[1]) >= mask.shape[1] - kept).expand_as(mask)
    _thread.mask = mask, version_counter(mask), host["mask"]
    try:
        return proceed(module, *args, **kwargs)
    finally:
        _thread.mask = _thread.tokens = _thread.converted = _thread.scored = None


def host_copy(x: Tensor) -> Tensor | None:
    """For a guess: the values of the running call's tokens or mask, or of any tensor that has a host copy."""
    known = [found[-1] for found in (_thread.tokens, _thread.mask) if found and found[0] is x]
    return known[0] if known else host_copies.find(x)


def scored_positions() -> Tensor | None:
    """A guess, for the call that is running."""
    return _thread.scored


def _around_conversion(convert: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = convert(*args, **kwargs)
    if not compiler.in_dynamo() and _thread.mask:
        mask, version, _ = _thread.mask
        is_ours = any(x is mask for x in (*args, *kwargs.values())) and version_counter(mask) == version
        _thread.converted = result[1] if is_ours else None
    return result


def _around_expansion(expand: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if compiler.in_dynamo() or args or not _thread.mask or (given := kwargs.get("attention_mask")) is None:
        return expand(*args, **kwargs)
    is_causal, is_real = transformers.causality(kwargs), _thread.mask[2] != 0
    sizes = kwargs.get("batch_size"), kwargs.get("kv_length")
    if given is not _thread.converted or is_causal is None or is_real.shape != sizes:
        return expand(**kwargs)
    if is_real.all():  # which transformers would find out by waiting
        return expand(**kwargs | {"attention_mask": None})
    result = expand(**kwargs | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    plan.note_origin(result, masks.of_tokens(is_real, is_causal))
    return result


_patches = Shared(lambda edits: transformers.wrap_mask_making(edits, _around_conversion, _around_expansion))


def follow(model: nn.Module, edits: Edits) -> None:
    """It ranks as `padding` among a call's interceptors, and so before `shared_prefix` reads the tokens."""
    found = [m for m in model.modules() if transformers.is_own_model(m) and interception.can_intercept(m)]
    for module in found:
        if not interception.is_intercepted(module, "padding"):
            interception.intercept(module, "forward", "padding", _around_model, edits)
    if found:
        _patches.acquire(edits)
