"""What every operator must do. An operator joins by having samples."""

import pytest
import torch
from torch import Tensor

from hyperacc.guard import probe
from hyperacc.hardware.backends import backend_for, use_backend
from hyperacc.ops.core import selftest
from hyperacc.ops.core.operator import OPERATORS
from hyperacc.ops.core.samples import Maker
from tests.helpers import DEVICES, close, needs, on_threads

BACKENDS = [name for name in DEVICES if name != "reference"]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}

every_sample = pytest.mark.parametrize(
    ("operator", "sample"),
    [
        pytest.param(operator, sample, id=f"{name}-{sample.name}")
        for name, operator in OPERATORS.items()
        for sample in operator.module("samples").SAMPLES
    ],
)
every_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
DIFFERENTIABLE = {
    name: operator for name, operator in OPERATORS.items() if name not in ("voxel_cells", "box_iou_rotated")
}
#: These call torch's matrix products, whose order of addition depends on the threads and on the processor.
ON_TORCHS_PRODUCTS = ("linear_cross_entropy", "modulated_deform_conv2d")
#: Older torch has no second derivative of grid_sample, on which these references rest.
SAMPLING = dict.fromkeys(("ms_deform_attn", "deformable_aggregation"), needs("torch", "2.14"))
every_differentiable = pytest.mark.parametrize(
    "operator",
    [pytest.param(op, id=name, marks=SAMPLING.get(name, ())) for name, op in DIFFERENTIABLE.items()],
)
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def first_sample(operator, dtype=torch.float32):
    return operator.module("samples").SAMPLES[0].arguments(Maker(dtype))


def is_float(value):
    return isinstance(value, Tensor) and value.is_floating_point()


def changed(arguments, change):
    return [
        change(a.detach()).requires_grad_(a.requires_grad) if isinstance(a, Tensor) else a for a in arguments
    ]


def exact(operator, arguments, grads):
    """Outputs and gradients of the reference in float64."""
    wide = changed(arguments, lambda t: t.double() if t.is_floating_point() else t)
    return probe.evaluate(operator.reference, wide, lambda _: [g.double() for g in grads])


def check(operator, arguments, backend, tolerance, layout=lambda t: t):
    arguments = changed(arguments, layout)
    expected_types = probe.evaluate(operator.reference, arguments)
    outputs = probe.as_tuple(operator.reference(*arguments))
    grads = [layout(g) for g in probe.random_grads([y for y in outputs if y.requires_grad])]
    watched = [t for t in (*arguments, *grads) if isinstance(t, Tensor)]
    before = [t.detach().clone() for t in watched]
    with use_backend(backend):
        tensors = [a for a in arguments if isinstance(a, Tensor)]
        assert backend_for(*tensors) == (backend if all(t.numel() for t in tensors) else "reference")
        actual = probe.evaluate(operator, arguments, lambda _: grads)
    for got, like, want in zip(actual, expected_types, exact(operator, arguments, grads), strict=True):
        assert got.dtype == like.dtype
        close(got.double(), want.double(), tolerance)
    assert all(map(torch.equal, watched, before)), "an input or an incoming gradient was overwritten"


@every_sample
@every_backend
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_values_and_gradients_match_float64(operator, sample, backend, dtype):
    if dtype not in operator.dtypes:
        pytest.skip("its public function casts this dtype")
    check(operator, sample.arguments(Maker(dtype, DEVICES[backend])), backend, TOLERANCE[dtype])


def sliced(t):
    return torch.stack([t, t, t], -1)[..., 1]


def transposed(t):
    axes = list(range(t.dim()))[::-1]
    return t.permute(axes).contiguous().permute(axes)


def expanded(t):
    # A matrix keeps its rows: with equal rows as a weight, the true gradient is zero.
    return t[:1].expand(t.shape) if t.dim() not in (0, 2) and t.numel() else t


@every_sample
@every_backend
@pytest.mark.parametrize("layout", [sliced, transposed, expanded])
def test_any_strides(operator, sample, backend, layout):
    check(operator, sample.arguments(Maker(torch.float32, DEVICES[backend])), backend, 1e-5, layout)


@every_operator
def test_opcheck(operator):
    assert set(torch.library.opcheck(operator.registered, first_sample(operator)).values()) == {"SUCCESS"}


@every_operator
def test_one_graph_under_compile(operator, fresh_compiler):
    arguments = first_sample(operator)
    compiled = torch.compile(lambda *a: operator(*a), backend="aot_eager", fullgraph=True)
    for got, want in zip(
        probe.evaluate(compiled, arguments), probe.evaluate(operator, arguments), strict=True
    ):
        close(got, want)


@every_differentiable
def test_double_backward(operator):
    def penalty(function):
        def run(*arguments):
            inputs = [a for a in arguments if is_float(a) and a.requires_grad]
            loss = sum(y.sin().sum() for y in probe.as_tuple(function(*arguments)) if y.requires_grad)
            return sum(g.square().sum() for g in torch.autograd.grad(loss, inputs, create_graph=True))

        return probe.evaluate(run, first_sample(operator))

    for got, want in zip(penalty(operator), penalty(operator.reference), strict=True):
        close(got, want, 1e-4)


@every_differentiable
def test_function_transforms_and_batched_gradients(operator):
    x, *rest = first_sample(operator)

    def total(x):
        return probe.as_tuple(operator(x, *rest))[0].sin().sum()

    (expected,) = torch.autograd.grad(total(x), x)
    close(torch.func.grad(total)(x.detach()), expected, 1e-4)
    (batched,) = torch.autograd.grad(total(x), x, torch.tensor([1.0, 2.0]), is_grads_batched=True)
    close(batched[1], 2 * expected, 1e-4)


@every_operator
def test_float64_and_meta_take_the_reference(operator):
    wide = changed(first_sample(operator), lambda t: t.double() if t.is_floating_point() else t)
    expected = probe.as_tuple(operator.reference(*wide))[0]
    assert torch.equal(probe.as_tuple(operator(*wide))[0], expected)
    assert probe.as_tuple(operator(*changed(wide, lambda t: t.to("meta"))))[0].shape == expected.shape


@every_sample
def test_results_do_not_depend_on_the_thread_count(operator, sample):
    arguments = sample.arguments(Maker(torch.float32))
    alone = probe.evaluate(operator, arguments)
    shared = on_threads(3, lambda: probe.evaluate(operator, arguments))
    for got, want in zip(shared, alone, strict=True):
        if operator.name in ON_TORCHS_PRODUCTS:
            close(got, want)
        else:
            torch.testing.assert_close(got, want, rtol=0, atol=0)


@every_operator
@pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")
def test_the_self_test_passes(operator):
    assert selftest.run_samples(operator.name, DEVICES["triton"]) is None
