"""oneDNN's operators, which torch registers under private names."""

from __future__ import annotations

from collections.abc import Callable

import torch


def onednn_linear() -> Callable[..., torch.Tensor] | None:
    """`F.linear` through oneDNN, without autograd, or None where torch lacks it."""
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return None
    linear = torch.ops.mkldnn._linear_pointwise.default
    # It ignores the stride of the bias.
    return lambda x, w, bias=None: linear(x, w, None if bias is None else bias.contiguous(), "none", [], "")


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """True if this CPU has matrix instructions for the dtype."""
    name = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(
        dtype
    )
    return name is None or (hasattr(torch.ops.mkldnn, name) and getattr(torch.ops.mkldnn, name)())
