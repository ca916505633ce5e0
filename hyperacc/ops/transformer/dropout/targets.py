"""Finds dropout: `nn.Dropout`, `F.dropout`, and dropout followed by a residual add."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.modules import has_hooks
from hyperacc.guard import Guard, Policy, inspection, probe
from hyperacc.guard.replacement import Replacement, leading_index
from hyperacc.guard.sites import FunctionSite, Fusion, Site, interceptor
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.dropout import draw_seed, seeded

_PROBE_SEED = 0x0123_4567_89AB_CDEF


@dataclass(frozen=True)
class _Dropout(Replacement):
    """Its owner is the probability, and its tensors are the input and a residual or None."""

    operator = "dropout"

    def original(self, owner: Any, *tensors: Any) -> Any:
        x, residual = tensors
        # As torch computes it, but from a generator of its own, because only probes call this.
        noise = torch.empty_like(x).bernoulli_(1 - owner, generator=torch.Generator(x.device)).div_(1 - owner)
        return x * noise if residual is None else x * noise + residual

    def fused(self, owner: Any, *tensors: Any) -> Any:
        x, residual = tensors
        seed = torch.tensor(_PROBE_SEED, device=x.device) if probe.is_running() else draw_seed(x.device)
        return seeded(x, residual, seed, owner)

    def writable(self, *tensors: Any) -> tuple[int, ...]:
        return ()

    def cache_key(self, *tensors: Any) -> Hashable:
        x, residual = tensors
        return x.dtype, None if residual is None else (residual.dtype, residual.shape == x.shape)

    def backend(self, *tensors: Any) -> str | None:
        x, residual = tensors
        fits = x.is_floating_point() and (residual is None or residual.shape == x.shape)
        return super().backend(*tensors) if fits else None

    def sample(self, *tensors: Any) -> Any:
        return [None if t is None else t[leading_index(tensors[0], keep=0)] for t in tensors]

    def expected(self, owner: Any, *tensors: Any) -> Any:
        return None

    def comparison_pair(self, owner: Any, *tensors: Any) -> tuple[Any, Any]:
        """Dropout is held against its own mask, and the mask against the keep rate."""
        x, seed = tensors[0], torch.tensor(_PROBE_SEED, device=tensors[0].device)
        kept = seeded(torch.ones_like(x), None, seed, owner) != 0
        expected = x.numel() * (1 - owner)
        plausible = abs(int(kept.sum()) - expected) <= 6 * math.sqrt(expected * owner) + 6

        def masked(x: Tensor, residual: Tensor | None) -> Tensor:
            dropped = x * kept * (1 / (1 - owner) if plausible else math.nan)
            return dropped if residual is None else dropped + residual

        return masked, lambda x, residual: seeded(x, residual, seed, owner)


_DROPOUT = _Dropout()


def _drop(guard: Guard, x: Any, p: Any, training: Any, inplace: Any = False, residual: Any = None) -> Any:
    active = training and not inplace and isinstance(p, float) and 0 < p < 1
    return guard.of(_DROPOUT)(p, x, residual) if active else None


def _drop_and_add(guard: Guard, layer: Any, x: Tensor, residual: Tensor) -> Tensor:
    result = None
    if _is_dropout(layer) and not has_hooks(layer):
        result = _drop(guard, x, layer.p, layer.training, residual=residual)
    return layer(x) + residual if result is None else result


def _is_dropout(module: Any) -> bool:
    return isinstance(module, nn.Dropout) and type(module).forward is nn.Dropout.forward


@interceptor
def _layer(guard: Guard, module: Any, args: Any, kwargs: Any) -> Any:
    return _drop(guard, args[0], module.p, module.training, module.inplace) if len(args) == 1 else None


@interceptor
def _bert_output(guard: Guard, module: Any, args: Any, kwargs: Any) -> Any:
    """`LayerNorm(dropout(dense(h)) + x)`"""
    if len(args) != 2 or kwargs or not module.training:
        return None
    return module.LayerNorm(_drop_and_add(guard, module.dropout, module.dense(args[0]), args[1]))


@interceptor
def _mmcv_ffn(guard: Guard, module: Any, args: Any, kwargs: Any) -> Any:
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


def _adds_residual(module: Any, outputs: tuple[str, ...], check: Any) -> bool:
    make = Maker(torch.float32)
    with probe.isolated():
        values = {name: make(2, 3, 4) for name in (*outputs, "first", "second")}
        first, second = values.pop("first"), values.pop("second")
        traced = inspection.trace(module, values, first, second)
        return bool(traced and check(*traced, values, first, second))


def _is_sum(total: Any, a: Tensor, b: Tensor) -> bool:
    return not probe.disagreement([a + b], [total], 1e-6)


def _behaves_as_bert(result: Any, inputs: Any, outputs: Any, hidden: Tensor, residual: Tensor) -> bool:
    chained = (
        inputs["dense"] is hidden and inputs["dropout"] is outputs["dense"] and result is outputs["LayerNorm"]
    )
    return chained and _is_sum(inputs["LayerNorm"], outputs["dropout"], residual)


def _behaves_as_ffn(result: Any, inputs: Any, outputs: Any, x: Tensor, identity: Tensor) -> bool:
    return inputs["layers"] is x and _is_sum(result, outputs["layers"], identity)


def find(model: nn.Module, policy: Policy) -> Iterator[Site]:
    for module in model.modules():
        children = dict(module.named_children())
        if _is_dropout(module):
            yield Site(module, _layer, variant="dropout", expires=False)
        elif children.keys() == {"dense", "dropout", "LayerNorm"}:
            if _adds_residual(module, tuple(children), _behaves_as_bert):
                yield Site(module, _bert_output, variant="dropout")
        elif isinstance(layers := children.get("layers"), nn.Sequential) and hasattr(module, "add_identity"):
            plain = len(layers) and _is_dropout(layers[-1]) and type(layers).forward is nn.Sequential.forward
            if plain and _is_plain_ffn(module) and _adds_residual(module, ("layers",), _behaves_as_ffn):
                yield Site(module, _mmcv_ffn, variant="dropout")


def _functional(guard: Guard, original: Any, args: Any, kwargs: Any) -> Any:
    def bound(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> tuple[Any, ...]:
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
