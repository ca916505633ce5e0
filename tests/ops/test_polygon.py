import importlib
import importlib.util
import math
import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hyperacc
from hyperacc import ops
from hyperacc.guard import probe
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.perception.rasterizer.polygon import MODES, distance_to, draw, reference
from tests.helpers import agree, close, feature, on_threads, only, ran, upstream_vectors

NAME = "native_rasterizer"
INTERPRETED = ["triton"] if importlib.util.find_spec("triton") and not torch.cuda.is_available() else []
every_backend = pytest.mark.parametrize("backend", ["reference", "cpu", *INTERPRETED])


@pytest.fixture(autouse=True)
def no_extension():
    yield
    sys.modules.pop(NAME, None)


def extension(**options):
    only(torch.nn.Identity(), rasterizer=True, **options)
    return importlib.import_module(NAME)


def through(module, vertices, width, height, tau, mode, grad=None):
    """The image, the edges and the gradient, obtained as MapVR's autograd function obtains them."""
    image = torch.zeros(len(vertices), height, width, dtype=vertices.dtype)
    edges, result = torch.zeros_like(image, dtype=torch.int32), torch.zeros_like(vertices)
    returned = module.forward_rasterize(vertices, image, edges, width, height, tau, mode)
    assert returned[0] is image and returned[1] is edges
    grad = torch.ones_like(image) if grad is None else grad
    assert module.backward_rasterize(vertices, image, edges, grad, result, width, height, tau, mode) is result
    return image, edges, result


def lanes(count):
    line = torch.linspace(5, 120, 20)[:, None] * torch.tensor([0.5, 1]) + torch.randn(count, 20, 2)
    return torch.cat([line, line.flip(1) + 0.01], 1)


@every_backend
def test_distances_and_sides_match_opencv(backend):
    cv2 = pytest.importorskip("cv2")
    vertices = torch.rand(1, 7, 2) * 24 - 2  # it crosses itself and leaves the image
    outline = vertices[0].numpy()
    signed = torch.tensor(
        [[[cv2.pointPolygonTest(outline, (x, y), True) for x in range(21)] for y in range(17)]]
    )
    expected = (-(signed**2) / 3).exp(), (signed * signed.abs() / 3).sigmoid(), signed.sign()
    with use_backend(backend):
        for mode, image in zip(MODES, expected, strict=True):
            close(ops.soft_polygon(vertices, 21, 17, 3.0, mode), image)


@pytest.mark.parametrize("mode", MODES[:2])
def test_the_gradient_is_the_derivative(mode):
    def draw(vertices):
        return ops.soft_polygon(vertices, 7, 6, 2.0, mode)

    vertices = (torch.rand(2, 4, 2) * 6).requires_grad_()
    assert torch.autograd.gradcheck(draw, vertices.double())
    assert ops.backend_for(vertices) == "cpu"
    agree(draw, draw, vertices)


@every_backend
def test_an_edge_as_short_as_the_epsilon(backend):
    def draw(vertices):
        return ops.soft_polygon(vertices, 1, 1, 1e-5)

    vertices = torch.tensor([[[-0.002, 0.001], [0.002, 0.002], [1.0, 1.0]]], requires_grad=True)
    with use_backend(backend):
        agree(draw, draw, vertices, tolerance=1e-4)


@every_backend
def test_whole_number_vertices_and_ties(backend):
    square = torch.tensor([[[1.0, 1], [4, 1], [4, 4], [1, 4]]])
    inside = torch.full((1, 6, 6), -1.0)
    inside[:, 1:4, 1:4] = 1
    with use_backend(backend):
        assert torch.equal(ops.soft_polygon(square, 6, 6, mode="hard_mask"), inside)
        edges = through(extension(), square, 6, 6, 1.0, 0)[1][0]
    assert edges[[0, 0, 5, 5], [0, 5, 5, 0]].tolist() == [0, 0, 1, 2], "the lower edge of each corner"


