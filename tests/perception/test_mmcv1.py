"""What BEVFormer's and Sparse4D's stack needs: mmcv 1.x, mmdet 2.x and mmdet3d 0.x, none of them compiled."""

import importlib
import importlib.util
import sys

import pytest
import torch
from torch import nn

import hyperacc
from hyperacc import ops
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.sparse_conv.samples import sites
from tests.helpers import agree, close, only, python, ran, upstream_vectors
from tests.perception.test_sparse_conv import SHAPE, at, convolve, dense

#: The compiled modules of mmdet3d 0.17.1, and one that only a fork has.
MODULES = """ball_query.ball_query_ext furthest_point_sample.furthest_point_sample_ext
gather_points.gather_points_ext group_points.group_points_ext interpolate.interpolate_ext iou3d.iou3d_cuda
knn.knn_ext paconv.assign_score_withk_ext roiaware_pool3d.roiaware_pool3d_ext spconv.sparse_conv_ext
voxel.voxel_layer feature_decorator.feature_decorator_ext"""


@pytest.fixture
def old_mmdet3d(project, monkeypatch):
    """A package whose folders each import their extension, as `ext`."""
    for name in [name for name in sys.modules if name.split(".")[0] == "mmdet3d"]:
        monkeypatch.delitem(sys.modules, name)
    pairs = [name.split(".") for name in MODULES.split()]
    files = {
        f"mmdet3d/ops/{folder}/__init__.py": f"from . import {module} as ext" for folder, module in pairs
    }
    imports = "\n".join(f"from . import {folder}" for folder, _ in pairs)
    project(files | {"mmdet3d/__init__.py": "", "mmdet3d/ops/__init__.py": imports})
    return lambda: importlib.import_module("mmdet3d.ops")


def test_one_flag_lets_all_of_mmdet3d_import_and_only_a_call_raises(old_mmdet3d):
    only(nn.Identity(), deform_attn=True, strict=False)
    folders = old_mmdet3d()
    lacking, turned_off = folders.ball_query.ext.ball_query_wrapper, folders.voxel.ext.hard_voxelize
    with pytest.raises(
        NotImplementedError, match=r"ball_query_wrapper .* test_one_flag.* does not have this"
    ):
        lacking()
    with pytest.raises(NotImplementedError, match="Set HA_USE_VOXEL=1"):
        turned_off()
    with pytest.raises(ImportError):
        importlib.import_module("mmdet3d.ops.knn.misspelt")


def test_auto_stands_in_for_none_of_them(old_mmdet3d):
    only(nn.Identity(), perception="auto")
    with pytest.raises(ImportError, match="ball_query_ext"):
        old_mmdet3d()


def test_a_built_module_is_left_as_it_is(old_mmdet3d, project):
    project({"mmdet3d/ops/knn/knn_ext.py": "def knn_wrapper(): return 'built'"})
    only(nn.Identity(), perception=True, strict=False)
    assert old_mmdet3d().knn.ext.knn_wrapper() == "built"


@pytest.mark.parametrize(("suffix", "dtype"), [("fp32", torch.float32), ("half", torch.float16)])
def test_mmdet3ds_own_sparse_convolution(old_mmdet3d, suffix, dtype):
    only(nn.Identity(), sparse_conv=True)
    ext, make = old_mmdet3d().spconv.ext, Maker(torch.float32)
    indices, features, weight = sites(make, 60, (2, *SHAPE)), make(60, 4), make(3, 3, 3, 4, 6)
    expected = at(convolve(dense(features, indices, SHAPE), weight, 1, 1, 1), indices)
    grad, ones = torch.randn_like(expected), [1] * 3
    _, *pairs = ext.get_indice_pairs_3d(indices, 2, SHAPE, SHAPE, [3] * 3, ones, ones, ones, [0] * 3, 1, 0)
    inputs = features.detach().to(dtype), weight.detach().to(dtype)
    result = getattr(ext, f"indice_conv_{suffix}")(*inputs, *pairs, 60, 0, 1)
    grads = getattr(ext, f"indice_conv_backward_{suffix}")(*inputs, grad.to(dtype), *pairs, 0, 1)
    wanted = expected, *torch.autograd.grad(expected, (features, weight), grad)
    for got, want in zip((result, *grads), wanted, strict=True):
        close(got, want.to(dtype), 1e-5 if suffix == "fp32" else 5e-3)
    assert ran("sparse_conv")


