"""Keeps the values that a deferred computation will read, whatever the job does to its tensors meanwhile.

On CPU a weight is shared until one side writes to it. That write moves the writer to new memory, so it is
done only for a weight whose address nobody else is known to hold. Everything else is copied at once.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import tensors
from hyperacc.runtime.weak import WeakIdDict, WeakIdSet

Snapshot = Callable[[], Tensor]

#: Up to this size a copy costs less than sharing.
_SMALL_BYTES = 1 << 16

#: Many times faster on a mask than `torch.equal`.
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


#: For each large argument, such as a mask: its version, and the copy that the blocks share.
_copies: WeakIdDict[Tensor, tuple[int, weakref.ref[Tensor]]] = WeakIdDict()


def is_dense(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested


def copy_of(x: Tensor) -> Tensor:
    """Unlike `clone`, it keeps any strides, which a graph may rely on."""
    if x.is_contiguous() or not x.numel():
        return x.clone()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride())


def shared_copy(x: Tensor) -> Tensor:
    version, reference = _copies.get(x, (None, lambda: None))
    if (copy := reference()) is None or version != tensors.version_counter(x):
        copy = copy_of(x.detach())
        _copies[x] = tensors.version_counter(x), weakref.ref(copy)
    return copy


def have_same_bytes(x: Tensor, copy: Tensor) -> bool:
    if (x.dtype, x.shape, x.stride()) != (copy.dtype, copy.shape, copy.stride()):
        return False
    if not (x.is_cpu and x.is_contiguous()):
        return torch.equal(x, copy)
    return _memcmp(tensors.read_address(x), tensors.read_address(copy), x.nbytes) == 0


def _taken_apart(
    whole: dict[int, Tensor], joined: list[tuple[Tensor, list[int]]], shapes: list[torch.Size]
) -> list[Tensor]:
    found = dict(whole)
    for copy, group in joined:
        for i, part in zip(group, copy.split([shapes[i].numel() for i in group]), strict=True):
            found[i] = part.view(shapes[i]).clone()  # which is aligned, as the weight was
    return [found[i] for i in range(len(shapes))]


class Keeper:
    """For one model."""

    def __init__(self) -> None:
        #: For each weight, the snapshot that was last shared with it.
        self._shared: WeakIdDict[Tensor, weakref.ref[Tensor]] = WeakIdDict()
        self._copies: WeakIdSet[Tensor] = WeakIdSet()

    def copied_bytes(self) -> int:
        """What the copies of weights take that are still alive."""
        return sum(copy.nbytes for copy in self._copies)

    def _present_share(self, weight: Tensor) -> Tensor | None:
        reference = self._shared.get(weight)
        share = reference() if reference else None
        return share if share is not None and tensors.is_same_view(share, weight) else None

    def can_share(self, weight: Tensor) -> bool:
        if not weight.is_cpu or weight.nbytes <= _SMALL_BYTES or not tensors.can_put_off_copy(weight):
            return False
        return self._present_share(weight) is not None or not tensors.has_other_holders(weight)

    def weights(self, weights: Sequence[Tensor], may_share: bool) -> Callable[[], list[Tensor]]:
        """Those that must be copied are joined, so that a device launches one kernel for each dtype."""
        whole: dict[int, Tensor] = {}
        groups: dict[object, list[int]] = {}
        with torch.no_grad():
            for i, weight in enumerate(weights):
                if may_share and self.can_share(weight):
                    whole[i] = self.share(weight)
                elif weight.is_contiguous():
                    groups.setdefault((weight.dtype, weight.is_cpu), []).append(i)
                else:
                    whole[i] = copy_of(weight)
                    self._copies.add(whole[i])
            joined = [(tensors.joined_copy([weights[i] for i in group]), group) for group in groups.values()]
        for copy, _ in joined:
            self._copies.add(copy)
        return functools.partial(_taken_apart, whole, joined, [weight.shape for weight in weights])

    def share(self, weight: Tensor) -> Tensor:
        if (share := self._present_share(weight)) is None:
            share = tensors.put_off_copy(weight.detach())
            assert share is not None
            self._shared[weight] = weakref.ref(share)
        return share

    def clone(self, weight: Tensor, may_share: bool) -> Tensor:
        """A snapshot through which a gradient reaches the weight."""
        if not (may_share and self.can_share(weight)):
            return weight.clone()
        return linked(weight, self.share(weight))

    def before_update(self) -> None:
        """Moves the snapshots of trained weights to memory of their own, so that the weights stay put."""
        for weight in list(self._shared):
            if weight.requires_grad and (share := self._present_share(weight)) is not None:
                share.data_ptr()
                self._copies.add(share)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.pop().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


def linked(x: Tensor, snapshot: Tensor) -> Tensor:
    """The snapshot's values, whose gradient goes to the tensor that it was taken of."""
    result = _Link.apply(x, [snapshot])
    _bases[result] = snapshot
    return result


#: A `Keeper` follows a snapshot for as long as that tensor object is alive.
_bases: WeakIdDict[Tensor, Tensor] = WeakIdDict()