@every_backend
def test_upstream_vectors(backend):
    module = extension()
    for case in upstream_vectors("soft_polygon"):
        vertices = torch.tensor(case["vertices"], requires_grad=True)
        settings, key = (case["width"], case["height"], case["inv_smoothness"]), "grad_vertices_of_sum"
        with use_backend(backend):
            image = ops.soft_polygon(vertices, *settings, case["mode"])
            (derivative,) = torch.autograd.grad(image.sum(), vertices)
            supplied, _, rule = through(module, vertices.detach(), *settings, MODES.index(case["mode"]))
        expected = (
            case["output"],
            case["output"],
            *(case.get(key + s, case.get(key)) for s in ("_true", "_upstream_rule")),
        )
        for got, want in zip((image, supplied, derivative, rule), expected, strict=True):
            torch.testing.assert_close(got, torch.tensor(want), rtol=0, atol=case["atol"])


@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_supplied_extension_keeps_upstreams_rule(mode, dtype):
    vertices, grad = torch.rand(3, 5, 2, dtype=dtype) * 20, torch.randn(3, 40, 22, dtype=dtype)
    image, edges, result = through(extension(), vertices, 22, 40, 2.0, mode, grad)
    assert ran("rasterizer", "cpu" if dtype == torch.float32 else "reference")
    leaf = vertices.double().requires_grad_()
    slope = grad * torch.where(image >= 0.5, 1, -1) * image * (1 - image) / 2.0
    (expected,) = torch.autograd.grad(distance_to(leaf, edges), leaf, slope.double())
    close(result.double(), expected)
    public = ops.soft_polygon(leaf, 22, 40, 2.0, MODES[mode], upstream_gradient=True)
    close(image.double(), public.detach())
    close(result.double(), torch.autograd.grad(public, leaf, grad.double())[0], 1e-4)
    assert mode != 2 or not edges.any()


def test_the_guard_accepts_lanes_whose_edges_nearly_tie():
    module = extension(shift_compare=True)
    for tau in (0.1, 2.0):
        through(module, lanes(6), 64, 128, tau, 0)
    assert ran("rasterizer") and feature("rasterizer")["calls"] == 4
    assert feature("rasterizer")["max_difference"] < 1e-2


@pytest.mark.parametrize("factor", [1, 2])
def test_an_installed_extension_is_replaced_only_where_it_agrees(factor):
    def forward(vertices, image, edges, *settings):
        return [t.copy_(new) for t, new in zip((image, edges), draw(vertices, *settings), strict=False)]

    def backward(vertices, image, edges, grad, result, *settings):
        with torch.enable_grad():
            leaf = vertices.clone().requires_grad_()
            return result.add_(factor * torch.autograd.grad(reference(leaf, *settings, True), leaf, grad)[0])

    module = sys.modules[NAME] = types.ModuleType(NAME)
    module.forward_rasterize, module.backward_rasterize = forward, backward
    call = torch.rand(2, 5, 2) * 12, 12, 9, 2.0, 0
    expected = through(module, *call)
    close(through(extension(strict=False), *call)[2], expected[2], 1e-3)
    assert feature("rasterizer")["calls"] == (2 if factor == 1 else 1)
    hyperacc.undo()
    assert module.backward_rasterize is backward


@pytest.mark.parametrize("sizes", [(0, 4, 5, 3), (2, 0, 5, 3), (2, 4, 0, 3), (2, 4, 5, 0)])
@pytest.mark.parametrize("mode", range(3))
def test_empty_input(sizes, mode):
    polygons, count, width, height = sizes
    vertices = torch.rand(polygons, count, 2, requires_grad=True)
    image = ops.soft_polygon(vertices, width, height, mode=MODES[mode])
    image.sum().backward()
    supplied, _, result = through(extension(), vertices.detach(), width, height, 1.0, mode)
    for got in (image, supplied):
        assert torch.equal(got, torch.full((polygons, height, width), -1.0 if mode == 2 else 0.0))
    for got in (vertices.grad, result):
        assert torch.equal(got, torch.zeros_like(vertices))


@every_backend
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_edges_of_a_vertex_that_is_not_finite_are_passed_over(backend, bad):
    vertices = torch.tensor([[[1, 1.5], [5, 2.5], [bad, 3]], [[bad, bad]] * 3], requires_grad=True)
    segment = vertices.detach()[:1, :2].requires_grad_()
    with use_backend(backend):
        image, grad = probe.evaluate(
            lambda v: ops.soft_polygon(v, 7, 5), [vertices], lambda y: [y[0] * 0 + 1]
        )
    expected = ops.soft_polygon(segment, 7, 5)
    close(image[:1], expected)
    close(grad[:1, :2], torch.autograd.grad(expected.sum(), segment)[0])
    assert not image[1].any() and not grad[1].any() and not grad[0, 2].any()


