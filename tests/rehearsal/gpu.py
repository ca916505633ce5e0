"""A GPU's decisions on CPU tensors, and a backend that counts the graphs that really run."""

import collections

import torch
from torch._dynamo import lookup_backend, register_backend

from hyperacc.hardware import devices

#: Where there is a real GPU, the jobs run on that.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = "triton" if DEVICE == "cuda" else "cpu"


class Gpu(devices.Cpu):
    """It keeps the C++ kernels, because Triton's interpreter would take minutes."""

    is_host = False

    def against_compile(self):
        return None


def pretend(set_item=dict.__setitem__):
    if DEVICE == "cpu":
        set_item(devices.ADAPTERS, "cpu", Gpu)


#: Runs of a graph, by whether gradients were on.
runs = collections.Counter()
#: For each graph, the operators of ours in it.
graphs = []


@register_backend
def counting(graph, inputs):
    compiled = lookup_backend("aot_eager")(graph, inputs)
    graphs.append({str(node.target) for node in graph.graph.nodes if "hyperacc" in str(node.target)})

    def run(*args):
        runs["training" if torch.is_grad_enabled() else "validation"] += 1
        return compiled(*args)

    return run


#: The default set. Timings are left out, so that what runs does not depend on this host.
OPTIONS = {"all": "auto", "compile_backend": "counting", "strict": True}
