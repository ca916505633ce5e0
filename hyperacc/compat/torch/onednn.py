"""oneDNN's operators, which torch registers under private names."""

from collections.abc import Callable

import torch

from hyperacc.compat import Private

_LINEAR = Private("torch", "ops.mkldnn._linear_pointwise")
_SUPPORT = {
    torch.bfloat16: Private("torch", "ops.mkldnn._is_mkldnn_bf16_supported"),
    torch.float16: Private("torch", "ops.mkldnn._is_mkldnn_fp16_supported"),
}


def onednn_linear() -> Callable[..., torch.Tensor] | None:
    """`F.linear` through oneDNN, without autograd, or None where torch lacks it."""
    if not torch.backends.mkldnn.is_available() or not _LINEAR.exists:
        return None
    linear = _LINEAR.get().default
    # It ignores the stride of the bias.
    return lambda x, w, bias=None: linear(x, w, None if bias is None else bias.contiguous(), "none", [], "")


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """True if this CPU has matrix instructions for the dtype."""
    return dtype not in _SUPPORT or _SUPPORT[dtype].of(torch.ops.mkldnn, bool)()
