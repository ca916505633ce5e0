"""The chunked loop with this backend's cross-entropy kernels."""

import functools

from hyperacc.ops.transformer.cross_entropy import cpu as kernels
from hyperacc.ops.transformer.linear_cross_entropy import chunks

forward = functools.partial(chunks.forward, kernels)
backward = functools.partial(chunks.backward, kernels)
