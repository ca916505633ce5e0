"""Patching the extensions that exist, and supplying those that do not."""

import importlib
import re
import sys

import pytest
import torch
from torch import nn

import hyperacc
from hyperacc import ops
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.deform_agg import samples as aggregation
from hyperacc.ops.perception.deform_attn import samples as attention
from tests.helpers import agree, close, feature, only, python, ran
from tests.perception.test_deformable import aggregate, attend

#: Calls the extension as Sparse4D does.
SPARSE4D = """
import torch
from . import deformable_aggregation_ext as ext

class Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, shapes, starts, where, weights):
        ctx.save_for_backward(*(tensors := (features, shapes.int(), starts.int(), where, weights)))
        return ext.deformable_aggregation_forward(*tensors)

    @staticmethod
    def backward(ctx, grad):
        buffers = [torch.zeros_like(ctx.saved_tensors[i]) for i in (0, 3, 4)]
        ext.deformable_aggregation_backward(*ctx.saved_tensors, grad, *buffers)
        return buffers[0], None, None, *buffers[1:]
"""
WORKING = """
import torch
from tests.perception.test_deformable import aggregate
calls = []

def deformable_aggregation_forward(*tensors):
    calls.append("forward")
    return aggregate(*tensors)

def deformable_aggregation_backward(*tensors):
    with torch.enable_grad():
        inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors[:5]]
        aggregate(*inputs).backward(tensors[5])
    for buffer, i in zip(tensors[6:], (0, 3, 4)):
        buffer += inputs[i].grad * (FACTOR if i == 3 else 1)
"""
GPU_ONLY = """
def deformable_aggregation_forward(*tensors):
    raise RuntimeError("Not implemented on the CPU")
deformable_aggregation_backward = deformable_aggregation_forward
"""
STALE = "raise ImportError('undefined symbol: _ZN2at4_ops')"
EXTENSION = "fork/ops/deformable_aggregation_ext.py"


def views():
    return aggregation.arguments(Maker(torch.float32), [(4, 5), (2, 3)], (2, 6, 3, 2), 16, 2)


@pytest.mark.parametrize(
    "extension", [None, STALE, GPU_ONLY, WORKING + "FACTOR = 1"], ids=["missing", "stale", "gpu", "working"]
)
def test_sparse4d_trains_whatever_the_state_of_its_extension(project, extension):
    project({"fork/ops/__init__.py": SPARSE4D} | ({EXTENSION: extension} if extension else {}))
    only(nn.Identity(), deform_agg=True)
    agree(importlib.import_module("fork.ops").Aggregate.apply, aggregate, *views())
    assert ran("deform_agg")
    assert ("undefined symbol" in feature("deform_agg")["reason"]) == (extension is STALE)
    assert bool(hyperacc.report().irreversible) == (extension in (None, STALE))


def test_an_extension_that_was_imported_first_is_patched_on_auto_and_restored(project):
    project({"fork/ops/__init__.py": SPARSE4D, EXTENSION: WORKING + "FACTOR = 1"})
    module = importlib.import_module("fork.ops")
    before, finders = dict(vars(module.ext)), list(sys.meta_path)
    only(nn.Identity(), deform_agg="auto", shift_compare=True)
    agree(module.Aggregate.apply, aggregate, *views())
    assert ran("deform_agg") and feature("deform_agg")["max_difference"] < 1e-5
    hyperacc.undo()
    assert (vars(module.ext), sys.meta_path) == (before, finders)


def test_a_fork_with_another_gradient_keeps_its_own(project):
    project({"fork/ops/__init__.py": SPARSE4D, EXTENSION: WORKING + "FACTOR = 2"})
    only(nn.Identity(), deform_agg=True, strict=False)
    tensors = views()
    (actual,) = torch.autograd.grad(
        importlib.import_module("fork.ops").Aggregate.apply(*tensors).sum(), tensors[3]
    )
    close(actual, 2 * torch.autograd.grad(aggregate(*tensors).sum(), tensors[3])[0])
    assert feature("deform_agg")["status"] == "reverted"


@pytest.mark.parametrize("extension", [None, STALE])
def test_auto_supplies_nothing(project, extension):
    project({"fork/ops/__init__.py": SPARSE4D} | ({EXTENSION: extension} if extension else {}))
    only(nn.Identity(), deform_agg="auto")
    with pytest.raises(ImportError):
        importlib.import_module("fork.ops")
    assert feature("deform_agg")["reason"] == "nothing has imported deformable_aggregation_ext"


def test_deformable_detrs_extension(project):
    only(nn.Identity(), deform_attn=True, strict=False)
    extension = importlib.import_module("MultiScaleDeformableAttention")
    tensors = attention.arguments(Maker(torch.float32), [(4, 5), (2, 3)], 3, 5, 2, 8, 2)
    expected = attend(*tensors)
    grad = torch.randn_like(expected)
    with torch.no_grad():
        close(extension.ms_deform_attn_forward(*tensors, 64), expected)
        found = extension.ms_deform_attn_backward(*tensors, grad, 64)
    for got, want in zip(found, torch.autograd.grad(expected, [tensors[0], *tensors[3:]], grad), strict=True):
        close(got, want)
    assert ran("deform_attn")


