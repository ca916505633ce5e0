"""transformers' `eager_attention_forward`, where a model's own code calls it and drops the attention weights.

Models that join several networks in one attention do so, as openpi's do. The function builds every score
five times over. A caller that keeps the weights may read them or their gradient, so it gets the original.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.guard import Guard, callers, inspection, probe
from hyperacc.guard.effects import with_nested
from hyperacc.guard.replacement import Pair, Tensors
from hyperacc.guard.sites import Args, FunctionSite, Kwargs
from hyperacc.hardware.backends import autocast_dtype, is_plain
from hyperacc.ops.layers.attention import flash
from hyperacc.ops.layers.attention.replacement import FlashReplacement
from hyperacc.runtime.imports import module_name

_NAME = "eager_attention_forward"
_PARAMETERS = ("module", "query", "key", "value", "attention_mask", "scaling", "dropout")
#: All the globals and attributes that the plain form names. A soft cap or a sink needs others, and might not
#: show in a comparison.
_PLAIN_NAMES = """repeat_kv num_key_value_groups torch matmul transpose shape nn functional softmax float32 to
dtype dropout training contiguous"""


class _Call(NamedTuple):
    function: Callable[..., Any]
    module: nn.Module
    scaling: float


@dataclasses.dataclass(frozen=True)
class _Eager(FlashReplacement[_Call]):
    def original(self, call: _Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return call.function(call.module, q, k, v, mask, call.scaling, 0.0)[0]

    def fused(self, call: _Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        out = flash.attend(flash.settings_for(q, k, mask, False, call.scaling), q, k, v)
        # A copy, because backward needs `out` and the caller may write to the result.
        return out.transpose(1, 2).clone(memory_format=torch.contiguous_format)

    def sample(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensors:
        # Random values, because real ones can be all alike, and the gradients then hold only rounding errors.
        *parts, mask = _corner(q, k, v, mask, 300)
        return *probe.random_grads(parts), mask

    def timing_sample(
        self, elements: int, /, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> Tensors:
        return _corner(q, k, v, mask, 768)

    def comparison_pair(self, call: _Call, /, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Pair:
        """In 16 bits the original rounds each score, and the kernel does not."""
        theirs, ours = super().comparison_pair(call, q, k, v, mask)
        return probe.in_float32(theirs, theirs), ours


def _corner(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, length: int) -> list[Any]:
    """The last positions of the first example, with at least two heads. Those queries see the most keys."""
    group = q.shape[1] // k.shape[1]
    key_heads = -(-2 // group)
    if mask is not None:
        mask = mask[:1, : key_heads * group, -length:, -length:]
        mask = mask.masked_fill(mask.isneginf().all(3, keepdim=True), 0)
    return [
        q[:1, : key_heads * group, -length:],
        k[:1, :key_heads, -length:],
        v[:1, :key_heads, -length:],
        mask,
    ]


def _fits(module: nn.Module, q: Any, k: Any, v: Any, mask: Any) -> bool:
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not (all(isinstance(t, Tensor) and t.dim() == 4 for t in tensors) and is_plain(tensors)):
        return False
    # float16 has no number that hides a key for certain, and a boolean mask would be added as 0 or 1.
    if not all(t.dtype in (torch.float32, torch.bfloat16) for t in tensors) or autocast_dtype(q):
        return False
    if not flash.fits(q, k, v, mask) or (mask is not None and mask.requires_grad):
        return False
    if getattr(module, "num_key_value_groups", 1) * k.shape[1] != q.shape[1]:
        return False
    # The original gives NaN for a query whose keys are all at minus infinity, and spreads NaN in its own way.
    with torch.no_grad():
        has_keys = mask is None or bool(mask.amax(3).isfinite().all())
        return has_keys and flash.are_finite(q, k, v)


def _answer(guard: Guard, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    if len(given) != len(args) + len(kwargs) or {*given, "dropout"} != set(_PARAMETERS):
        return None
    module, q, k, v, mask, scaling = (given[name] for name in _PARAMETERS[:-1])
    if not isinstance(scaling, float) or given.get("dropout", 0) != 0:
        return None
    if not callers.drops_second_of_pair():
        guard.leave_alone(f"{_NAME} runs as it is where its caller keeps the attention weights")
        return None
    if not _fits(module, q, k, v, mask):
        return None
    out = guard.run(_Eager(), _Call(original, module, scaling), q, k, v, mask)
    return None if out is None else (out, None)


def _is_plain_form(function: object) -> bool:
    if not inspect.isfunction(function) or not function.__module__.startswith("transformers."):
        return False
    code = function.__code__
    has_parameters = code.co_varnames[: code.co_argcount] == _PARAMETERS and function.__defaults__ == (0.0,)
    return has_parameters and set(code.co_names) <= set(_PLAIN_NAMES.split())


def find(model: nn.Module) -> Iterator[FunctionSite]:
    """transformers' own layers pass the weights on, so only other code is searched."""
    owners: dict[Any, None] = {}
    for function in inspection.functions_within(model):
        if module_name(function).startswith("transformers."):
            continue
        names = {name for code in with_nested(function.__code__) for name in code.co_names}
        if _NAME in names:
            named = filter(inspect.ismodule, map(function.__globals__.get, sorted(names)))
            owners |= dict.fromkeys([sys.modules.get(function.__module__), *named])
    for owner in filter(None, owners):
        if _is_plain_form(inspect.unwrap(vars(owner).get(_NAME))):  # type: ignore[arg-type]
            yield FunctionSite(owner, _NAME, _answer)
