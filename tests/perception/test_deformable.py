"""The two deformable operators against their contracts."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ops
from hyperacc.guard import probe
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.deform_agg import samples as aggregation
from hyperacc.ops.perception.deform_attn import samples as attention
from tests.helpers import DEVICES, agree, close, upstream_vectors
from tests.ops.test_rejected_input import ON_THE_HOST

LEVELS = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3)
WILD = st.lists(st.sampled_from([float("nan"), float("inf"), -float("inf"), 3e38, -5e9, 70.0]), max_size=5)
BACKENDS = st.sampled_from(["cpu", "cpu", "cpu", "reference"])


def interpolate(rows, shape, start, where):
    """rows [S, C] at where [..., 2]: every pixel, weighted by a tent around it."""
    height, width = shape.tolist()
    where = torch.where(where.abs() < 50, where, 50)
    tents = [
        (1 - (where[..., axis, None] * size - 0.5 - torch.arange(size, device=where.device)).abs()).clamp(
            min=0
        )
        for axis, size in enumerate((width, height))
    ]
    pixels = rows[start : start + height * width].unflatten(0, (height, width))
    return torch.einsum("...x,...y,yxc->...c", *tents, pixels)


def attend(value, shapes, starts, locations, weights):
    out = value.new_zeros(*weights.shape[:3], value.shape[3])
    for b, m, level in itertools.product(*(range(weights.shape[axis]) for axis in (0, 2, 3))):
        samples = interpolate(value[b, :, m], shapes[level], starts[level], locations[b, :, m, level])
        out[b, :, m] += (samples * weights[b, :, m, level, :, None]).sum(1)
    return out.flatten(2)


def aggregate(features, shapes, starts, locations, weights):
    out = features.new_zeros(*weights.shape[:2], features.shape[2])
    for b, k, level in itertools.product(*(range(weights.shape[axis]) for axis in (0, 3, 4))):
        where = locations[b, :, :, k]
        samples = interpolate(features[b], shapes[k, level], starts[k, level], where)
        shares = weights[b, :, :, k, level].repeat_interleave(features.shape[2] // weights.shape[5], -1)
        out[b] += (samples * shares * ((where > 0) & (where < 1)).all(-1, keepdim=True)).sum(1)
    return out


def spoiled(arguments, wild, overlap):
    """With wild locations, and with levels that share rows, as Sparse4D's camera groups do."""
    with torch.no_grad():
        flat = arguments[3].view(-1)
        flat[: 3 * len(wild) : 3] = torch.tensor(wild[: len(flat[::3])]).to(flat)
    return *arguments[:2], arguments[2] // (1 + overlap), *arguments[3:]


@given(
    LEVELS,
    st.integers(1, 3),
    st.integers(0, 9),
    st.integers(1, 70),
    st.integers(1, 5),
    WILD,
    st.booleans(),
    BACKENDS,
)
def test_property_attention(levels, batch, queries, width, points, wild, overlap, backend):
    arguments = attention.arguments(
        Maker(torch.float32, seed=width), levels, batch, queries, 2, width, points
    )
    with use_backend(backend):
        agree(ops.ms_deform_attn, attend, *spoiled(arguments, wild, overlap))


@given(
    LEVELS,
    st.integers(0, 5),
    st.integers(1, 3),
    st.integers(1, 37),
    st.integers(1, 3),
    WILD,
    st.booleans(),
    BACKENDS,
)
def test_property_aggregation(levels, anchors, cameras, each, groups, wild, overlap, backend):
    views = 2, anchors, 3, cameras
    arguments = aggregation.arguments(Maker(torch.float32, seed=each), levels, views, each * groups, groups)
    with use_backend(backend):
        agree(ops.deformable_aggregation, aggregate, *spoiled(arguments, wild, overlap))


