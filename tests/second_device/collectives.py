"""Collectives on the device's tensors, which Gloo carries out on the host's views of them."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from .library import KIND, host_views, kernel

#: What `init_process_group` takes.
BACKEND = f"cpu:gloo,{KIND}:gloo"
#: The first argument of each of these holds the results.
_COLLECTIVES = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_")
_COLLECTIVES += ("allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_")


def _run(name, results, *arguments):
    with kernel(f"collective:{name}"):
        returned = getattr(torch.ops.c10d, name)(*host_views((results, *arguments)))
        has_results = isinstance(returned, tuple)
        dist.Work.unbox(returned[-1] if has_results else returned).wait()
    # DDP takes its gradients from the future, which must therefore hold the device's tensors.
    future = torch.futures.Future()
    future.set_result(results)
    work = _create_work_from_future(future).boxed()
    return (results, work) if has_results else work


def register():
    with warnings.catch_warnings():
        # torch warns that these replace its own kernels, which would hand the device's tensors to Gloo.
        warnings.simplefilter("ignore")
        for name in _COLLECTIVES:
            torch.library.impl(f"c10d::{name}", "PrivateUse1", functools.partial(_run, name))
