"""Finds SyncBatchNorm layers. The guard sees one rank's arithmetic, never a collective."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from hyperacc.compat.torch.modules import BatchNormBase, wrap_sync_batchnorm_check
from hyperacc.forward_context import context
from hyperacc.guard import Guard, Policy
from hyperacc.guard.replacement import Pair, Replacement, Tensors, leading_index
from hyperacc.guard.sites import Args, Fusion, Interceptor, Kwargs, Site
from hyperacc.hardware.backends import backend_for
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.layers.syncbn import SyncBatchNorm, check_input, reference, sharing_group, training
from hyperacc.outcomes import Outcome
from hyperacc.runtime.edits import Shared
from hyperacc.runtime.interception import is_intercepted

#: With fewer values in a channel, the input's gradient is mostly rounding error.
_FEWEST = 8


class _Local(Replacement[nn.SyncBatchNorm, Tensor, Tensor | None, Tensor | None]):
    operators = ("batch_norm",)
    max_time_ratio = 0.95

    def original(
        self, layer: nn.SyncBatchNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, True, 0.0, layer.eps)

    def group(self, layer: nn.SyncBatchNorm) -> ProcessGroup | None:
        return None

    def fused(self, layer: nn.SyncBatchNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if context.in_probe:
            return training.normalize(x, weight, bias, layer.eps, backend_for(x, weight, bias))
        return training.step(layer, x, backend_for(x, weight, bias), self.group(layer))

    def cache_key(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Hashable:
        # The kernels trust their sizes, so everything that `backend` checks is part of the key.
        parameters = weight, bias
        described = tuple([None if p is None else (p.dtype, p.shape) for p in parameters])
        return x.dtype, x.shape[1], x.is_contiguous(), described, self.serves(x)

    def serves(self, x: Tensor) -> bool:
        """torch raises for a single value, and chooses its own layout for an input with gaps."""
        return x.numel() > x.shape[1] and x.is_contiguous(memory_format=reference.memory_format(x))

    def backend(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> str | None:
        parameters = weight, bias
        given = [p for p in parameters if p is not None]
        fits = all(p.shape == x.shape[1:2] and p.dtype in (x.dtype, torch.float32) for p in given)
        backend = backend_for(x, weight, bias)
        return backend if fits and x.is_floating_point() and self.serves(x) and backend != REFERENCE else None

    def sample(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensors:
        parameters = weight, bias
        if reference.values_per_channel(x) < _FEWEST:
            return Maker(x.dtype, x.device)(_FEWEST, *x.shape[1:]), *parameters
        rows = x.movedim(1, -1)
        part = rows[leading_index(rows, elements=max(1 << 18, 4 * _FEWEST * x.shape[1]))].movedim(-1, 1)
        return reference.laid_out_like(x, part), *parameters

    def inputs_to_clone(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
        return ()

    def comparison_pair(
        self, layer: nn.SyncBatchNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Pair:
        def exact(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            # In float64, because torch's float32 sums can be further off than the guard allows.
            weight, bias = (t if t is None else t.double() for t in (weight, bias))
            return self.original(layer, x.double(), weight, bias).to(x.dtype)

        return exact, super().comparison_pair(layer, x, weight, bias)[1]


class _Shared(_Local):
    #: What it saves is waiting, which one rank's timing cannot see.
    max_time_ratio = math.inf
    is_repeatable = False

    def original(
        self, layer: nn.SyncBatchNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if x.numel() == x.shape[1]:  # which torch refuses, although other ranks have more
            return reference.forward(x, weight, bias, layer.eps)
        return super().original(layer, x, weight, bias)

    def group(self, layer: nn.SyncBatchNorm) -> ProcessGroup | None:
        return sharing_group(layer)

    def serves(self, x: Tensor) -> bool:
        return True


_LOCAL, _SHARED = _Local(), _Shared()


def _alone(guard: Guard, layer: nn.SyncBatchNorm, x: Tensor) -> Tensor | None:
    if not layer.training:
        guard.leave_alone("evaluation is left to torch")
        return None
    served = layer.eps > 0 and x.shape[1] == layer.num_features
    return guard.run(_LOCAL, layer, x, layer.weight, layer.bias) if served else None


def _synchronized(
    outcome: Outcome, guard: Guard, proceed: Callable[..., Tensor], layer: nn.SyncBatchNorm, /, input: Tensor
) -> Tensor:
    check_input(layer, input)
    group, guarded = sharing_group(layer), input.numel() > 0
    if group is None:
        y = _alone(guard, layer, input) if guarded else None
        return BatchNormBase.forward(layer, input) if y is None else y
    if guarded:
        if (y := guard.run(_SHARED, layer, input, layer.weight, layer.bias)) is not None:
            return y
        if not input.is_cpu:
            return proceed(layer, input)
    outcome.calls += 1
    outcome.backend = outcome.backend or REFERENCE
    return training.step(layer, input, REFERENCE, group)


def _traced(layer: nn.SyncBatchNorm, args: Args, kwargs: Kwargs) -> Tensor:
    """torch's own layer cannot run on CPU, under the compiler either."""
    x, group = args[0] if args else kwargs["input"], sharing_group(layer)
    check_input(layer, x)
    return BatchNormBase.forward(layer, x) if group is None else training.step(layer, x, REFERENCE, group)


def is_torchs(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm) and type(layer).forward is nn.SyncBatchNorm.forward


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


def find(model: nn.Module, policy: Policy) -> Iterator[Site]:
    if others := other_variants(model):
        policy.outcome.note(f"left alone, because they compute in their own way: {', '.join(others)}")
    interceptor = Interceptor(functools.partial(_synchronized, policy.outcome), traced=_traced)
    return (Site(layer, interceptor, expires=False) for layer in model.modules() if is_torchs(layer))


def _declines(model: nn.Module, policy: Policy) -> str | None:
    has_kernel = policy.device.is_host or policy.device.backend() != REFERENCE
    return (
        None
        if has_kernel or not any(map(is_torchs, model.modules()))
        else "there is no kernel for this device"
    )


def _refuse_only_stock_layers(refuse: Callable[..., None], ddp: nn.Module, model: nn.Module) -> None:
    layers = [m for m in model.modules() if isinstance(m, nn.SyncBatchNorm)]
    if not all(is_intercepted(layer, "syncbn") for layer in layers):
        refuse(ddp, model)


_ddp_on_cpu = Shared(lambda edits: wrap_sync_batchnorm_check(edits.wrap, _refuse_only_stock_layers))
FUSION = Fusion("torch.nn.SyncBatchNorm", find, _declines, patch=_ddp_on_cpu)
