"""A captured graph, and what can be told about it without running it on data."""

from __future__ import annotations

import builtins
import dis
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from hyperacc.compat.torch import aot, compiler, modes, subclass
from hyperacc.compat.torch.state import ComputeState
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.guard import probe
from hyperacc.guard.effects import written_storages
from hyperacc.hardware.devices import adapter

#: Takes a graph's flat inputs, weights included, and returns its outputs.
Run = Callable[..., Any]


#: Their `autograd.Function`s read nothing that a job sets, and nor does code that names only these globals.
_KERNEL_LIBRARIES = (
    "torch",
    "hyperacc",
    "transformers",
    "timm",
    "bitsandbytes",
    "flash_attn",
    "liger_kernel",
)
_FIXED_NAMES = {"torch", "F", "math", *vars(builtins)}


@dataclass(eq=False)
class Graph:
    module: GraphModule
    #: The backend's form of it.
    run: Run
    #: False where no pass has compiled it, so that `run` is the graph itself.
    is_compiled: bool


def value_of(node: Node) -> Any:
    """A tensor without data, or whatever else the node gave while it was traced."""
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def returned(graph: torch.fx.Graph) -> Any:
    return next(iter(reversed(graph.nodes))).args[0]


def all_nodes(graph: GraphModule) -> list[Node]:
    """Its own, and those of the graphs nested in it."""
    bodies = [body for body in graph.modules() if isinstance(body, GraphModule)]
    return [node for body in bodies for node in body.graph.nodes]


def has_checkpoint(graph: GraphModule) -> bool:
    return any(node.op == "call_function" and "checkpoint" in name_of(node) for node in all_nodes(graph))


def has_python_in_backward(graph: GraphModule) -> bool:
    """True if the job's backward pass may read Python values, as a hook or an `autograd.Function` can.

    Dynamo fixes those at what they are during the forward pass, but a job may set a scale only afterwards.
    """
    if compiler.has_traced_hook() or any(name_of(node) == "register_hook" for node in all_nodes(graph)):
        return True
    for code in compiler.traced_code():
        module = inspect.getmodule(code) if code.co_name == "backward" else torch
        if getattr(module, "__name__", "").partition(".")[0] not in _KERNEL_LIBRARIES:
            names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
            if code.co_freevars or not names <= _FIXED_NAMES:
                return True
    return False


def reads_grad_mode() -> bool:
    """Inside a backend: True if the traced code may compute something else without gradients."""
    for code in compiler.traced_code():
        if not {"is_grad_enabled", "requires_grad", "grad_fn"}.isdisjoint(code.co_names):
            home = getattr(inspect.getmodule(code), "__name__", "")
            if not home.startswith(("torch.", "hyperacc.", "transformers.modeling_layers")):
                return True
    return False


def fingerprint(graph: GraphModule, inputs: Sequence[object]) -> Hashable | None:
    """Equal for graphs that one compilation can serve. None where it would add guards or hold constants."""
    nodes = list(graph.graph.nodes)
    if any(node.op in ("get_attr", "call_module") for node in nodes):
        return None
    if not all(type(t) in (Tensor, torch.nn.Parameter) for t in inputs):
        return None
    if any(isinstance(value_of(node), compiler.SYMBOLIC) for node in nodes):
        return None  # such as a dropout rate that differs between blocks
    position = {node: index for index, node in enumerate(nodes)}

    def plain(argument: Any) -> Any:
        return map_aggregate(argument, lambda a: f"%{position[a]}" if isinstance(a, Node) else a)

    steps = [(n.target, repr(plain((n.args, n.kwargs)))) for n in nodes if n.op != "placeholder"]
    tensors = [value_of(node) for node in nodes if node.op == "placeholder"]
    if not all(type(size) is int for t in tensors for size in (*t.shape, *t.stride())):
        return None
    layouts = [(t.dtype, t.device, t.shape, t.stride(), t.storage_offset(), t.requires_grad) for t in tensors]
    rounding = {adapter(t.device).rounds_products() for t in tensors}
    state = torch.is_grad_enabled(), any(rounding), ComputeState.now(t.device for t in tensors)
    return tuple(steps), tuple(layouts), state


class Effects(modes.OwnDispatchMode):
    """What a run does besides giving its outputs, as a run on tensors without data shows."""

    supports_higher_order_operators = True

    def __init__(self, graph: Run, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.is_random = self.has_collective = False
        self._written: list[torch.UntypedStorage] = []
        with probe.isolated(), aot.without_data(inputs) as stand_ins:
            storages = {i: x.untyped_storage() for i, x in enumerate(stand_ins) if _has_storage(x)}
            versions = {i: version_counter(stand_ins[i]) for i in storages}
            with self:
                graph(*stand_ins)
        #: The positions of the inputs that it writes to, also through a view or through `.data`.
        self.written = {i for i, storage in storages.items() if storage in self._written}
        #: Those of them that autograd does not know to be written, as after a write through `.data`.
        self.written_unseen = {i for i in self.written if version_counter(stand_ins[i]) == versions[i]}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_collective |= "c10d" in op.namespace
        if hasattr(op, "tags"):  # a higher-order operator has neither tags nor a schema
            if torch.Tag.nondeterministic_seeded in op.tags:  # which attention has even without dropout
                self.is_random |= subclass.argument(op, "dropout_p", args, kwargs or {}) != 0
            self._written += written_storages(op, args, kwargs or {})
        return op(*args, **kwargs or {})


def _has_storage(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided
