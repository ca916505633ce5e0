"""The chunked loop, which on a GPU calls the Triton kernels of cross-entropy."""

from hyperacc.ops.transformer.linear_cross_entropy import backward, forward

__all__ = ["backward", "forward"]
