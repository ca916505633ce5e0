"""What a captured graph's outputs and inputs mean for a backward pass that is compiled as one piece."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from hyperacc.passes.model.capture.graph import name_of, returned, value_of


def _is_differentiable(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value := value_of(node), Tensor) and value.requires_grad


def ancestors(node: Node) -> set[Node]:
    """Those that a gradient can reach from it."""
    found: set[Node] = set()
    waiting = [node]
    while waiting:
        for before in waiting.pop().all_input_nodes:
            if before not in found and (
                _is_differentiable(before) or not isinstance(value_of(before), Tensor)
            ):
                found.add(before)
                waiting.append(before)
    return found


def _viewed(node: Node) -> Node:
    """The node of which this one is a view, or itself."""
    while node.all_input_nodes:
        before = node.all_input_nodes[0]
        own, other = value_of(node), value_of(before)
        if type(own) is not type(other) or own.layout is not torch.strided:
            break
        if own.untyped_storage() is not other.untyped_storage():
            break
        node = before
    return node


def _fills_empty_cache(node: Node) -> bool:
    first = node.args[0][0] if node.target is torch.cat and isinstance(node.args[0], Sequence) else None
    return isinstance(first, Node) and value_of(first).dim() == 1 and value_of(first).shape == (0,)


class Outputs:
    """How the outputs that have a gradient depend on each other, by their positions."""

    def __init__(self, graph: GraphModule) -> None:
        nodes = {i: node for i, node in enumerate(returned(graph.graph)) if _is_differentiable(node)}
        viewed = {i: _viewed(node) for i, node in nodes.items()}
        behind = {i: ancestors(node) for i, node in viewed.items()}
        #: For each, those whose backward passes through all of its own.
        self.covered_by = {
            i: {j for j in nodes if viewed[i] in behind[j] or viewed[i] is viewed[j]} for i in nodes
        }
        #: Those from which another is computed. A hook on one, or `autograd.grad`, would miss that path.
        self.chained = {
            i
            for i, node in nodes.items()
            if not _fills_empty_cache(node) and any(node in behind[j] for j in nodes)
        }


def statistics_inputs(graph: GraphModule) -> set[int]:
    """The positions of the inputs that are only written to: running statistics in training, and counters."""

    def only_writes(user: Node, node: Node) -> bool:
        if name_of(user) == "batch_norm":
            training = user.args[5] if len(user.args) > 5 else user.kwargs.get("training")
            return (
                training is True and user.target is torch.nn.functional.batch_norm and node in user.args[1:3]
            )
        return name_of(user) == "add_" and user.args[0] is node and not user.users

    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    return {
        i for i, node in enumerate(inputs) if node.users and all(only_writes(u, node) for u in node.users)
    }
