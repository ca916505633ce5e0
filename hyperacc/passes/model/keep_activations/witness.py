"""Tells whether a recomputation has got the same inputs as its forward pass."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from hyperacc.compat.torch import subclass
from hyperacc.compat.torch.tensors import is_same_view, version_counter
from hyperacc.passes.model.deferred.snapshots import Keeper, copy_of, have_same_bytes, is_dense, shared_copy
from hyperacc.passes.model.deferred.tensor import Deferred

#: Up to this size, a weight that cannot be shared is copied.
_SMALL_BYTES = 1 << 16


def _identity(x: Tensor) -> tuple[object, Hashable]:
    """What owns the values, and which of them the tensor shows. FSDP refills a storage at a new address."""
    with subclass.as_base_class():
        view = x.dtype, x.shape, version_counter(x)
        if isinstance(x, Deferred):
            return x.family, (view, x.stride(), x.storage_offset())
        return (x.untyped_storage(), (view, x.stride(), x.storage_offset())) if is_dense(x) else (x, view)


class Witness:
    """A write through `.data` or NumPy shows only in the values, so on CPU those are compared.

    A device would have to be waited for. There, and for a large weight that cannot be shared, the
    tensor must be the same one, with the same version counter.
    """

    __slots__ = ("_copy", "_value", "_view", "copied")

    def __init__(self, x: Any, keeper: Keeper | None) -> None:
        """Without a `keeper`, no weight is shared."""
        self._value, self._view, self._copy = x, None, None
        #: Its copy, if that takes memory.
        self.copied: Tensor | None = None
        if not isinstance(x, Tensor):
            return
        if is_dense(x) and x.is_cpu:
            if x.nbytes <= _SMALL_BYTES:
                self._copy = self.copied = copy_of(x.detach())
            elif not isinstance(x, nn.Parameter):
                self._copy = self.copied = shared_copy(x)
            elif keeper and keeper.can_share(x):
                self._copy = keeper.share(x)
        self._value, self._view = _identity(x) if self._copy is None else (None, None)

    def holds_for(self, x: Any) -> bool:
        if self._copy is None and self._view is None:
            is_number = type(x) is type(self._value) and isinstance(x, int | float)
            return x is self._value or (is_number and x == self._value)
        if not isinstance(x, Tensor):
            return False
        if self._copy is not None:
            return is_dense(x) and (is_same_view(x, self._copy) or have_same_bytes(x, self._copy))
        owner, view = _identity(x)
        return owner is self._value and view == self._view
