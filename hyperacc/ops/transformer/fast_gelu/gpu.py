"""The gated kernel without its second input."""

from hyperacc.ops.transformer.gated_mlp.gpu import backward, forward

__all__ = ["backward", "forward"]
