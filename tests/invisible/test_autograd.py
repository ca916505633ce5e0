"""What autograd saves, and what modes, tracers and checkpointing see, is stock's."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import hyperacc
from hyperacc.compat.torch import dispatcher
from hyperacc.passes.model import overrides
from tests.helpers import Mixed, assert_matches, feature, images, needs, only, python, ran, with_twin
from tests.invisible.models import Attention, Mlp, Norm, same_as_stock


def block():
    return nn.Sequential(Norm(), Attention(0.1), Mlp(), nn.GELU("tanh"))


def warmed(optimize):
    model, x = optimize(block()), torch.randn(2, 9, 16)
    model(x).sum().backward()
    return model, x


class Quantize(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 0.5 if function in (F.linear, F.silu, torch.rsqrt) else result


class Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(str(op))
        return op(*args, **(kwargs or {}))


def under_a_function_mode(optimize):
    model, x = warmed(optimize)
    with Quantize():
        return model(x)


def under_a_dispatch_mode(optimize):
    model, x = warmed(optimize)
    with Record() as mode:
        F.cross_entropy(model(x)[0], torch.arange(9)).backward()
    return mode.seen


def counting_flops(optimize):
    model, x = warmed(optimize)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def tracing(optimize):
    model, x = warmed(optimize)
    graph = make_fx(model)(x)
    return graph.code, graph(x * 2)


@pytest.mark.parametrize("case", [under_a_function_mode, under_a_dispatch_mode, counting_flops, tracing])
def test_modes_see_stocks_operators(case):
    same_as_stock(case)
    assert ran("matmul") and ran("rmsnorm") and ran("gated_mlp") and ran("attention")


@pytest.mark.parametrize(
    "style", ["reentrant", "plain", pytest.param("selective", marks=needs("torch", "2.5"))]
)
def test_checkpointing_recomputes_what_forward_ran(style):
    how = {"use_reentrant": style == "reentrant"}
    if style == "selective":
        how["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(
            [torch.ops.aten.addmm.default]
        )

    def case(optimize):
        first, second, rest = optimize(nn.ModuleList([nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3), block()]))
        x = images()[0].requires_grad_()
        y = checkpoint.checkpoint(lambda t: rest(second(first(t)).view(4, 16, 16)), x, **how)
        y.square().sum().backward()
        return y, x.grad, first.weight.grad

    same_as_stock(case)
    assert ran("conv") and ran("rmsnorm") and ran("attention")


@pytest.mark.parametrize(
    ("name", "build", "dtype"),
    [
        ("rmsnorm", Norm, torch.bfloat16),
        ("matmul", lambda: nn.Linear(16, 16).requires_grad_(False), torch.float32),
        ("gated_mlp", lambda: Mlp().requires_grad_(False), torch.float32),
    ],
)
def test_a_residual_added_in_place(name, build, dtype):
    def case(optimize):
        layer, leaf = optimize(build().to(dtype)), torch.randn(8, 16, dtype=dtype, requires_grad=True)
        x = leaf * 1
        x += layer(x)
        x.sum().backward()
        return leaf.grad

    same_as_stock(case, 3e-2)
    assert ran(name)


WRITES = {
    "masked": lambda logits: lambda: logits[:, 0].fill_(-1e9),
    "data": lambda logits: lambda: logits.data.mul_(2),
    "numpy": lambda logits: lambda: logits.detach().numpy().fill(0),
    "an earlier array": lambda logits: functools.partial(logits.detach().numpy().fill, 0),
}


@pytest.mark.parametrize("classes", [40, 10_000], ids=["copied", "copied on write"])
@pytest.mark.parametrize("write", WRITES)
def test_logits_written_to_after_the_loss(write, classes):
    def case(optimize):
        layer = optimize(nn.Linear(16, classes))
        logits = layer(torch.randn(8, 16))
        edit = WRITES[write](logits)
        loss = F.cross_entropy(logits, torch.arange(8))
        with torch.no_grad():
            edit()
        loss.backward()
        return layer.weight.grad, logits

    same_as_stock(case)
    assert ran("cross_entropy")


@needs("torch", "2.14")
def test_logits_that_nobody_writes_to_are_not_copied():
    layer = only(nn.Linear(16, 10_000), cross_entropy=True)
    for _ in range(2):
        logits = layer(torch.randn(8, 16))
        with torch.profiler.profile(profile_memory=True) as profile:
            F.cross_entropy(logits, torch.arange(8))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < logits.nbytes


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_routes_save_exactly_what_stock_saves(frozen, autocast):
    def case(optimize):
        layers = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Linear(8, 8), nn.Dropout()
        model, saved = optimize(nn.Sequential(*layers).requires_grad_(not frozen)), []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with hooks, torch.autocast("cpu", enabled=autocast):
            model(model(torch.randn(2, 16, 8, 8, requires_grad=True)))
        return [(t.shape, t.stride(), t.dtype) for t in saved], len({t.data_ptr() for t in saved})

    same_as_stock(case)
    assert ran("matmul") and ran("batchnorm")


def test_an_override_that_serves_nothing_is_taken_out_and_looks_again(monkeypatch):
    if not dispatcher.HANDS_OUT_KERNELS:
        pytest.skip("with this torch, overrides stay")
    model = only(nn.Linear(4, 4).double(), matmul="auto")
    optimizer, installed = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(5):
        model(torch.ones(2, 4).double()).sum().backward()
        optimizer.step()
        installed.append(("addmm", None) in overrides._chains)
    assert installed == [True, False, False, False, True]
    model.float()(torch.ones(2, 4))
    assert ran("matmul")


def test_a_kernel_is_taken_out_while_another_thread_calls_it():
    if not dispatcher.HANDS_OUT_KERNELS:
        pytest.skip("with this torch, overrides stay")
    done = python("""
        import threading, torch
        from hyperacc.compat.torch import dispatcher

        a, stop = torch.ones(4, 4), threading.Event()
        def work():
            while not stop.is_set():
                a @ a
        threading.Thread(target=work).start()
        for _ in range(1000):
            remove = dispatcher.override_below_autograd("mm", lambda stock, *args: stock(*args))
            a @ a
            remove()
        stop.set()
        print("alive")
    """)
    assert done.stdout == "alive\n"


def test_routes_serve_other_threads_and_end_with_undo():
    layer, x = only(nn.Linear(16, 16), matmul=True), torch.ones(4, 16)
    thread = threading.Thread(target=layer, args=(x,))
    thread.start(), thread.join()
    hyperacc.undo()
    layer(x)
    assert feature("matmul")["calls"] == 1


def test_a_torch_that_does_not_hand_out_its_kernels(monkeypatch):
    monkeypatch.setattr(dispatcher, "HANDS_OUT_KERNELS", False)
    model, stock = with_twin(Mixed(), matmul=True, batchnorm=True)
    assert_matches(model, stock, lambda m: m(images()[0]), 1e-4)
    assert ran("matmul") and ran("batchnorm")
    assert (torch.ones(2, 3, device="meta") @ torch.ones(3, 4, device="meta")).shape == (2, 4)
