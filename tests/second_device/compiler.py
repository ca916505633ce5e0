"""A compiler backend that runs AOTAutograd's graphs, and estimates the launches of Inductor's code."""

import re

import torch

from .library import KIND, kernel

#: Inductor leaves these to a library's kernel, and fuses the other operators around them.
_LIBRARY_CALL = re.compile(r"mm\b|convolution|attention|embedding_dense|sort|cumsum|^hyperacc\.")


def _is_library_call(node):
    return isinstance(node.target, torch._ops.OpOverload) and bool(_LIBRARY_CALL.search(str(node.target)))


def _moves_no_data(node):
    return node.target.is_view or node.target is torch.ops.aten._unsafe_view.default


def launches_of(graph):
    """One for each library call, and one for each connected group of other operators between such calls."""
    library_calls = 0
    #: For each node, the most library calls on any path to it. Only nodes of one stage can be fused.
    stage = {}
    #: Each fusible node points towards the one that stands for its group.
    parent = {}

    def group_of(node):
        while parent[node] is not node:
            node = parent[node]
        return node

    for node in graph.nodes:
        stage[node] = max((stage[source] for source in node.all_input_nodes), default=0)
        if _is_library_call(node):
            library_calls += 1
            stage[node] += 1
        elif isinstance(node.target, torch._ops.OpOverload) and isinstance(
            node.meta.get("val"), torch.Tensor | tuple
        ):
            parent[node] = node
            for source in node.all_input_nodes:
                if source in parent and stage[source] == stage[node]:
                    parent[group_of(source)] = node
    groups = {group_of(node) for node in parent if not _moves_no_data(node)}
    return ["compiled:library"] * library_calls + ["compiled:fused"] * len(groups)


def _compile(module, example_inputs):
    launches = launches_of(module.graph)

    def run(arguments):
        with kernel(*launches):
            return module.forward(*arguments)

    run._boxed_call = True
    return run


def register():
    # The compiler takes seconds to import, which a process that only collects tests need not spend.
    from functorch.compile import min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    backend = aot_autograd(fw_compiler=_compile, partition_fn=min_cut_rematerialization_partition)
    torch._dynamo.register_backend(lambda module, inputs: backend(module, inputs), name=KIND)
