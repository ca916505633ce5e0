from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.perception.voxel import scatter
from tests.helpers import DEVICES, close, on_threads, ran, upstream_vectors


def by_hand(feats, coors, how):
    cells = sorted({tuple(row) for row in coors.tolist() if min(row) >= 0})
    groups = [feats[(coors == torch.tensor(cell)).all(1)] for cell in cells]
    # argmax gives the first of equal values.
    rows = [g.gather(0, g.argmax(0)[None])[0] if how == "max" else getattr(g, how)(0) for g in groups]
    return (torch.stack(rows) if rows else feats[:0]), list(map(list, cells))


def check(scatter, feats, coors, how, device="cpu"):
    ours, wide = feats.clone().to(device).requires_grad_(), feats.double().requires_grad_()
    (actual, cells), (expected, expected_cells) = (
        scatter(ours, coors.to(device), how),
        by_hand(wide, coors, how),
    )
    grad = torch.randn(expected.shape)
    assert (cells.tolist(), cells.dtype, cells.shape[1]) == (expected_cells, coors.dtype, coors.shape[1])
    close(actual.cpu(), expected.float())
    actual.backward(grad.to(device)), expected.backward(grad.double())
    close(ours.grad.cpu(), wide.grad.float())


@given(
    st.integers(0, 60),
    st.integers(1, 35),
    st.integers(3, 4),
    st.sampled_from([-1, 1, 2**30 - 1]),
    st.sampled_from(["max", "mean", "sum"]),
    st.sampled_from(list(DEVICES)),
)
def test_property_ties_dropped_rows_and_far_cells(count, channels, columns, stride, how, backend):
    torch.manual_seed(count)
    coors = (torch.randint(-1, 12, (count, columns)) // 5 * stride).int()
    with use_backend(backend):
        check(
            ops.dynamic_scatter, torch.randint(-2, 3, (count, channels)).float(), coors, how, DEVICES[backend]
        )


def test_threads_share_the_voxels_and_change_nothing():
    feats, coors = torch.randn(3000, 16, requires_grad=True), torch.randint(-1, 6, (3000, 3))
    for how in ("max", "mean"):
        alone = ops.dynamic_scatter(feats, coors, how)[0]
        assert torch.equal(on_threads(3, partial(ops.dynamic_scatter, feats, coors, how))[0], alone)
        on_threads(3, partial(check, ops.dynamic_scatter, feats.detach(), coors, how))


def test_a_nan_is_not_hidden_by_the_maximum(device):
    feats = torch.tensor([[1.0], [float("nan")], [2.0]], device=device)
    assert ops.dynamic_scatter(feats, torch.zeros(3, 3, dtype=torch.int32, device=device))[0].isnan().all()


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
def test_upstream_vectors(device, how):
    case = upstream_vectors("dynamic_scatter")[1]
    feats = torch.tensor(case["feats"], dtype=torch.float32, device=device, requires_grad=True)
    reduced, cells, places = ops.dynamic_scatter(
        feats, torch.tensor(case["coors"], device=device).int(), how, True
    )
    reduced.backward(torch.tensor(case["grad_output"]).to(reduced))
    found = [t.tolist() for t in (reduced, cells, places, feats.grad)]
    assert found == [case[key] for key in (how, "voxel_coors", "point2voxel_map", f"grad_{how}")]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"integers \[4, 3\], got torch.int64\[5, 3\]"):
        ops.dynamic_scatter(torch.zeros(4, 2), torch.zeros(5, 3, dtype=torch.int64))
    with pytest.raises(ValueError, match="'min'"):
        ops.dynamic_scatter(torch.zeros(4, 2), torch.zeros(4, 3, dtype=torch.int64), "min")
    with pytest.raises(IndexError, match="voxel that does not exist"):
        scatter.operator(torch.zeros(1, 2), torch.tensor([5]).int(), torch.ones(2).int(), 0)


@pytest.mark.parametrize("how", ["max", "mean"])
def test_mmcvs_module_on_batches_and_on_nothing(mmcv_ops, how):
    module = mmcv_ops.DynamicScatter([1, 1, 1], [0, 0, 0, 3, 3, 3], average_points=how == "mean")
    coors = torch.cat([torch.arange(80)[:, None] // 30, torch.randint(-1, 3, (80, 3))], 1).int()
    for cells in (coors, coors[:0, 1:], -1 - coors[:, 1:].abs()):
        check(lambda feats, coors, _: module(feats, coors), torch.randn(len(cells), 5), cells, how)
    assert ran("voxel")
