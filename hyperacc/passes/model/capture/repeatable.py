"""Tells whether a second run of a block would only repeat the first, so that one may be added or left out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from hyperacc.errors import summary
from hyperacc.guard import inspection
from hyperacc.passes.model import blocks
from hyperacc.passes.model.capture.graph import Effects, Graph, all_nodes, name_of, value_of
from hyperacc.runtime.imports import module_name

#: Where the functions live that a graph may call. `torch.compiler.allow_in_graph` lets in any others.
_LIBRARIES = ("torch", "_operator", "math", "builtins", "einops", "hyperacc")
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")


class NotRepeatable(Exception):
    """Its message follows the word "because"."""


def obstacle_in(block: nn.Module) -> str | None:
    """What rules the block out, whether or not it can be captured."""
    parts = list(block.modules())
    if not all(map(inspection.can_probe, parts)):
        return "it draws from a generator that is not torch's own"
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    # Ranks pick different blocks, so a collective in one would hang.
    for part in parts:
        is_collective = isinstance(part, nn.SyncBatchNorm) or blocks.is_wrapper(part)
        if is_collective or inspection.mentions(part, *_COLLECTIVES):
            return "it may run a collective"
    is_split = any(hasattr(parameter, "placements") for parameter in block.parameters())
    return "its parameters are split across ranks" if is_split else None


class Repeatable:
    """All that a run of one graph does. Raises `NotRepeatable` unless that is known."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        calls = [node for node in all_nodes(graph.module) if node.op.startswith("call_")]
        for node in calls:
            home = "torch" if node.op == "call_method" else module_name(node.target)
            is_opaque = "higher_order" in home and name_of(node) != "autograd_function_apply"
            if is_opaque or home.partition(".")[0] not in _LIBRARIES:
                raise NotRepeatable(f"the effects of {name_of(node)} are not known")
        try:
            effects = Effects(graph.module.forward, inputs)
        except Exception as error:  # such as `torch.func.grad`, which refuses to run under a checkpoint
            raise NotRepeatable(f"its graph cannot run twice ({summary(error)})") from None
        if effects.has_collective:
            raise NotRepeatable("it runs a collective")
        self.written, self.is_random = effects.written, effects.is_random
        # The second run may stop once it has made the last activation. But a graph has no `finally`, so
        # what a node without a value has begun, such as autocast, would then never be ended.
        self.may_stop_early = all(value_of(node) is not None for node in calls)
