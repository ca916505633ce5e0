"""Finds SyncBatchNorm layers. The guard sees one rank's arithmetic, never a collective."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperacc import compat
from hyperacc.ops import probe
from hyperacc.ops.batchnorm import reference, training
from hyperacc.ops.batchnorm.layer import SyncBatchNorm, check_input, sharing_group
from hyperacc.ops.operator import REFERENCE, backend_for
from hyperacc.ops.replacement import Gate, Interceptor, Replacement, Site, leading_excerpt
from hyperacc.ops.sample import Maker

#: With fewer values in a channel, the input's gradient is mostly rounding error.
_FEWEST = 8


class _Local(Replacement):
    operator = "batch_norm"
    slowest = 0.95

    def original(self, owner: Any, *tensors: Any) -> Any:
        x, weight, bias = tensors
        return F.batch_norm(x, None, None, weight, bias, True, 0.0, owner.eps)

    def group(self, owner: Any) -> Any:
        return None

    def fused(self, owner: Any, *tensors: Any) -> Any:
        x, weight, bias = tensors
        if probe.is_running():
            return training.normalize(x, weight, bias, owner.eps, backend_for(*tensors))
        return training.step(owner, x, backend_for(*tensors), self.group(owner))

    def form(self, *tensors: Any) -> Hashable:
        # The kernels trust their sizes, so everything that `backend` checks is part of the form.
        x, *parameters = tensors
        described = tuple([None if p is None else (p.dtype, p.shape) for p in parameters])
        return x.dtype, x.shape[1], x.is_contiguous(), described, self.serves(x)

    def serves(self, x: Tensor) -> bool:
        """torch raises for a single value, and chooses its own layout for an input with gaps."""
        return x.numel() > x.shape[1] and x.is_contiguous(memory_format=reference.memory_format(x))

    def backend(self, *tensors: Any) -> str | None:
        x, *parameters = tensors
        fits = all(
            p is None or (p.shape == x.shape[1:2] and p.dtype in (x.dtype, torch.float32)) for p in parameters
        )
        backend = backend_for(*tensors)
        return backend if fits and x.is_floating_point() and self.serves(x) and backend != REFERENCE else None

    def excerpt(self, *tensors: Any) -> Any:
        x, *parameters = tensors
        if reference.values_per_channel(x) < _FEWEST:
            return Maker(x.dtype, x.device)(_FEWEST, *x.shape[1:]), *parameters
        rows = x.movedim(1, -1)
        part = rows[leading_excerpt(rows, elements=max(1 << 18, 4 * _FEWEST * x.shape[1]))].movedim(-1, 1)
        return reference.laid_out_like(x, part), *parameters

    def writable(self, *tensors: Any) -> tuple[int, ...]:
        return ()

    def check(self, owner: Any, *tensors: Any) -> tuple[Any, Any]:
        def exact(x: Tensor, *parameters: Any) -> Tensor:
            # In float64, because torch's float32 sums can be further off than the guard allows.
            return self.original(owner, *(t if t is None else t.double() for t in (x, *parameters))).to(
                x.dtype
            )

        return exact, super().check(owner, *tensors)[1]


class _Shared(_Local):
    #: What it saves is waiting, which one rank's timing cannot see.
    slowest = math.inf

    def __init__(self, count_reference: Callable[[], None]) -> None:
        #: Reports a call that no kernel served.
        self.count_reference = count_reference

    def original(self, owner: Any, *tensors: Any) -> Any:
        x, weight, bias = tensors
        if x.numel() == x.shape[1]:  # which torch refuses, although other ranks have more
            return reference.forward(x, weight, bias, owner.eps)
        return super().original(owner, *tensors)

    def group(self, owner: Any) -> Any:
        return sharing_group(owner)

    def serves(self, x: Tensor) -> bool:
        return True

    def expected(self, owner: Any, *tensors: Any) -> Any:
        return None


_LOCAL = _Local()


def _alone(gate: Gate, layer: Any, x: Any) -> Any:
    if not layer.training:
        gate.leave_alone("evaluation is left to torch")
        return None
    served = layer.eps > 0 and x.shape[1] == layer.num_features
    return gate(layer, x, layer.weight, layer.bias) if served else None


def _synchronized(gate: Gate, proceed: Callable[..., Tensor], layer: Any, /, input: Tensor) -> Tensor:
    check_input(layer, input)
    group, guarded = sharing_group(layer), input.numel() > 0
    if group is None:
        y = _alone(gate.of(_LOCAL), layer, input) if guarded else None
        return compat.BatchNormBase.forward(layer, input) if y is None else y
    if guarded:
        if (y := gate(layer, input, layer.weight, layer.bias)) is not None:
            return y
        if input.device.type != "cpu":
            return proceed(layer, input)
    gate.replacement.count_reference()
    return training.step(layer, input, REFERENCE, group)


def _traced(layer: Any, args: Any, kwargs: Any) -> Tensor:
    """torch's own layer cannot run on CPU, under the compiler either."""
    x, group = args[0] if args else kwargs["input"], sharing_group(layer)
    check_input(layer, x)
    return (
        compat.BatchNormBase.forward(layer, x) if group is None else training.step(layer, x, REFERENCE, group)
    )


def is_torchs(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm) and type(layer).forward is nn.SyncBatchNorm.forward


def find_synchronized(model: nn.Module, count_reference: Callable[[], None]) -> Iterator[Site]:
    shared = _Shared(count_reference)
    interceptor = Interceptor(_synchronized, traced=_traced)
    return (Site(layer, interceptor, shared, expires=False) for layer in model.modules() if is_torchs(layer))


def other_variants(model: nn.Module) -> list[str]:
    """The classes, such as mmcv's and mmdet3d's, that synchronise in their own way."""
    classes = {
        type(layer)
        for layer in model.modules()
        if isinstance(layer, nn.SyncBatchNorm)
        or re.search("sync.*(batchnorm|bn)", type(layer).__name__, re.I)
        if not is_torchs(layer) and not isinstance(layer, SyncBatchNorm)
    }
    return sorted(f"{cls.__module__.split('.')[0]}'s {cls.__name__}" for cls in classes)