def by_corners(boxes):
    centre, size = boxes[:, :2], boxes[:, 3:5]
    return torch.cat([centre - size / 2, centre + size / 2, boxes[:, 6:]], 1)


def test_mmdet3ds_own_overlaps_and_suppression(old_mmdet3d):
    only(nn.Identity(), rotated_boxes=True)
    ext, case = old_mmdet3d().iou3d.ext, upstream_vectors("boxes_overlap_bev")
    first, second = torch.tensor(case["first"]), torch.tensor(case["second"])
    areas, ious = torch.zeros(2, 2, 2)
    ext.boxes_overlap_bev_gpu(by_corners(first), by_corners(second), areas)
    ext.boxes_iou_bev_gpu(by_corners(first), by_corners(second), ious)
    heights = (first[:, 2] + first[:, 5]).minimum(second[:, 2] + second[:, 5]) - first[:, 2].maximum(
        second[:, 2]
    )
    close(
        areas.diag() * heights / first[:, 3:6].prod(1), torch.tensor(case["share_of_the_first_volume"]), 2e-4
    )
    close(ious, areas / (first[:, 3:5].prod(1)[:, None] + second[:, 3:5].prod(1) - areas))

    boxes, keep = by_corners(torch.cat([first, second])), torch.zeros(4, dtype=torch.int64)
    count = ext.nms_gpu(boxes, keep, float(ious.diag().mean()), None)
    assert keep[:count].tolist() == [0, 1, 2 + int(ious.diag().argmin())]
    assert ran("rotated_boxes")


def test_suppression_without_the_argument_for_labels(mmcv_ops):
    """mmcv 1.4 calls it so."""
    boxes, scores = torch.rand(40, 5) * torch.tensor([3, 3, 2, 2, 3]), torch.rand(40)
    order = scores.argsort(descending=True)
    kept = sys.modules["mmcv._ext"].nms_rotated(boxes, scores, order, boxes[order], 0.2, False)
    assert torch.equal(kept, ops.nms_rotated(boxes, scores, 0.2)) and ran("rotated_boxes")


def test_the_questions_that_begin_every_job(mmcv_ops):
    assert mmcv_ops.get_compiler_version() == mmcv_ops.get_compiling_cuda_version() == "n/a"


def negative_labels_in_mmdet():
    from mmdet.models.losses import FocalLoss
    from torchvision.ops import sigmoid_focal_loss

    labels, weight = torch.tensor([-3, 0, 4, -1, 2, 3]), torch.rand(6)
    wanted = (labels[:, None] == torch.arange(4)).double()
    agree(
        lambda x: FocalLoss(loss_weight=2.0)(x, target=labels, weight=weight, avg_factor=3),
        lambda x: 2 * (sigmoid_focal_loss(x, wanted) * weight[:, None]).sum() / 3,
        torch.randn(6, 4, requires_grad=True),
    )
    assert labels[0] == -3
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        FocalLoss()(torch.randn(1, 4), torch.tensor([5]))
    hyperacc.undo()
    only(nn.Identity(), focal_loss="auto")
    with pytest.raises(RuntimeError, match="non-negative"):
        FocalLoss()(torch.randn(6, 4), labels)


@pytest.mark.skipif(not importlib.util.find_spec("mmdet"), reason="needs mmdet")
def test_mmdets_focal_loss_takes_negative_labels_for_background_as_on_a_gpu():
    """In a process of its own, because mmdet keeps what it imports from mmcv."""
    code = """
        import hyperacc.auto
        from tests.perception.test_mmcv1 import negative_labels_in_mmdet
        negative_labels_in_mmdet()
    """
    python(code, env={"HA_USE_FOCAL_LOSS": "1"})