coordinates = st.floats(-5, 45, width=32) | st.floats(width=32) | st.sampled_from([0.0, 3.0, 1e19, -3e38])


@given(
    st.lists(st.tuples(coordinates, coordinates), min_size=1, max_size=6),
    st.integers(1, 70),
    st.integers(1, 40),
    st.sampled_from([1e-30, 0.1, 2.0, 1e30]),
    st.sampled_from(MODES),
)
def test_any_vertices_give_a_picture_in_range_and_spare_their_neighbours(points, width, height, tau, mode):
    wild = torch.tensor([points])
    tame = torch.rand_like(wild) * 20

    def draw(vertices):
        vertices = vertices.requires_grad_()
        return probe.evaluate(
            lambda v: ops.soft_polygon(v, width, height, tau, mode), [vertices], lambda y: y
        )

    (image, grad), (alone, alone_grad) = draw(torch.cat([wild, tame])), draw(tame)
    assert ((image.abs() == 1) if mode == "hard_mask" else (image >= 0) & (image <= 1)).all()
    assert torch.equal(image[1:], alone) and torch.equal(grad[1:], alone_grad)


@given(
    st.integers(1, 9), st.integers(1, 70), st.integers(1, 70), st.sampled_from(MODES[:2]), st.integers(0, 99)
)
def test_any_size_matches_float64(count, width, height, mode, seed):
    def draw(vertices):
        return ops.soft_polygon(vertices, width, height, 4.0, mode)

    vertices = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed)) * torch.tensor(
        [width, height]
    )
    close(draw(vertices).double(), draw(vertices.double()), 1e-4)


@every_backend
def test_a_map_that_names_no_edge_pulls_on_nothing(backend):
    vertices, image = torch.rand(1, 3, 2), torch.full((1, 1, 4), 0.6)
    edges = torch.tensor([[[-1, 3, 2**31 - 1, -(2**31)]]], dtype=torch.int32)
    with use_backend(backend):
        result = extension().backward_rasterize(vertices, image, edges, image, vertices * 0, 4, 1, 1.0, 0)
    assert not result.any()


def test_many_threads_give_the_same_bits():
    def run():
        return probe.evaluate(lambda v: ops.soft_polygon(v, 128, 256, 2.0), [vertices])

    vertices = lanes(3).requires_grad_()
    alone = run()
    assert all(map(torch.equal, on_threads(3, run), alone))


def test_half_precision_is_drawn_in_float32():
    vertices = (torch.rand(1, 4, 2) * 9).bfloat16().requires_grad_()
    image = ops.soft_polygon(vertices, 9, 9)
    assert torch.equal(image, ops.soft_polygon(vertices.float(), 9, 9))
    image.mul_(2).sum().backward()
    assert vertices.grad.dtype == torch.bfloat16 and vertices.grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vertices": torch.zeros(4, 2)}, r"\[polygons, vertices, 2\], got torch.float32\[4, 2\]"),
        ({"vertices": torch.zeros(1, 4, 2, dtype=torch.int64)}, "floating-point"),
        ({"width": -1}, "whole numbers of pixels"),
        ({"height": 2.5}, "whole numbers of pixels"),
        ({"inv_smoothness": 0}, "inv_smoothness must be positive"),
        ({"inv_smoothness": math.nan}, "inv_smoothness must be positive"),
        ({"mode": "soft"}, "mode must be one of"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        ops.soft_polygon(**{"vertices": torch.zeros(1, 4, 2), "width": 3, "height": 3} | change)


def test_buffers_of_the_wrong_size():
    module, vertices, image = extension(), torch.rand(1, 3, 2), torch.zeros(1, 4, 5)
    with pytest.raises(ValueError, match=r"rasterized must be \[1, 5, 4\]"):
        module.forward_rasterize(vertices, image, image.int(), 4, 5, 1.0, 0)
    with pytest.raises(ValueError, match="mode must be 0, 1 or 2"):
        module.forward_rasterize(vertices, image, image.int(), 5, 4, 1.0, 3)
    with pytest.raises(ValueError, match=r"grad_vertices must be \[1, 3, 2\]"):
        module.backward_rasterize(vertices, image, image.int(), image, vertices[:, :2], 5, 4, 1.0, 0)