@pytest.mark.parametrize("size", [3, 4, 25, 100])
def test_property_samples_exactly_on_pixels_take_grid_samples_slope(size):
    steps = (((torch.arange(size) + 0.5) / size)[:, None] + torch.arange(-3, 4) / size).flatten()
    locations = torch.stack([steps, steps.flip(0)], -1).view(1, -1, 1, 1, 1, 2).requires_grad_()
    tables = torch.tensor([[size, size]]), torch.tensor([0])
    arguments = torch.randn(1, size * size, 1, 4), *tables, locations, torch.ones(locations.shape[:-1])
    actual = probe.evaluate(ops.ms_deform_attn, arguments)
    with use_backend("reference"):
        assert probe.disagreement(probe.evaluate(ops.ms_deform_attn, arguments), actual, 1e-5) is None


def small(device):
    make = Maker(torch.float32, device)
    return [
        (ops.ms_deform_attn, attend, attention.arguments(make, [(3, 4), (2, 2)], 1, 3, 1, 8, 2)),
        (ops.deformable_aggregation, aggregate, aggregation.arguments(make, [(3, 4)], (1, 2, 2, 2), 8, 2)),
    ]


def test_wild_locations_on_every_backend(device):
    for ours, theirs, arguments in small(device):
        agree(ours, theirs, *spoiled(arguments, [float("nan"), 3e38, -float("inf")], True))


@pytest.mark.parametrize("backend", ON_THE_HOST)
@pytest.mark.parametrize(
    ("table", "value"), [(1, 0), (1, -3), (1, 9), (1, 2**62), (2, -1), (2, 99), (2, 2**63 - 1)]
)
def test_property_levels_that_disagree_with_the_data_are_rejected(backend, table, value):
    for function, _, arguments in small(DEVICES[backend]):
        arguments[table].fill_(value)
        error = RuntimeError if backend == "triton" else IndexError
        with use_backend(backend), pytest.raises(error, match="fit in"):
            function(*arguments)


def test_shapes_that_disagree_are_named():
    for function, _, arguments in small("cpu"):
        with pytest.raises(ValueError, match=r"got \[1, \d+, "):
            function(*arguments[:3], arguments[3][:, :1], arguments[4])
        with pytest.raises(ValueError, match="level shapes must be"):
            function(arguments[0], arguments[1][:1], *arguments[2:])


def test_the_border_of_the_image_does_not_count_in_aggregation(device):
    features, shapes, starts, locations, weights = small(device)[1][2]
    for border in (0.0, 1.0):
        assert not ops.deformable_aggregation(features, shapes, starts, locations * 0 + border, weights).any()


def test_the_second_generation_of_aggregation_in_half_precision(device):
    features, shapes, starts, locations, weights = aggregation.arguments(
        Maker(torch.float16, device), [(3, 4), (2, 2)], (2, 3, 1, 2), 8, 2
    )

    def v2(features, locations, weights):
        tensors = (
            features.unflatten(1, (2, -1)),
            shapes[0].int(),
            starts[0].int(),
            locations[:, :, 0],
            weights[:, :, 0],
        )
        result = ops.deformable_aggregation(*tensors)
        assert result.dtype == torch.float32
        return result

    agree(
        v2, lambda f, *rest: aggregate(f, shapes, starts, *rest), features, locations, weights, tolerance=2e-3
    )


def test_upstream_vectors(device):
    case = {
        key: torch.tensor(v, device=device)
        for key, v in upstream_vectors("ms_deform_attn").items()
        if isinstance(v, list)
    }
    names = "value", "spatial_shapes", "level_start_index", "sampling_locations", "attention_weights"
    output = ops.ms_deform_attn(*(case[n].requires_grad_(case[n].is_floating_point()) for n in names))
    output.backward(case["grad_output"])
    close(output, case["output"])
    for name in (names[0], *names[3:]):
        close(case[name].grad, case[f"grad_{name}"])


def test_deterministic_algorithms_rule_out_the_atomic_kernels(monkeypatch):
    pytest.importorskip("triton")
    from hyperacc.ops.core import launch

    monkeypatch.setattr(launch, "run", lambda *_, **__: pytest.fail("a kernel was launched"))
    torch.use_deterministic_algorithms(True)
    with use_backend("triton"):
        for ours, theirs, arguments in small("cpu"):
            agree(ours, theirs, *arguments)
