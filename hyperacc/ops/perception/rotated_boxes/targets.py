"""Rotated IoU and non-maximum suppression in `mmcv._ext`."""

from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.core.arguments import described
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding
from hyperacc.ops.perception.rotated_boxes import prepare, suppress


@dataclass(frozen=True)
class _Overlap(TensorBinding):
    operators = ("box_iou_rotated",)
    constant = (0, 1)

    over_first: bool
    aligned: bool

    def prepare(self, *tensors: Tensor) -> tuple[Tensor, Tensor, bool, bool]:
        return *prepare(tensors[0], tensors[1], self.aligned), self.over_first, self.aligned

    def check(self, *tensors: Tensor) -> None:
        self.prepare(*tensors)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        first, second = tensors
        ious = first.new_zeros(len(first) * (1 if self.aligned else len(second)))
        module.box_iou_rotated(first, second, ious, mode_flag=int(self.over_first), aligned=self.aligned)
        return ious if self.aligned else ious.view(len(first), len(second))

    def sample(self, *tensors: Tensor) -> Tensors:
        """Boxes and nudged copies. Real pairs seldom overlap, and mmcv may be wrong where they coincide."""
        boxes = tensors[0][:64]
        side = boxes[:, 2:4].amin(1, keepdim=True)
        nudge = side * boxes.new_tensor([0.11, -0.07, 0.13, 0.05, 0]) + boxes.new_tensor([0, 0, 0, 0, 0.3])
        return boxes, boxes + nudge


def _box_iou(
    dispatch: Dispatch, boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    if mode_flag not in (0, 1):
        raise ValueError(f"mode_flag must be 0 for IoU or 1 for IoF, got {mode_flag}")
    if ious.numel() != len(boxes1) * (1 if aligned else len(boxes2)):
        raise ValueError(
            f"the overlaps of {len(boxes1)} and {len(boxes2)} boxes do not fit {described(ious)}"
        )
    ious.copy_(dispatch(_Overlap(bool(mode_flag), bool(aligned)), boxes1, boxes2).reshape(ious.shape))


@dataclass(frozen=True)
class _Suppression(TensorBinding):
    """Its boxes come best first."""

    operators = ("box_iou_rotated",)
    constant = (0,)
    sample_rows = 256

    threshold: float = field(compare=False)

    def _greatest_allowed(self, boxes: Tensor) -> float:
        """mmcv also drops a box exactly at the threshold, but only on CPU."""
        limit = torch.tensor(self.threshold, dtype=torch.float32, device="cpu")
        return limit.nextafter(limit - 1).item() if boxes.is_cpu else self.threshold

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        return suppress(tensors[0], self._greatest_allowed(tensors[0]), by_reference=by_reference)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        boxes, order = tensors[0].contiguous(), torch.arange(len(tensors[0]), device=tensors[0].device)
        scores, labels = -order.to(boxes.dtype), order.new_empty(0, dtype=torch.int32)
        return module.nms_rotated(boxes, scores, order, boxes, labels, self.threshold, False)


def _nms(
    dispatch: Dispatch,
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    """Labels do not count, as in mmcv's CPU and CUDA kernels."""
    if dets_sorted.shape != (len(scores), 5 + bool(multi_label)) and len(order):
        raise ValueError(
            f"expected {len(scores)} boxes of 5 values and perhaps a label, got {described(dets)}"
        )
    if len(order) != len(scores):  # on Ascend, mmcv leaves the sorting to the kernel
        order = scores.argsort(descending=True, stable=True)
        dets_sorted = dets[order]
    return order[dispatch(_Suppression(float(iou_threshold)), dets_sorted[:, :5])]


EXTENSIONS = (Extension("mmcv._ext", {"box_iou_rotated": _box_iou, "nms_rotated": _nms}),)
