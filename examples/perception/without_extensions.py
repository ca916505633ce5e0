"""What a user who has neither the CUDA extensions nor hyperacc would do to run these models: the baseline."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any
from unittest import mock

import torch
import torchvision


def is_needed() -> bool:
    return importlib.util.find_spec("mmcv._ext") is None


def stand_in_for(*modules: str) -> None:
    """For modules that are imported and never used."""
    for name in modules:
        sys.modules[name] = mock.MagicMock(__path__=[], __spec__=ModuleSpec(name, None))


def use_torchvisions_deformable_convolution() -> None:
    from mmcv.ops import modulated_deform_conv

    def convolve(x: Any, offset: Any, mask: Any, weight: Any, bias: Any, *geometry: Any) -> torch.Tensor:
        return torchvision.ops.deform_conv2d(x, offset, weight, bias, *geometry[:3], mask=mask)

    modulated_deform_conv.modulated_deform_conv2d = convolve


def make_negative_labels_background() -> None:
    from mmdet.models.losses import FocalLoss

    forward = FocalLoss.forward

    def with_background(self: FocalLoss, pred: Any, target: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        return forward(self, pred, torch.where(target < 0, pred.shape[1], target), *args, **kwargs)

    FocalLoss.forward = with_background
