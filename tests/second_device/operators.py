"""Gives the device ATen's operators. Most run the CPU's kernel, and those that differ on CUDA are here."""

import functools
import importlib
import re
from pathlib import Path

import torch

from . import attention, runtime
from .library import host_views, kernel, native

#: These change or compare a tensor's shape and storage, and read none of its values.
_METADATA = ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_METADATA += ("set_", "resize_", "is_set_to")
#: The C++ side has these, or torch's own code for any device does.
_SUPPLIED = ("empty.memory_format", "empty_strided", "_fused_sdp_choice", "is_pinned", "_pin_memory")
#: These are composites that would look for a backend's own convolution.
_CONVOLUTIONS = ("convolution", "convolution_backward")
_AUTOCAST_POLICIES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")


def _histc(values, bins=100, min=0, max=0):
    """CUDA's kernel takes integers too. Without a range, it has the host find one."""
    if min == max:
        min, max = torch.stack(values.aminmax()).tolist()
    counts = values.new_empty(bins)
    with kernel("histc"):
        host_views(counts).copy_(torch.histc(host_views(values).double(), bins, min, max))
    return counts


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    """CUDA has one kernel for bfloat16 on sm 9 and 10. Otherwise the host reads the offsets and loops."""
    is_one_kernel = left.dtype == torch.bfloat16 and runtime.CAPABILITY[0] in (9, 10)
    products = 1 if is_one_kernel or offs is None else len(offs.cpu())
    with kernel(*["grouped_mm"] * products):
        values = torch._grouped_mm(*host_views((left, right, offs, bias)), out_dtype)
        result = torch.empty_like(values, device=left.device)
        host_views(result).copy_(values)
    return result


_IN_PYTHON = {
    "histc": _histc,
    "_grouped_mm": _grouped_mm,
    "_flash_attention_forward": attention.varlen_forward,
    "_flash_attention_backward": attention.varlen_backward,
    "_scaled_dot_product_fused_attention_overrideable": attention.forward,
    "_scaled_dot_product_fused_attention_overrideable_backward": attention.backward,
}


def _has_cpu_or_batched_kernel(name):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}")
    # On CPU a `_foreach_` operator is a loop, which would count as a launch for each tensor.
    return has_kernel("CPU") or name.startswith("_foreach_") or name in _CONVOLUTIONS


def _autocast_list(policy):
    """The operators to which CUDA applies this policy, as torch's own header lists them."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    macro = header.partition(f"#define AT_FORALL_{policy}(_)")[2].partition("\n\n")[0]
    return [entry.replace(", ", ".") for entry in re.findall(r"_\(([\w, ]+)\)", macro)]


def register():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or name in _SUPPLIED:
            continue
        if name in _IN_PYTHON:
            torch.library.impl(qualified, "PrivateUse1", _IN_PYTHON[name])
        elif _has_cpu_or_batched_kernel(name):
            way = "metadata" if name.partition(".")[0] in _METADATA else "kernel"
            native().sim_implement(qualified.encode(), way.encode())
    for policy in _AUTOCAST_POLICIES:
        for name in _autocast_list(policy):
            native().sim_implement(f"aten::{name}".encode(), policy.encode())


@functools.cache
def serve_library(package):
    """Gives the device the operators of a package, such as torchvision, that have a kernel for the CPU."""
    importlib.import_module(package)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(f"{package}::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            native().sim_implement(name.encode(), b"kernel")
