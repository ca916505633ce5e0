"""Finds dropout: `nn.Dropout`, `F.dropout`, and dropout followed by a residual add."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.modules import has_hooks
from hyperacc.forward_context import context
from hyperacc.guard import Guard, Policy, inspection, probe
from hyperacc.guard.replacement import Pair, Replacement, Tensors, leading_index
from hyperacc.guard.sites import Args, FunctionSite, Fusion, Kwargs, Site, interceptor
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.dropout import draw_seed, seeded

_PROBE_SEED = 0x0123_4567_89AB_CDEF


@dataclass(frozen=True)
class _Dropout(Replacement[float, Tensor, Tensor | None]):
    """Its context is the probability, and its tensors are the input and a residual or None."""

    operators = ("dropout",)
    is_repeatable = False

    def original(self, p: float, x: Tensor, residual: Tensor | None) -> Tensor:
        # As torch computes it, but from a generator of its own, because only probes call this.
        noise = torch.empty_like(x).bernoulli_(1 - p, generator=torch.Generator(x.device)).div_(1 - p)
        return x * noise if residual is None else x * noise + residual

    def fused(self, p: float, x: Tensor, residual: Tensor | None) -> Tensor:
        seed = torch.tensor(_PROBE_SEED, device=x.device) if context.in_probe else draw_seed(x.device)
        return seeded(x, residual, seed, p)

    def inputs_to_clone(self, x: Tensor, residual: Tensor | None) -> tuple[int, ...]:
        return ()

    def cache_key(self, x: Tensor, residual: Tensor | None) -> Hashable:
        return x.dtype, None if residual is None else (residual.dtype, residual.shape == x.shape)

    def backend(self, x: Tensor, residual: Tensor | None) -> str | None:
        fits = x.is_floating_point() and (residual is None or residual.shape == x.shape)
        return super().backend(x, residual) if fits else None

    def sample(self, x: Tensor, residual: Tensor | None) -> Tensors:
        return [None if t is None else t[leading_index(x, keep=0)] for t in (x, residual)]

    def comparison_pair(self, p: float, x: Tensor, residual: Tensor | None) -> Pair:
        """Dropout is held against its own mask, and the mask against the keep rate."""
        seed = torch.tensor(_PROBE_SEED, device=x.device)
        kept = seeded(torch.ones_like(x), None, seed, p) != 0
        expected = x.numel() * (1 - p)
        plausible = abs(int(kept.sum()) - expected) <= 6 * math.sqrt(expected * p) + 6

        def masked(x: Tensor, residual: Tensor | None) -> Tensor:
            dropped = x * kept * (1 / (1 - p) if plausible else math.nan)
            return dropped if residual is None else dropped + residual

        return masked, lambda x, residual: seeded(x, residual, seed, p)


_DROPOUT = _Dropout()


def _drop(
    guard: Guard, x: Tensor, p: object, training: bool, inplace: bool = False, residual: Tensor | None = None
) -> Tensor | None:
    if training and not inplace and isinstance(p, float) and 0 < p < 1:
        return guard.run(_DROPOUT, p, x, residual)
    return None


def _drop_and_add(guard: Guard, layer: nn.Module, x: Tensor, residual: Tensor) -> Tensor:
    result = None
    if _is_dropout(layer) and not has_hooks(layer):
        result = _drop(guard, x, layer.p, layer.training, residual=residual)
    return layer(x) + residual if result is None else result


def _is_dropout(module: object) -> TypeGuard[nn.Dropout]:
    return isinstance(module, nn.Dropout) and type(module).forward is nn.Dropout.forward


@interceptor
def _layer(guard: Guard, module: nn.Dropout, args: Args, kwargs: Kwargs) -> Tensor | None:
    return _drop(guard, args[0], module.p, module.training, module.inplace) if len(args) == 1 else None


@interceptor
def _bert_output(guard: Guard, module: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    """`LayerNorm(dropout(dense(h)) + x)`"""
    if len(args) != 2 or kwargs or not module.training:
        return None
    return module.LayerNorm(_drop_and_add(guard, module.dropout, module.dense(args[0]), args[1]))


@interceptor
def _mmcv_ffn(guard: Guard, module: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    """`identity + layers(x)`, where the layers end in dropout."""
    extra = (*args[1:], *kwargs.values())
    if not args or len(extra) > 1 or kwargs.keys() - {"identity"} or not _is_plain_ffn(module):
        return None
    *body, last = module.layers
    hidden = args[0]
    for layer in body:
        hidden = layer(hidden)
    return _drop_and_add(guard, last, hidden, args[0] if not extra or extra[0] is None else extra[0])


def _is_plain_ffn(module: Any) -> bool:
    others = [child for name, child in module.named_children() if name != "layers"]
    unhooked = not any(map(has_hooks, (module.layers, *others)))
    return module.add_identity and unhooked and all(isinstance(child, nn.Identity) for child in others)


def _adds_residual(module: nn.Module, outputs: tuple[str, ...], check: Callable[..., bool]) -> bool:
    make = Maker(torch.float32)
    with probe.isolated():
        values = {name: make(2, 3, 4) for name in (*outputs, "first", "second")}
        first, second = values.pop("first"), values.pop("second")
        traced = inspection.trace(module, values, first, second)
        return bool(traced and check(*traced, values, first, second))


def _is_sum(total: object, a: Tensor, b: Tensor) -> bool:
    return not probe.disagreement([a + b], [total], 1e-6)


def _behaves_as_bert(
    result: object, inputs: Kwargs, outputs: Kwargs, hidden: Tensor, residual: Tensor
) -> bool:
    begins_so = inputs["dense"] is hidden and inputs["dropout"] is outputs["dense"]
    chained = begins_so and result is outputs["LayerNorm"]
    return chained and _is_sum(inputs["LayerNorm"], outputs["dropout"], residual)


def _behaves_as_ffn(result: object, inputs: Kwargs, outputs: Kwargs, x: Tensor, identity: Tensor) -> bool:
    return inputs["layers"] is x and _is_sum(result, outputs["layers"], identity)


def find(model: nn.Module, policy: Policy) -> Iterator[Site]:
    for module in model.modules():
        children = dict(module.named_children())
        if _is_dropout(module):
            yield Site(module, _layer, expires=False)
        elif children.keys() == {"dense", "dropout", "LayerNorm"}:
            if _adds_residual(module, tuple(children), _behaves_as_bert):
                yield Site(module, _bert_output)
        elif isinstance(layers := children.get("layers"), nn.Sequential) and hasattr(module, "add_identity"):
            plain = len(layers) and _is_dropout(layers[-1]) and type(layers).forward is nn.Sequential.forward
            if plain and _is_plain_ffn(module) and _adds_residual(module, ("layers",), _behaves_as_ffn):
                yield Site(module, _mmcv_ffn)


def _functional(guard: Guard, original: object, args: Args, kwargs: Kwargs) -> Tensor | None:
    def bound(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Args:
        return input, p, training, inplace

    try:
        arguments = bound(*args, **kwargs)
    except TypeError:
        return None
    return _drop(guard, *arguments)


FUNCTIONS = (FunctionSite(nn.functional, "dropout", _functional),)


FUSION = Fusion(
    "Dropout module", find, torch_functions=FUNCTIONS, changes_draws="draws other masks than torch does"
)
