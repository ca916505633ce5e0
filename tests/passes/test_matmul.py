import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import hyperacc
from hyperacc.compat.torch.onednn import onednn_linear
from hyperacc.guard import timing
from hyperacc.hardware import native, topology
from hyperacc.ops.layers.matmul import gemm
from tests.helpers import (
    agree,
    as_stock,
    assert_matches,
    close,
    feature,
    on_threads,
    only,
    ran,
    routed,
    with_twin,
)


@pytest.fixture
def on_amd(monkeypatch):
    monkeypatch.setattr(topology, "cpu_identity", lambda: "vendor_id : AuthenticAMD")


def net():
    return nn.Sequential(nn.Linear(130, 1100), nn.ReLU(inplace=True), nn.Linear(1100, 70, bias=False))


def matrix(*shape, layout):
    if layout == "transposed":
        return torch.randn(*shape[:-2], shape[-1], shape[-2]).mT
    if layout == "expanded":
        return torch.randn(shape[-1]).expand(shape)
    return torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2] if layout == "strided" else torch.randn(shape)


sizes = st.integers(1, 90)
layouts = st.sampled_from(["plain", "transposed", "strided", "expanded"])


@given(st.sampled_from([(), (1,), (3,)]), sizes, sizes, sizes, layouts, layouts, st.booleans())
@example((), 530, 410, 600, "plain", "transposed", True)  # several blocks each way
@example((), 7, 9, 4100, "transposed", "plain", False)  # the threads share the terms
def test_the_kernel_matches_float64_on_any_number_of_threads(batch, m, n, k, left, right, biased):
    a, b = matrix(*batch, m, k, layout=left), matrix(*batch, k, n, layout=right)
    bias = torch.randn(2 * n)[::2] if biased else None
    alone, shared = (on_threads(count, lambda: gemm.multiply(a, b, bias)) for count in (1, 3))
    exact = a.double() @ b.double()
    close(alone.double(), exact + bias if biased else exact, 2e-5)
    assert torch.equal(alone, shared)
    start = torch.randn(alone.shape)
    close(gemm.multiply(a, b, add_to=start.clone()).double(), exact + start, 2e-5)


@pytest.mark.parametrize("kernel", ["ours", "oneDNN"])
@pytest.mark.parametrize("shape", [(5, 130), (2, 3, 130), (1, 130), (2100, 130)])
def test_each_float32_route_matches(shape, kernel, monkeypatch):
    if kernel == "oneDNN" and onednn_linear() is None:
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(native, "is_tuned", lambda: kernel == "ours")
    model, stock = with_twin(net(), matmul=True)
    x = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]).requires_grad_()
    assert_matches(model, stock, lambda m: m(x))
    close(
        torch.autograd.grad(model(x).sum(), x)[0], as_stock(lambda: torch.autograd.grad(stock(x).sum(), x)[0])
    )
    tensors = torch.randn(9, 48)[:, ::2], torch.randn(24, 40).t(), torch.randn(80)[::2]
    agree(F.linear, F.linear, *(t.requires_grad_() for t in tensors))
    assert ran("matmul")


@pytest.mark.skipif(not native.is_tuned(), reason="needs AVX2")
def test_the_out_forms_that_compiled_graphs_call():
    a, b, bias = torch.randn(2, 40, 2100), torch.randn(2, 2100, 24), torch.randn(24)
    expected = a.double() @ b.double()
    model = routed(matmul=True)
    close(torch.bmm(a, b, out=torch.empty(2, 40, 24)).double(), expected)
    close(torch.mm(a[0].t().contiguous().t(), b[0], out=(out := torch.empty(40, 24))).double(), expected[0])
    close(out.double(), expected[0])
    close(torch.addmm(bias, a[0], b[0], out=out).double(), expected[0] + bias)
    assert feature("matmul")["calls"] == 3
    close(torch.mm(a[0], b[0], out=torch.empty(0)).double(), expected[0])
    close(torch.mm(a[0], b[0], out=torch.empty(24, 40).t()).double(), expected[0])
    assert feature("matmul")["calls"] == 3
    del model


