"""What the replacements that call the attention kernel above autograd have in common."""

from collections.abc import Hashable

from torch import Tensor

from hyperacc.guard.replacement import Context, Replacement
from hyperacc.hardware.devices import CPU


class FlashReplacement(Replacement[Context, Tensor, Tensor, Tensor, Tensor | None]):
    """Its tensors are the queries, keys and values, and a mask that gets no gradient."""

    constant = (3,)

    def cache_key(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Hashable:
        return q.dtype, q.shape[3], q.shape[1] // k.shape[1], None if mask is None else mask.dtype

    def backend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
        return CPU

    def inputs_to_clone(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[int, ...]:
        return 0, 1, 2, 3  # the original keeps scaled or reshaped copies
