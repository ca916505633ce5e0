"""Finds modules that compute `down(act(gate(x)) * up(x))`, whatever they and their children are called.

The projections are called as usual, so LoRA wrappers, quantisation and hooks on them still run.
"""

import functools
import inspect
import itertools
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn
from typing_extensions import Unpack

from hyperacc.guard import Guard, Policy, inspection, probe
from hyperacc.guard.replacement import SAMPLE_ELEMENTS, AnyReplacement, Replacement, Tensors, leading_rows
from hyperacc.guard.sites import Args, Fusion, Kwargs, Site, Unknown, interceptor
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.gated_mlp import gated, reference


@dataclass(frozen=True)
class Variant(Replacement[nn.Module, Unpack[tuple[Tensor, ...]]]):
    """Its tensors are the outputs of `projections`: two, or one that holds both halves."""

    operators = ("gated",)

    projections: tuple[str, ...]
    down: str
    gate_first: bool
    gelu: bool

    def answer(self, guard: Guard, module: nn.Module, args: Args, kwargs: Kwargs) -> Tensor | None:
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return None
        tensors = [getattr(module, name)(args[0]) for name in self.projections]
        product = guard.run(self, module, *tensors)
        return getattr(module, self.down)(self.original(module, *tensors) if product is None else product)

    def fuse_nodes(self, guard: Guard, nodes: list[fx.Node]) -> None:
        """In a captured graph, one node takes the place of the activation and the product."""
        function = nn.functional.gelu if self.gelu else nn.functional.silu
        variant: AnyReplacement = _InGraph(("gate", "up"), self.down, gate_first=True, gelu=self.gelu)

        def fused(gate: Tensor, up: Tensor) -> Tensor:
            product = guard.run(variant, None, gate, up)
            return reference(gate, up, self.gelu) if product is None else product

        for product in [node for node in nodes if node.target is operator.mul]:
            for activated, up in itertools.permutations(product.all_input_nodes, 2):
                is_activation = activated.target is inspect.unwrap(function) and len(activated.users) == 1
                if is_activation and activated.kwargs.get("approximate", "") == ("tanh" if self.gelu else ""):
                    product.target, product.args = fused, (activated.args[0], up)
                    return product.graph.erase_node(activated)

    def split(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        first, second = tensors if len(tensors) == 2 else tensors[0].chunk(2, -1)
        return (first, second) if self.gate_first else (second, first)

    def original(self, module: nn.Module, *tensors: Tensor) -> Tensor:
        answers = {name: lambda _, t=t: t for name, t in zip(self.projections, tensors, strict=True)}
        stubbed = inspection.with_stubs(module, {**answers, self.down: lambda product: product})
        return stubbed.forward(tensors[0])

    def fused(self, module: nn.Module, *tensors: Tensor) -> Tensor:
        return gated(*self.split(*tensors), self.gelu)

    def cache_key(self, *tensors: Tensor) -> Hashable:
        return super().cache_key(*tensors), tensors[0].shape == tensors[-1].shape

    def backend(self, *tensors: Tensor) -> str | None:
        gate, up = self.split(*tensors)
        return super().backend(*tensors) if gate.shape == up.shape else None

    def sample(self, *tensors: Tensor) -> Tensors:
        return leading_rows(tensors, SAMPLE_ELEMENTS)

    def timing_sample(self, elements: int, *tensors: Tensor) -> Tensors:
        return leading_rows(tensors, elements)


class _InGraph(Variant):
    """The graph has shown what the original computes, so no module is needed."""

    def original(self, module: nn.Module, *tensors: Tensor) -> Tensor:
        return reference(*self.split(*tensors), self.gelu)


class Widths(NamedTuple):
    inputs: int
    outputs: int


def _projections(module: nn.Module) -> dict[str, Widths]:
    """The children that have state, if all of those look like Linear layers."""
    layers = {}
    for name, child in module.named_children():
        if not inspection.is_stateless(child):
            inputs, outputs = getattr(child, "in_features", None), getattr(child, "out_features", None)
            if not (isinstance(inputs, int) and isinstance(outputs, int)):
                return {}
            layers[name] = Widths(inputs, outputs)
    return layers


def find(model: nn.Module, policy: Policy) -> Iterator[Site | Unknown]:
    for module in model.modules():
        layers = _projections(module)
        if (
            not _is_gated_shape(layers)
            or isinstance(module, nn.Sequential)
            or not inspection.takes_one_input(module)
        ):
            continue
        if next(module.parameters(recurse=False), None) is None and (variant := _identify(module, layers)):
            yield Site(module, interceptor(variant.answer), in_graph=variant.fuse_nodes)
        elif len(set(layers.values())) > 1:  # three equal layers are attention's, as a rule
            yield Unknown(type(module).__name__)


def _is_gated_shape(layers: dict[str, Widths]) -> bool:
    if len(layers) not in (2, 3):
        return False
    for down, *projections in itertools.permutations(layers.values()):
        if len(set(projections)) == 1 and projections[0].outputs * len(projections) == 2 * down.inputs:
            return True
    return False


def _identify(module: nn.Module, layers: dict[str, Widths]) -> Variant | None:
    make = Maker(torch.float32)
    if not all(inspection.can_bypass(child) for name, child in module.named_children() if name not in layers):
        return None
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        # Values far from zero show any clamp.
        sizes = torch.tensor([[1.0], [3.0], [1e3]], device="cpu")
        outputs = {name: make(2, 3, width, grad=False) * sizes for name, (_, width) in layers.items()}
        x = make(2, 3, 8)
        for training in (True, False):
            if not (traced := inspection.trace(module, outputs, x, training=training)):
                return None
            result, inputs = traced
            *projections, down = inputs
            if result is not outputs[down] or any(inputs[name] is not x for name in projections):
                return None
            variants = [
                Variant(tuple(projections), down, gate_first, gelu)
                for gate_first, gelu in itertools.product((True, False), repeat=2)
            ]
            tensors = [outputs[name] for name in projections]
            matching = [v for v in variants if _agrees(inputs[down], v, tensors)]
            if not matching:
                return None
        leaves, variant = probe.leaves(tensors), matching[0]
        try:
            expected = probe.evaluate(functools.partial(variant.original, module), leaves)
        except RuntimeError:  # an in-place activation
            return None
        actual = probe.evaluate(lambda *t: reference(*variant.split(*t), variant.gelu), leaves)
        return None if probe.disagreement(expected, actual, 1e-4) else variant


def _agrees(product: object, variant: Variant, tensors: list[Tensor]) -> bool:
    gate, up = variant.split(*tensors)
    if not isinstance(product, Tensor) or not product.shape == gate.shape == up.shape:
        return False
    expected = reference(gate, up, variant.gelu)
    return not probe.disagreement(expected.unbind(1), product.unbind(1), 1e-5)


FUSION = Fusion("gated MLP made of Linear layers (stacked ones are left to `experts`)", find)