def test_it_reaches_functions_and_gpt2s_conv1d():
    from transformers.pytorch_utils import Conv1D

    model, stock = with_twin(Conv1D(40, 24), matmul=True)
    assert_matches(model, stock, lambda m: m(torch.randn(2, 5, 24, requires_grad=True)))
    assert feature("matmul")["calls"] == 3
    agree(torch.matmul, torch.matmul, *(torch.randn(3, 9, 9, requires_grad=True) for _ in "ab"))
    assert feature("matmul")["calls"] == 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_widening_matches_under_autocast(dtype, monkeypatch):
    monkeypatch.setattr(timing, "time_share", lambda *_: 0.5)
    monkeypatch.setattr(gemm, "_BLOCK", 100)
    model, stock = with_twin(nn.Sequential(nn.Linear(130, 210), nn.Linear(210, 110)), matmul=True)
    assert_matches(model, stock, torch.autocast("cpu", dtype)(lambda m: m(torch.randn(2, 3, 130))), 1e-2)
    assert ran("matmul")


@pytest.mark.parametrize(("share", "status"), [(0.4, "applied"), (1.1, "skipped")])
def test_auto_uses_it_only_where_it_keeps_up(share, status, on_amd, monkeypatch):
    monkeypatch.setattr(timing, "time_share", lambda *_: share)
    model = only(net(), matmul="auto")
    model(torch.randn(64, 130)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert feature("matmul")["status"] == status


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
@pytest.mark.parametrize(("dtype", "tried"), [(torch.float32, False), (torch.bfloat16, True)], ids=str)
def test_on_intel_auto_spends_no_timing_on_float32(dtype, tried, monkeypatch):
    timed = []
    monkeypatch.setattr(topology, "cpu_identity", lambda: "vendor_id : GenuineIntel")
    monkeypatch.setattr(timing, "time_share", lambda *_: timed.append(1) or 0.5)
    only(nn.Linear(256, 256, dtype=dtype), matmul="auto")(torch.randn(256, 256, dtype=dtype))
    assert (bool(timed), bool(feature("matmul")["calls"])) == (tried, tried)


def test_lengths_that_vary_are_timed_once_for_each_power_of_two(on_amd, monkeypatch):
    timed = []
    monkeypatch.setattr(timing, "time_share", lambda *_: timed.append(1) or 0.5)
    model = only(nn.Linear(256, 256), matmul="auto")
    for length in range(129, 257, 9):
        model(torch.randn(length, 256))
    assert (len(timed), feature("matmul")["calls"]) == (1, 15)


def test_gradient_penalty():
    model, stock = with_twin(net(), matmul=True)
    x = torch.randn(4, 130, requires_grad=True)
    assert_matches(model, stock, lambda m: torch.autograd.grad(m(x).square().sum(), x, create_graph=True)[0])
    assert ran("matmul")


@pytest.mark.parametrize(
    "call",
    [
        lambda a: torch.addmm(a[0], a, a, beta=0.5),
        lambda a: torch.addmm(a, a, a),
        lambda a: a.to_sparse() @ a,
        lambda a: a.long() @ a.long(),
        lambda a: a[:, :0] @ a[:0],
        lambda a: torch.mm(a, a, out=torch.empty(0)),
    ],
    ids=["factor", "matrix bias", "sparse", "integers", "empty", "out"],
)
def test_other_forms_stay_with_torch(call):
    a = torch.randn(9, 9) * 3
    expected = call(a)
    _kept = routed(matmul=True)
    assert torch.equal(call(a), expected) and feature("matmul")["calls"] == 0


def test_a_lazily_negated_matrix_keeps_its_sign():
    a = torch.randn(9, 9, dtype=torch.complex64).conj().imag
    expected = a @ a.abs()
    _kept = routed(matmul=True)
    close(a @ a.abs(), expected)


def test_the_users_dtype_error_passes():
    with pytest.raises(RuntimeError, match="same dtype"):
        only(net(), matmul=True)(torch.randn(4, 130).double())


def test_a_wrong_kernel_is_caught(monkeypatch):
    multiply = gemm.multiply
    monkeypatch.setattr(native, "is_tuned", lambda: True)
    monkeypatch.setattr(gemm, "multiply", lambda *args: multiply(*args) * 1.001)
    with pytest.raises(hyperacc.StrictError, match="kept torch's addmm: the output differs"):
        only(net(), matmul=True)(torch.randn(4, 130))
