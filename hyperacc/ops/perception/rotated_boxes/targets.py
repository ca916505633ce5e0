"""Rotated IoU and non-maximum suppression in `mmcv._ext`, and in the `iou3d_cuda` of mmdet3d before 1.0."""

import functools
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.core.arguments import described
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding
from hyperacc.ops.perception.rotated_boxes import operator, prepare, reference, suppress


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
        return boxes, _nudged(boxes, boxes[:, 2:4])


def _nudged(boxes: Tensor, sizes: Tensor) -> Tensor:
    moved = sizes.amin(1, keepdim=True) * boxes.new_tensor([0.11, -0.07, 0.13, 0.05, 0])
    return boxes + moved + boxes.new_tensor([0, 0, 0, 0, 0.3])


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
    #: Early versions of mmcv have no argument for labels.
    takes_labels: bool

    def _greatest_allowed(self, boxes: Tensor) -> float:
        """mmcv also drops a box exactly at the threshold, but only on CPU."""
        limit = torch.tensor(self.threshold, dtype=torch.float32, device="cpu")
        return limit.nextafter(limit - 1).item() if boxes.is_cpu else self.threshold

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        return suppress(tensors[0], self._greatest_allowed(tensors[0]), by_reference=by_reference)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        boxes, order = tensors[0].contiguous(), torch.arange(len(tensors[0]), device=tensors[0].device)
        scores, labels = -order.to(boxes.dtype), [order.new_empty(0, dtype=torch.int32)] * self.takes_labels
        return module.nms_rotated(boxes, scores, order, boxes, *labels, self.threshold, False)


def _nms(
    dispatch: Dispatch, dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, *rest: Any
) -> Tensor:
    """Labels do not count, as in mmcv's CPU and CUDA kernels."""
    *labels, iou_threshold, multi_label = rest
    if dets_sorted.shape != (len(scores), 5 + bool(multi_label)) and len(order):
        raise ValueError(
            f"expected {len(scores)} boxes of 5 values and perhaps a label, got {described(dets)}"
        )
    if len(order) != len(scores):  # on Ascend, mmcv leaves the sorting to the kernel
        order = scores.argsort(descending=True, stable=True)
        dets_sorted = dets[order]
    return order[dispatch(_Suppression(float(iou_threshold), bool(labels)), dets_sorted[:, :5])]


def _centred(boxes: Tensor) -> Tensor:
    """mmdet3d's boxes are x1, y1, x2, y2 and an angle that turns the other way."""
    if boxes.dim() != 2 or boxes.shape[1] != 5:
        raise ValueError(f"boxes must be [N, 5], got {described(boxes)}")
    low, high, angle = boxes.split([2, 2, 1], 1)
    return torch.cat([(low + high) / 2, high - low, -angle], 1)


@dataclass(frozen=True)
class _CornerOverlap(TensorBinding):
    """mmdet3d's IoU of all pairs, or the area that they share."""

    operators = ("box_iou_rotated",)
    constant = (0, 1)

    as_area: bool

    def check(self, *tensors: Tensor) -> None:
        prepare(_centred(tensors[0]), _centred(tensors[1]), False)

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        first, second = prepare(_centred(tensors[0]), _centred(tensors[1]), False)
        share = (reference if by_reference else operator)(first, second, self.as_area, False)
        return share * first[:, 2:4].prod(1, keepdim=True) if self.as_area else share

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        result = tensors[0].new_zeros(len(tensors[0]), len(tensors[1]))
        (module.boxes_overlap_bev_gpu if self.as_area else module.boxes_iou_bev_gpu)(*tensors, result)
        return result

    def sample(self, *tensors: Tensor) -> Tensors:
        boxes = tensors[0][:64]
        return boxes, _nudged(boxes, boxes[:, 2:4] - boxes[:, :2])


def _corner_overlap(as_area: bool, dispatch: Dispatch, boxes1: Tensor, boxes2: Tensor, result: Tensor) -> int:
    result.copy_(dispatch(_CornerOverlap(as_area), boxes1, boxes2).view(result.shape))
    return 1


@dataclass(frozen=True)
class _CornerSuppression(TensorBinding):
    """mmdet3d's, whose boxes come best first and whose result is on the host."""

    operators = ("box_iou_rotated",)
    constant = (0,)
    sample_rows = 256

    threshold: float = field(compare=False)

    def check(self, *tensors: Tensor) -> None:
        _centred(tensors[0])

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        return suppress(_centred(tensors[0]), self.threshold, by_reference=by_reference).cpu()

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        kept = torch.zeros(len(tensors[0]), dtype=torch.int64, device="cpu")
        return kept[: module.nms_gpu(tensors[0], kept, self.threshold, tensors[0].get_device())]


def _corner_nms(dispatch: Dispatch, boxes: Tensor, keep: Tensor, threshold: float, device: int | None) -> int:
    kept = dispatch(_CornerSuppression(float(threshold)), boxes)
    keep[: len(kept)] = kept
    return len(kept)


EXTENSIONS = (
    Extension("mmcv._ext", {"box_iou_rotated": _box_iou, "nms_rotated": _nms}),
    Extension(
        "mmdet3d.ops.iou3d.iou3d_cuda",
        {
            "boxes_overlap_bev_gpu": functools.partial(_corner_overlap, True),
            "boxes_iou_bev_gpu": functools.partial(_corner_overlap, False),
            "nms_gpu": _corner_nms,
        },
    ),
)
