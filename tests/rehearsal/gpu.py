"""A GPU's decisions on CPU tensors, and a backend that counts the graphs that really run."""

import collections
import warnings

import torch
from torch._dynamo import lookup_backend, register_backend

from hyperacc.forward_context import context
from hyperacc.hardware import devices

#: Where there is a real GPU, the jobs run on that.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = "triton" if DEVICE == "cuda" else "cpu"


class Gpu(devices.Cpu):
    """It keeps the C++ kernels, because Triton's interpreter would take minutes."""

    is_host = False
    has_streams = True

    def against_compile(self):
        return None

    def has_grouped_gemm(self):
        return hasattr(torch.nn.functional, "grouped_mm")

    def upload(self, tensor):
        copy = tensor.clone()
        return lambda blocking: copy

    def warn_of_synchronisations(self, edits):
        def item(stock, tensor):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
            return stock(tensor)

        item.__code__ = item.__code__.replace(co_filename=torch.__file__)  # where the real one comes from
        edits.wrap(torch.Tensor, "item", item)
        return True


#: Runs of a graph, by whether gradients were on.
runs = collections.Counter()
#: For each graph, the operators of ours in it.
graphs = []
#: The backend behind it. "eager" saves most of the time that dynamic shapes take.
inner = "aot_eager"


@register_backend
def counting(graph, inputs):
    compiled = lookup_backend(inner)(graph, inputs)
    graphs.append({str(node.target) for node in graph.graph.nodes if "hyperacc" in str(node.target)})

    def run(*args):
        if not context.in_probe:  # as it is once for a graph that may draw random numbers
            runs["training" if torch.is_grad_enabled() else "validation"] += 1
        return compiled(*args)

    return run


#: The default set.
OPTIONS = {"all": "auto", "compile_backend": "counting", "strict": True}