VOXELIZE = """
import torch
from .voxel_layer import dynamic_voxelize, hard_voxelize

def voxelize(points):
    buffers = points.new_zeros(9, 2, 3), torch.zeros(9, 3).int(), torch.zeros(9).int()
    found = hard_voxelize(points, *buffers, [1, 1, 1], [0, 0, 0, 4, 4, 4], 2, 9, 3)
    return buffers[1][:found].tolist()

"""
LAYER = """
from hyperacc import ops

def dynamic_voxelize(points, coors, size, limits, dimensions):
    coors[:] = ops.voxelization(points, size, limits, -1, order=ORDER)

def hard_voxelize(points, voxels, coors, counts, size, limits, max_points, max_voxels, dimensions):
    found = ops.voxelization(points, size, limits, max_points, max_voxels, order=ORDER)
    for buffer, part in zip((voxels, coors, counts), found):
        buffer[: len(part)] = part
    return len(part)

ORDER = """
POINT = torch.tensor([[0.5, 1.5, 2.5]])
CELLS = {"xyz": [[0, 1, 2]], "zyx": [[2, 1, 0]]}


@pytest.mark.parametrize("order", CELLS)
def test_a_built_voxel_layer_is_asked_for_its_order_and_patched_where_it_was_imported(project, order):
    project({"fork/voxel/voxelize.py": VOXELIZE, "fork/voxel/voxel_layer.py": LAYER + repr(order)})
    module = importlib.import_module("fork.voxel.voxelize")
    only(nn.Identity(), voxel=True)
    assert module.voxelize(POINT) == CELLS[order]
    assert ran("voxel")


@pytest.mark.parametrize(
    ("line", "order"),
    [("pcd_shape = [1, 2, 3][::-1]", "zyx"), ("pcd_shape = [1, 2, 3]#[::-1]", "xyz"), ("", None)],
)
def test_a_missing_voxel_layer_takes_the_order_from_its_wrapper_and_never_guesses(project, line, order):
    project({"fork/voxel/voxelize.py": VOXELIZE + line})
    only(nn.Identity(), voxel=True)
    module = importlib.import_module("fork.voxel.voxelize")
    if order:
        assert (
            module.voxelize(POINT)
            == CELLS[order]
            == ops.voxelization(POINT, [1] * 3, [0, 0, 0, 4, 4, 4], order=order)[1].tolist()
        )
    else:
        with pytest.raises(NotImplementedError, match="cannot tell whether"):
            module.voxelize(POINT)


def test_one_flag_makes_mmcv_lite_voxelize_and_the_rest_says_why_not():
    pytest.importorskip("mmcv")
    script = """
        import sys, hyperacc.auto
        assert "torch" not in sys.modules
        from mmcv.ops import Voxelization, nms, sigmoid_focal_loss
        import torch
        print(Voxelization([1, 1, 1], [0, 0, 0, 4, 4, 4], 2)(torch.tensor([[0.5, 1.5, 2.5]]))[1].tolist())
        print(hyperacc.report().features["voxel"].backend)
        x, classes = torch.rand(2, 4), torch.tensor([0, 1])
        for call in (lambda: nms(x, x[:, 0], 0.5), lambda: sigmoid_focal_loss(x, classes)):
            try:
                call()
            except NotImplementedError as error:
                print(error)
    """
    lines = python(script, env={"HA_USE_VOXEL": "1", "HA_USE_FOCAL_LOSS": "auto"}).stdout.splitlines()
    assert lines[:2] == ["[[2, 1, 0]]", "cpu"]
    assert lines[2].startswith("mmcv._ext.nms is not available") and "does not have this operator" in lines[2]
    assert "Set HA_USE_FOCAL_LOSS=1 or HA_USE_PERCEPTION=1" in lines[3]


def test_an_operator_that_we_lack_is_named_with_its_caller(mmcv_ops):
    class Head(nn.Module):
        def forward(self, points):
            return mmcv_ops.QueryAndGroup(1.0, 4)(points, points, points.mT)

    caller = rf"forward \({re.escape(__file__)}:{Head.forward.__code__.co_firstlineno + 1}\)"
    with pytest.raises(NotImplementedError, match=rf"mmcv._ext.ball_query_forward .* and {caller} needs it"):
        Head()(torch.rand(1, 5, 3))


def test_the_switch_supplies_everything_and_idle_operators_are_no_fault(project, log):
    project({"fork/ops/__init__.py": SPARSE4D + "from . import bev_pool_ext"})
    model = only(nn.Linear(2, 2), perception=True)
    module = importlib.import_module("fork.ops")
    assert module.bev_pool_ext.bev_pool_forward
    with pytest.raises(AttributeError, match=r"bev_pool_v2_forward is not available, and test_the_switch"):
        module.bev_pool_ext.bev_pool_v2_forward()
    module.Aggregate.apply(*views())
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert ran("deform_agg") and not any("idle" in line for line in log)
