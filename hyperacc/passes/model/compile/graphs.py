"""What a captured graph shows before it is compiled."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from hyperacc.hardware.devices import adapter


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_differentiable(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value := _value(node), Tensor) and value.requires_grad


def _ancestors(node: Node) -> set[Node]:
    """Those that a gradient can reach from it."""
    found: set[Node] = set()
    waiting = [node]
    while waiting:
        for before in waiting.pop().all_input_nodes:
            if before not in found and (_is_differentiable(before) or not isinstance(_value(before), Tensor)):
                found.add(before)
                waiting.append(before)
    return found


def _viewed(node: Node) -> Node:
    """The node of which this one is a view, or itself."""
    while node.all_input_nodes:
        before = node.all_input_nodes[0]
        own, other = _value(node), _value(before)
        if type(own) is not type(other) or own.layout is not torch.strided:
            break
        if own.untyped_storage() is not other.untyped_storage():
            break
        node = before
    return node


def _fills_empty_cache(node: Node) -> bool:
    first = node.args[0][0] if node.target is torch.cat and isinstance(node.args[0], Sequence) else None
    return isinstance(first, Node) and _value(first).dim() == 1 and _value(first).shape == (0,)


class Outputs:
    """How the outputs that have a gradient depend on each other, by their positions."""

    def __init__(self, graph: GraphModule) -> None:
        (returned,) = (node.args[0] for node in graph.graph.nodes if node.op == "output")
        nodes = {i: node for i, node in enumerate(returned) if _is_differentiable(node)}  # type: ignore[arg-type]
        viewed = {i: _viewed(node) for i, node in nodes.items()}
        behind = {i: _ancestors(node) for i, node in viewed.items()}
        #: For each, those whose backward passes through all of its own.
        self.covered_by = {
            i: {j for j in nodes if viewed[i] in behind[j] or viewed[i] is viewed[j]} for i in nodes
        }
        #: One is computed from another. A hook on that one, or `autograd.grad`, would miss this path.
        self.are_chained = any(
            node in behind[j] for node in nodes.values() if not _fills_empty_cache(node) for j in nodes
        )


def statistics_inputs(graph: GraphModule) -> set[int]:
    """The positions of the inputs that are only written to: running statistics in training, and counters."""

    def only_writes(user: Node, node: Node) -> bool:
        if _name(user) == "batch_norm":
            training = user.args[5] if len(user.args) > 5 else user.kwargs.get("training")
            return (
                training is True and user.target is torch.nn.functional.batch_norm and node in user.args[1:3]
            )
        return _name(user) == "add_" and user.args[0] is node and not user.users

    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    return {
        i for i, node in enumerate(inputs) if node.users and all(only_writes(u, node) for u in node.users)
    }


def _all_nodes(graph: GraphModule) -> list[Node]:
    """Its own, and those of the graphs nested in it."""
    bodies = [body for body in graph.modules() if isinstance(body, GraphModule)]
    return [node for body in bodies for node in body.graph.nodes]


def has_checkpoint(graph: GraphModule) -> bool:
    """A captured checkpoint updates buffers once, not twice, and its eager form redraws dropout's masks."""
    return any(node.op == "call_function" and "checkpoint" in _name(node) for node in _all_nodes(graph))


def own_operators(graph: GraphModule) -> set[str]:
    targets = (node.target for node in _all_nodes(graph))
    return {str(t).split(".")[1] for t in targets if getattr(t, "namespace", None) == "hyperacc"}


def fingerprint(graph: GraphModule, inputs: Sequence[object]) -> Hashable | None:
    """Equal for graphs that one compilation can serve. None where it would add guards or hold constants."""
    nodes = list(graph.graph.nodes)
    if any(node.op in ("get_attr", "call_module") for node in nodes):
        return None
    if not all(type(t) in (Tensor, torch.nn.Parameter) for t in inputs):
        return None
    if any(isinstance(_value(node), torch.SymInt | torch.SymFloat | torch.SymBool) for node in nodes):
        return None  # such as a dropout rate that differs between blocks
    position = {node: index for index, node in enumerate(nodes)}

    def plain(argument: Any) -> Any:
        return map_aggregate(argument, lambda a: f"%{position[a]}" if isinstance(a, Node) else a)

    steps = [(n.target, repr(plain((n.args, n.kwargs)))) for n in nodes if n.op != "placeholder"]
    tensors = [_value(node) for node in nodes if node.op == "placeholder"]
    if not all(type(size) is int for t in tensors for size in (*t.shape, *t.stride())):
        return None
    layouts = [(t.dtype, t.device, t.shape, t.stride(), t.storage_offset(), t.requires_grad) for t in tensors]
    rounding = {adapter(t.device).rounds_products() for t in tensors}
    return tuple(steps), tuple(layouts), any(rounding), torch.are_deterministic_algorithms_enabled()
