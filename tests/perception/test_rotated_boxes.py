import math
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.rotated_boxes import samples
from tests.helpers import DEVICES, close, compiled_mmcv, feature, on_threads, only, ran

shapely = pytest.importorskip("shapely")


def polygon(x, y, width, height, angle):
    upright = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return shapely.affinity.rotate(upright, angle, (x, y), use_radians=True)


def by_geos(first, second, mode="iou"):
    """GEOS is itself unsound on edges that nearly coincide, unless it snaps them to a grid."""
    a, b = ([polygon(*box) for box in boxes.tolist()] for boxes in (first, second))
    rows = [[shapely.intersection(p, q, grid_size=1e-10).area for q in b] for p in a]
    shared = torch.tensor(rows, dtype=torch.float64).view(len(a), len(b))
    areas = first.double()[:, 2:4].prod(1)[:, None], second.double()[:, 2:4].prod(1)
    return (shared / (areas[0] if mode == "iof" else sum(areas) - shared)).nan_to_num(0, 0, 0).float()


def greedy(overlaps, scores, threshold):
    kept = []
    for box in sorted(range(len(scores)), key=lambda box: -scores[box]):
        if all(overlaps[better][box] <= threshold for better in kept):
            kept.append(box)
    return kept


#: On a lattice, so that boxes often touch, coincide or share an edge.
halves = st.integers(-4, 4).map(lambda n: n / 2)
angles = st.integers(-8, 8).map(lambda n: n * math.pi / 4) | st.sampled_from([1e-7, -1e-3, 0.3, 2.0, 50.0])
lattice_boxes = st.lists(st.tuples(halves, halves, halves.map(abs), halves.map(abs), angles), max_size=8)


@given(
    lattice_boxes, st.sampled_from([0, 1000]), st.sampled_from(["iou", "iof"]), st.sampled_from(list(DEVICES))
)
def test_property_overlaps_match_polygons(rows, distance, mode, backend):
    boxes = torch.tensor(rows).view(-1, 5) + torch.tensor([distance, -distance, 0, 0, 0])
    expected, boxes = by_geos(boxes, boxes.flip(0), mode), boxes.to(DEVICES[backend])
    with use_backend(backend):
        close(ops.box_iou_rotated(boxes, boxes.flip(0), mode).cpu(), expected)
        close(ops.box_iou_rotated(boxes, boxes.flip(0), mode, aligned=True).cpu(), expected.diagonal())


@given(
    st.integers(0, 300), st.sampled_from([1, 10, 40]), st.sampled_from([-1, 0, 0.2, 0.7, 1]), st.booleans()
)
def test_property_suppression_is_greedy(count, extent, threshold, native):
    make = Maker(torch.float32, seed=count)
    boxes, scores = samples.boxes(make, count, extent), make.integers(20, count).float()
    boxes[::7, 2], boxes[1::11, 0] = 0, math.nan
    overlaps = ops.box_iou_rotated(boxes, boxes).tolist()
    with use_backend("cpu" if native else "reference"):
        assert ops.nms_rotated(boxes, scores, threshold).tolist() == greedy(
            overlaps, scores.tolist(), threshold
        )


def test_every_backend_and_any_threads_suppress_alike(device):
    make = Maker(torch.float32)
    boxes, scores = samples.boxes(make, 2500 if device == "cuda" else 40, 6), make(2500, grad=False)
    scores = scores[: len(boxes)]
    expected = ops.nms_rotated(boxes.double(), scores, 0.3).tolist()
    assert (
        on_threads(3, lambda: ops.nms_rotated(boxes.to(device), scores.to(device), 0.3)).tolist() == expected
    )


def test_identical_boxes_are_exactly_one_and_unsound_ones_zero():
    boxes = samples.boxes(Maker(torch.float32), 3000, 500)
    assert on_threads(3, lambda: ops.box_iou_rotated(boxes, boxes, aligned=True)).eq(1).all()
    for column in range(5):
        for value in (math.nan, math.inf):
            unsound = boxes[:4].index_fill(1, torch.tensor([column]), value)
            for backend, device in DEVICES.items():
                with use_backend(backend):
                    both = torch.cat([unsound, boxes[:4]]).to(device)
                    assert not ops.box_iou_rotated(both, unsound.to(device)).any()


@pytest.mark.parametrize("case", ["special", "scattered"])
def test_mmcvs_functions_give_what_its_compiled_kernels_give(mmcv_ops, case):
    recorded = compiled_mmcv(case)
    boxes = torch.tensor(recorded["boxes"])
    for mode in ("iou", "iof"):
        close(mmcv_ops.box_iou_rotated(boxes, boxes, mode), torch.tensor(recorded[mode]))
    aligned = mmcv_ops.box_iou_rotated(boxes, boxes.roll(1, 0), aligned=True, clockwise=False)
    close(aligned, torch.tensor(recorded["aligned"]))
    shuffle, scores = torch.randperm(len(boxes)), torch.arange(len(boxes), 0, -1.0)
    for threshold, kept in recorded["kept"].items():
        assert (
            shuffle[mmcv_ops.nms_rotated(boxes[shuffle], scores[shuffle], float(threshold))[1]].tolist()
            == kept
        )
    assert mmcv_ops.nms_rotated(boxes, scores, 0.2, scores % 3)[1].tolist() == recorded["kept_with_labels"]
    assert ran("rotated_boxes")


def test_shift_compare_reports_a_suppression_that_keeps_other_boxes(monkeypatch):
    built = type(sys)("mmcv._ext")
    # Right on the guard's sample, but it gives up after 256 boxes.
    built.nms_rotated = lambda boxes, scores, *rest: ops.nms_rotated(boxes[:256], scores[:256], rest[3])
    monkeypatch.setitem(sys.modules, "mmcv._ext", built)
    only(torch.nn.Identity(), rotated_boxes=True, shift_compare=True, strict=False)
    boxes, order = samples.boxes(Maker(torch.float32), 300, 50), torch.arange(300)
    kept = built.nms_rotated(boxes, -order.float(), order, boxes, order[:0], 0.3, False)
    assert kept.max() > 256 and feature("rotated_boxes")["max_difference"] == math.inf


def test_no_boxes(mmcv_ops):
    none, some = torch.empty(0, 5), torch.ones(3, 5)
    assert mmcv_ops.box_iou_rotated(none, some).shape == (0, 3)
    assert mmcv_ops.box_iou_rotated(some, none).shape == (3, 0)
    assert mmcv_ops.box_iou_rotated(none, none, aligned=True).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, b: ops.box_iou_rotated(b[:, :4], b), r"boxes1 must be .* got torch.float32\[3, 4\]"),
        (lambda m, b: ops.box_iou_rotated(b, b, "giou"), "mode must be"),
        (lambda m, b: ops.nms_rotated(b, b[:2, 0], 0.5), "one score each"),
        (lambda m, b: ops.nms_rotated(b, b[:, 0], math.nan), "must be a number"),
        (lambda m, b: m.box_iou_rotated(b, b[:2], aligned=True), "equally many, got 3 and 2"),
        (lambda m, b: m.nms_rotated(b[:, :4], b[:, 0], 0.5), "boxes of 5 values"),
    ],
)
def test_bad_input(mmcv_ops, call, message):
    with pytest.raises(ValueError, match=message):
        call(mmcv_ops, torch.ones(3, 5))
