"""The device on which the jobs run, and a backend that counts the graphs that really run."""

import collections
import contextlib
import linecache
import warnings
from pathlib import Path

import pytest
import torch
from torch._dynamo import lookup_backend, register_backend

import hyperacc
from hyperacc.forward_context import context
from tests import second_device

#: Where there is a real GPU, the jobs run on that, and otherwise on the simulated one.
IS_REAL = torch.cuda.is_available()
DEVICE = "cuda" if IS_REAL else second_device.KIND
#: The only line of ours at which the default set waits in a dense language model's step.
COUNTING_LABELS = "labelled.py", "rows = has_label.nonzero().flatten()"
#: The mark of a test that uses `DEVICE`.
on_device = pytest.mark.usefixtures("fresh_compiler") if IS_REAL else pytest.mark.second_device


def trainer_settings(precision=None):
    # The ranks of a plain loop import this module too, and Lightning would add seconds to their start.
    from tests.second_device import frameworks

    if IS_REAL:
        return {"accelerator": DEVICE, "devices": 1, "precision": precision}
    return frameworks.trainer_settings(precision)


def in_hyperacc(places):
    """The file's name and the line's code, for each pair of a file and a line that lies in the package."""
    package = f"{Path(hyperacc.__file__).parent}/"
    ours = [(file, int(line)) for file, line in places if file.startswith(package)]
    return [(Path(file).name, linecache.getline(file, line).strip()) for file, line in ours]


@contextlib.contextmanager
def own_waits():
    """Once the block has ended, the list has the lines of hyperacc that the debug mode found waiting."""
    found, runtime = [], getattr(torch, DEVICE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runtime.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            runtime.set_sync_debug_mode("default")
    found += in_hyperacc((w.filename, w.lineno) for w in caught if "synchronizing" in str(w.message))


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
