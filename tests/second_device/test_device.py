"""The simulated device follows CUDA's rules, and counts what it is asked to do."""

import threading

import pytest
import torch
import torch.nn.functional as F

from hyperacc import ops
from tests.helpers import close
from tests.second_device import KIND, watch

pytestmark = pytest.mark.second_device


def whats(entries):
    return [entry.what for entry in entries]


@pytest.mark.parametrize("other", ["cpu", f"{KIND}:1"])
def test_a_tensor_on_another_device_is_refused(other):
    x = torch.ones(2, 2, device=KIND)
    for function in (torch.add, torch.mm, lambda *pair: torch.cat(pair)):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            function(x, torch.ones(2, 2, device=other))
    assert (x * torch.tensor(3.0)).tolist() == [[3, 3], [3, 3]]
    with pytest.raises(TypeError, match="convert sim:0 device type tensor to numpy"):
        x.numpy()


def test_results_stay_on_their_arguments_device():
    x = torch.arange(4.0, device=f"{KIND}:1")
    results = x + 1, x.sort().indices, torch.add(x, x, out=x.new_empty(0)), x.clone().resize_(64)
    assert {result.device for result in results} == {x.device} and torch.sim.current_device() == 0
    assert results[2].tolist() == [0, 2, 4, 6]


def test_launches_are_counted_and_views_are_not():
    x = torch.ones(4, 4, device=KIND)
    with watch() as seen:
        (x @ x.t()).view(16)[2:].relu_()
        torch._foreach_add_([x, x.t()], 1)
    assert seen.launches == {"mm": 1, "relu_": 1, "_foreach_add_": 1} and not seen.waits


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.sum().item(), ["_local_scalar_dense"]),
        (lambda x: x.tolist(), ["download"]),
        (lambda x: x[x > 1], ["nonzero"]),
        (lambda x: x[[0, 2]], ["upload"]),
        (lambda x: x.new_tensor([1, 2]), ["upload"]),
        (lambda x: x.repeat_interleave(x.long(), output_size=6), []),
        (lambda x: torch.sim.synchronize(), ["synchronize sim:0"]),
    ],
)
def test_a_wait_is_recorded_with_its_line(action, waits):
    x = torch.arange(4.0, device=KIND)
    with watch() as seen:
        action(x)
    assert seen.waits == [(what, __file__, action.__code__.co_firstlineno) for what in waits]


def test_uploads_are_told_apart():
    x = torch.ones(4)
    with watch() as seen:
        x.pin_memory()[1:].to(KIND, non_blocking=True)
        x.to(KIND, non_blocking=True)
        x.pin_memory().to(KIND)
    assert whats(seen.uploads) == ["pinned", "pageable", "pinned"]
    assert [wait.code for wait in seen.waits] == ["x.pin_memory().to(KIND)"]


def test_memory_that_was_not_written_or_not_waited_for_holds_nan():
    assert torch.empty(3, device=KIND).isnan().all()
    download = torch.ones(3, device=KIND).to("cpu", non_blocking=True)
    assert download.isnan().all()
    torch.sim.synchronize()
    assert download.tolist() == [1, 1, 1]


def test_each_device_counts_its_own_bytes():
    before = [torch.sim.memory_allocated(index) for index in range(2)]
    torch.sim.reset_peak_memory_stats(1)
    kept = torch.ones(100, device=f"{KIND}:1") + 1
    assert torch.sim.memory_allocated(0) <= before[0]
    assert torch.sim.memory_allocated(1) == before[1] + kept.nbytes
    assert torch.sim.max_memory_allocated(1) == before[1] + 2 * kept.nbytes


@pytest.mark.parametrize("draw", [torch.rand_like, lambda x: F.dropout(x, 0.5)])
def test_each_device_has_a_generator_of_its_own(draw):
    x, host, other = torch.ones(64, device=KIND), torch.get_rng_state(), torch.sim.get_rng_state(1)
    first, second = draw(x), draw(x)
    assert torch.equal(torch.get_rng_state(), host) and torch.equal(torch.sim.get_rng_state(1), other)
    torch.manual_seed(0)
    assert torch.equal(draw(x), first) and not torch.equal(first, second)
    assert not torch.equal(draw(x.cpu()), first.cpu())


def test_a_hosts_generator_is_refused():
    with pytest.raises(RuntimeError, match="device type for generator but found 'cpu'"):
        torch.rand(2, device=KIND, generator=torch.Generator())


def test_backward_runs_on_autograds_own_thread():
    x, threads = torch.ones(2, device=KIND, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert x.grad.tolist() == [2, 2] and threads != [threading.get_ident()]


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_has_cudas_lists(half):
    x = torch.ones(2, 2, device=KIND)
    with torch.autocast(KIND, half):
        y = x @ x
        dtypes = [result.dtype for result in (y, y.pow(2), y.softmax(0), torch.addcmul(y, y, x), y.relu())]
    assert dtypes == [half, torch.float32, torch.float32, torch.float32, half]


def test_attention_with_dropout_is_one_kernel_whose_backward_has_the_same_mask():
    q, k = (torch.randn(2, heads, 8, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2))
    # With the identity as its values, attention returns its weights, in which the mask shows.
    v, grad = torch.eye(8, dtype=torch.float64).repeat(2, 2, 1, 1).requires_grad_(), torch.randn(2, 4, 8, 8)
    settings = {"is_causal": True, "enable_gqa": True}
    inputs = [tensor.to(KIND, torch.float32) for tensor in (q, k, v)]
    with watch() as seen:
        output = F.scaled_dot_product_attention(*inputs, dropout_p=0.5, **settings)
    assert seen.launches == {"attention": 1}
    weights = F.scaled_dot_product_attention(q, k, v.detach(), **settings) * (output.cpu() != 0) * 2
    expected = weights @ v.repeat_interleave(2, 1)
    close(output.cpu().double(), expected)
    grads = [torch.autograd.grad(result, (q, k, v), grad.to(result)) for result in (output, expected)]
    for actual, wanted in zip(*grads, strict=True):
        close(actual, wanted)


def test_a_compiled_graph_counts_its_products_and_what_is_fused_between_them(fresh_compiler):
    def function(x):
        return ((x.sin() + 1) @ x.t()).relu().sum(0)

    x, compiled = torch.randn(4, 4, device=KIND), torch.compile(function, backend=KIND)
    close(compiled(x), function(x))
    with watch() as seen:
        compiled(x)
    assert seen.launches == {"compiled:library": 1, "compiled:fused": 2}


def test_an_operator_of_ours_launches_its_triton_kernel_on_its_arguments_device():
    pytest.importorskip("triton")
    x, weight = torch.randn(3, 8), torch.randn(8)
    inputs = x.to(f"{KIND}:1"), weight.to(f"{KIND}:1")
    with watch() as seen:
        result = ops.rms_norm(*inputs, 1e-6)
    assert [name.partition(".")[0] for name in seen.launches.elements()] == ["triton:rmsnorm"]
    close(result.cpu(), F.rms_norm(x, (8,), weight, 1e-6))
