import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.perception.voxel import Grid, dynamic
from tests.helpers import DEVICES, ran, upstream_vectors

WILD = [float("nan"), float("inf"), -float("inf"), 3e38, -3e38, 2.0**31, -1e-30, -0.0, 2.0, -2.0]


def by_hand(points, size, limits, max_points, max_voxels):
    """The contract, point by point in NumPy's float32. Returns the cells and the voxels."""
    size, low, high = (np.array(v, np.float32) for v in (size, limits[:3], limits[3:]))
    grid, cells, voxels = np.floor((high - low) / size + 0.5), [], {}
    for point in points.numpy():
        with np.errstate(all="ignore"):
            cell = np.floor((point[:3] - low) / size)
        cells.append(tuple(map(int, cell[::-1])) if ((cell >= 0) & (cell < grid)).all() else (-1, -1, -1))
        if cells[-1][0] >= 0 and (cells[-1] in voxels or len(voxels) < max_voxels):
            voxels.setdefault(cells[-1], []).append(point)
    return cells, {cell: members[:max_points] for cell, members in voxels.items()}


def check(points, size, limits, max_points, max_voxels, device="cpu", voxelize=ops.voxelization):
    cells, expected = by_hand(points, size, limits, max_points, max_voxels)
    assert voxelize(points.to(device), size, limits, -1, -1).tolist() == list(map(list, cells))
    voxels, coors, counts = (
        t.cpu() for t in voxelize(points.to(device), size, limits, max_points, max_voxels)
    )
    assert (voxels.shape, coors.dtype, counts.dtype) == (
        (len(expected), max_points, points.shape[1]),
        torch.int32,
        torch.int32,
    )
    assert coors.tolist() == list(map(list, expected))
    assert counts.tolist() == list(map(len, expected.values()))
    for voxel, members in zip(voxels.numpy(), expected.values(), strict=True):
        np.testing.assert_array_equal(voxel[: len(members)], np.array(members).reshape(-1, points.shape[1]))
        assert not voxel[len(members) :].any()


@given(
    st.integers(0, 200),
    st.integers(3, 9),
    st.sampled_from([0.1, 0.3, 1.0, 7.0]),
    st.integers(0, 5),
    st.integers(0, 60),
    st.lists(st.sampled_from(WILD), max_size=12),
    st.sampled_from(list(DEVICES)),
)
def test_property_any_cloud_follows_the_contract(
    count, features, side, max_points, max_voxels, wild, backend
):
    points = torch.randn(count, features, generator=torch.Generator().manual_seed(count))
    for index, value in enumerate(wild[:count]):
        points[index, index % 3] = value
    with use_backend(backend):
        check(points, [side, 0.5, 1.0], [-2, -2, -1, 2, 2, 1.4], max_points, max_voxels, DEVICES[backend])


def test_points_on_the_edges_of_cells_need_a_true_float32_division(device):
    edges = torch.arange(1440.0) * 0.075 - 54
    points = torch.stack([edges, edges.nextafter(edges - 1), torch.zeros(1440)], 1)
    assert not torch.equal(
        ((points + 54) / torch.tensor(0.075)).floor(), ((points + 54) * (1 / 0.075)).floor()
    )
    check(points, [0.075, 0.075, 0.2], [-54, -54, -5, 54, 54, 3], 2, 2000, device)


def test_upstream_vectors(device):
    for case in upstream_vectors("voxelization"):
        points = case.get("points") or np.random.RandomState(0).rand(1000, 4)
        points = torch.tensor(points, dtype=torch.float32, device=device)
        grid = case["voxel_size"], case["coors_range"]
        _, coors, counts = ops.voxelization(points, *grid, case["max_points"], case["max_voxels"])
        assert (coors.tolist(), counts.tolist()) == (case["coors"], case["num_points_per_voxel"])
        if "dynamic_coors_cpu" in case:
            assert ops.voxelization(points, *grid, -1).tolist() == case["dynamic_coors_cpu"]
            staged = dynamic(points, Grid.of(*grid), "zyx", staged=True)
            assert staged.tolist() == case["dynamic_coors_cuda"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_dtypes_the_other_order_and_a_huge_grid(dtype):
    points = torch.tensor([[0.5, 1.5, 2.5, 7]], dtype=dtype, requires_grad=True)
    voxels, coors, _ = ops.voxelization(points, [1, 1, 1], [0, 0, 0, 1e6, 1e6, 1e6], 1, order="xyz")
    assert (voxels.tolist(), voxels.dtype, voxels.requires_grad) == ([points.tolist()], dtype, False)
    assert coors.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"points": torch.zeros(4, 2)}, r"\[N, 3 or more\].*\[4, 2\]"),
        ({"voxel_size": [1, 0, 1]}, "three positive numbers"),
        ({"voxel_size": [1e-9] * 3}, "too large"),
        ({"coors_range": [0, 0, 0, 1, float("nan"), 1]}, "three greater maxima"),
        ({"coors_range": [0, 0, 1, 1]}, "three minima"),
        ({"max_points": -2}, "max_points"),
        ({"order": "yxz"}, "'yxz'"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    good = {"points": torch.zeros(4, 3), "voxel_size": [1, 1, 1], "coors_range": [0, 0, 0, 1, 1, 1]}
    with pytest.raises(ValueError, match=cause):
        ops.voxelization(**good | change)


@pytest.mark.parametrize("count", [0, 500])
def test_mmcvs_module(mmcv_ops, count):
    def through_module(points, size, limits, max_points, max_voxels):
        return mmcv_ops.Voxelization(size, limits, max_points, (max_voxels, 1))(points)

    check(torch.randn(count, 4), [0.5, 0.5, 2], [-2, -2, -1, 2, 2, 1], 3, 40, voxelize=through_module)
    assert count == 0 or ran("voxel")
