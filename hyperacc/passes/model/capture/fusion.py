"""Puts our fused operators into a graph that no compiler will take.

Dynamo traces the model's own code, so that its guards cover all that this reads. Where an eager call would
have been replaced, two marker nodes enclose what was traced. Afterwards those nodes move into a small graph
of their own, and one node takes their place. That node asks the guard, as an eager call does, and runs the
small graph if the guard keeps the original. So none of the user's Python computes in either case.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from hyperacc.compat.torch import compiler
from hyperacc.compat.torch.modules import buffers_of, parameters_of, weight_names
from hyperacc.forward_context import context, needs_original_ops
from hyperacc.guard import inspection
from hyperacc.passes.model.capture.graph import value_of
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported
from hyperacc.runtime.interception import Around
from hyperacc.runtime.weak import WeakIdDict


class Marked(NamedTuple):
    """The nodes of one call of a module or function, and which nodes its arguments and its result are."""

    nodes: list[fx.Node]
    args: Any
    kwargs: Any
    #: The module's own parameters and buffers, by name.
    weights: Any
    result: Any


#: For each module or patched function that has a replacement: `rewrite(owner, marked)` edits the graph.
_rewriters: WeakIdDict[object, Callable[[Any, Marked], None]] = WeakIdDict()


def register(owner: object, rewrite: Callable[[Any, Marked], None], edits: Edits) -> None:
    _rewriters[owner] = rewrite
    edits.on_undo_with(owner, lambda alive: _rewriters.pop(alive, None))


def _begin() -> None:
    """Marks a graph."""


def _end(args: object, kwargs: object, weights: object, result: object) -> None:
    """Marks a graph, and refers to the nodes that its arguments are."""


def is_marker(node: fx.Node) -> bool:
    return node.target is _begin or node.target is _end


def _is_marking() -> bool:
    return context.capture is not None and context.capture.method.marks_fusions


def _introduce_to_dynamo(_: object) -> None:
    torch.compiler.allow_in_graph([_begin, _end])  # type: ignore[no-untyped-call]
    torch.compiler.assume_constant_result(_is_marking)


when_imported(compiler.COMPILER, _introduce_to_dynamo)


def _fits_in_graph(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(_fits_in_graph(item) for item in value)
    return value is None or isinstance(value, (Tensor, int, float, str))


def marked_call(owner: object, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Dynamo traces this in place of a replaced call. `owner` is the call's key for `register`."""
    if not (_is_marking() and _fits_in_graph((*args, *kwargs.values()))):
        return original(*args, **kwargs)
    _begin()
    result = original(*args, **kwargs)
    names = weight_names(owner) if isinstance(owner, nn.Module) else ()
    _end(
        args,
        kwargs,
        {name: getattr(owner, name) for name in names},
        result if _fits_in_graph(result) else None,
    )
    compiler.comptime(_note_owner)
    return result


def _note_owner(tracer: Any) -> None:
    """Runs while Dynamo traces. An argument of `_end` would be guarded, and give each block its own graph."""
    node = next(iter(reversed(tracer.graph().nodes)))
    if node.target is _end and (owner := compiler.traced_object(tracer, "owner")) is not None:
        node.meta["owner"] = weakref.ref(owner)


def insert_fused_operators(traced: fx.GraphModule) -> None:
    """Removes the markers, and lets each marked call's feature rewrite its nodes."""
    unfinished: list[list[fx.Node]] = []
    calls = []
    for node in list(traced.graph.nodes):
        if node.target is _begin:
            unfinished.append([])
        elif node.target is _end:
            calls.append((node.meta.get("owner", lambda: None)(), Marked(unfinished.pop(), *node.args)))
        else:
            for nodes in unfinished if node.op != "placeholder" else ():
                nodes.append(node)
            continue
        traced.graph.erase_node(node)
    # Going backwards, a call comes before those within it, and before those whose results it takes.
    for owner, marked in reversed(calls):
        if owner in _rewriters and marked.nodes and set(marked.nodes) <= set(traced.graph.nodes):
            _rewriters[owner](owner, marked)


def replace_module_call(marked: Marked, module: nn.Module, around: Around) -> None:
    """Equal modules share the graph, each with its own weights.

    Dynamo's guards show that they all compute what this one does now, so a twin of it stands for them.
    """
    if any(next(child.parameters(), None) is not None for child in module.children()):
        return  # the replacement would call those children
    twin = inspection.copy_with_children(module)
    for table in (vars(twin), parameters_of(twin), buffers_of(twin)):
        table.update(dict.fromkeys(table.keys() & marked.weights))  # or the graph would keep them alive

    def answer(args: Any, kwargs: Any, weights: Any) -> Any:
        # Where the replacement passes the call on, nothing answers, and so the original nodes run.
        return around(lambda *_, **__: None, inspection.shallow_copy(twin, **weights), *args, **kwargs)

    replace(marked, answer)


def replace(marked: Marked, answer: Callable[[Any, Any, Any], Any]) -> None:
    """Puts `answer(args, kwargs, weights)` in the nodes' place. Where it gives None, they run after all."""
    graph, inside = marked.nodes[0].graph, set(marked.nodes)
    results = marked.result if isinstance(marked.result, tuple) else (marked.result,)
    escaping = {node for node in inside if not inside.issuperset(node.users)}
    if not escaping or not escaping <= set(results) <= inside | {None}:
        return
    inputs = list(dict.fromkeys(n for node in marked.nodes for n in node.all_input_nodes if n not in inside))
    if not _are_handed_over(inputs, marked):
        return
    original = _extracted(marked, inputs)

    def fused(args: Any, kwargs: Any, weights: Any, values: Any) -> Any:
        result = None if needs_original_ops() else answer(args, kwargs, weights)
        return original(*values) if result is None else result

    with graph.inserting_before(marked.nodes[-1].next):
        call = graph.call_function(fused, (marked.args, marked.kwargs, marked.weights, tuple(inputs)))
        for index, result in enumerate(results):
            if result in escaping:
                new = (
                    call if result is marked.result else graph.call_function(operator.getitem, (call, index))
                )
                new.meta.update(result.meta)
                result.replace_all_uses_with(new)
    call.meta.setdefault("example_value", results)
    for node in reversed(marked.nodes):
        graph.erase_node(node)


def _are_handed_over(inputs: list[fx.Node], marked: Marked) -> bool:
    """True if the nodes read nothing but the call's arguments, its weights and their sizes.

    Dynamo stops guarding on a number that varies, such as an epsilon, and makes it an input of the graph.
    A replacement would go on using the value that it had while tracing.
    """
    given: list[fx.Node] = []
    fx.map_arg((marked.args, marked.kwargs, marked.weights), given.append)
    sizes = {str(size) for node in given for size in getattr(value_of(node), "shape", ())}
    return all(
        n in given or (isinstance(value_of(n), torch.SymInt) and str(value_of(n)) in sizes) for n in inputs
    )


def _extracted(marked: Marked, inputs: list[fx.Node]) -> Callable[..., Any]:
    """A function of the inputs that runs a copy of the nodes."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in marked.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(marked.result, copies.__getitem__))
    return fx.GraphModule(marked.nodes[0].graph.owning_module or nn.Module(), graph).forward
