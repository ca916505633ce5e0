"""The chunked loop around the Triton kernels of cross-entropy."""

from hyperacc.ops.core.operator import Kernels
from hyperacc.ops.transformer.cross_entropy import gpu
from hyperacc.ops.transformer.linear_cross_entropy import around

_kernels = around(Kernels(gpu.forward, gpu.backward))
forward, backward = _kernels.forward, _kernels.backward
