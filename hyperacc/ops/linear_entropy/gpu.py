"""The chunked loop with this backend's cross-entropy kernels."""

import functools

from hyperacc.ops.entropy import gpu as kernels
from hyperacc.ops.linear_entropy import chunks

forward = functools.partial(chunks.forward, kernels)
backward = functools.partial(chunks.backward, kernels)
