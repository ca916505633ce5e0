"""Batch normalisation in training, within one process or across ranks."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from hyperacc.compat.torch.modules import BatchNormBase
from hyperacc.hardware.backends import backend_for
from hyperacc.ops.core.operator import Kernels, Operator
from hyperacc.ops.layers.syncbn import cpu, reference, training

__all__ = ["SyncBatchNorm"]


def sharing_group(layer: Any) -> training.Group:
    """The process group with which this call shares its statistics, or None if it stands alone."""
    if not (layer.training and dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if layer.process_group is None else layer.process_group
    return group if dist.get_world_size(group) > 1 else None


def check_input(layer: Any, x: Tensor) -> None:
    if x.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {x.dim()}D input)")
    if x.shape[1] == 0:
        raise ValueError("SyncBatchNorm number of input channels should be non-zero")
    if not x.is_floating_point():
        raise ValueError(f"expected floating-point input, got {x.dtype}")
    for name in ("weight", "bias", "running_mean", "running_var"):
        t = getattr(layer, name)
        if t is not None and (t.shape != x.shape[1:2] or t.device != x.device):
            got = f"{list(x.shape)} on {x.device}"
            raise ValueError(f"{name} is {list(t.shape)} on {t.device}, which does not fit the input, {got}")


class SyncBatchNorm(BatchNormBase):
    """`torch.nn.SyncBatchNorm` for any device, CPU included, with the same arguments and `state_dict`.

    It maps `[N, C, ...]` to the same shape. Forward and backward each need one collective and no
    synchronization with the device. Each rank is weighted by its number of values, and its batch may be
    empty. In evaluation, and without other ranks, it is plain BatchNorm.

    `num_features` is C, and `process_group` holds the ranks that share their statistics (default: all).
    `eps`, `momentum`, `affine`, `track_running_stats`, `device` and `dtype` are as in torch. `bias=False`
    leaves out the learned shift.

    It is not a subclass of torch's layer, because DDP refuses those on CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: training.Group = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group
        if not bias:
            self.register_parameter("bias", None)

    def _check_input_dim(self, input: Tensor) -> None:
        check_input(self, input)

    def forward(self, input: Tensor) -> Tensor:
        group = sharing_group(self)
        if group is None:
            return super().forward(input)
        check_input(self, input)
        return training.step(self, input, backend_for(input, self.weight, self.bias), group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: training.Group = None) -> nn.Module:
        """Returns `module` with each BatchNorm layer replaced by this class, as torch's method does.

        The new layers keep the parameters and buffers, and share statistics within `process_group`.
        """
        converted = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for layer in converted.modules():
            if type(layer) is nn.SyncBatchNorm:
                layer.__class__ = cls  # type: ignore[assignment]
        return converted


def _one_rank(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, by each channel's mean and biased variance."""
    return reference.forward(x, weight, bias, eps)


#: What the self-test runs. Layers put collectives between its steps.
_cpu = Kernels(cpu.STEPS.forward, cpu.STEPS.backward)
_operator = Operator("batch_norm", _one_rank, reference.allocate, _cpu, stash=1)
