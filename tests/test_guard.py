import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import hyperacc
from hyperacc.guard import probe, selftest, timing
from hyperacc.guard.cache import Cache
from hyperacc.hardware import devices
from hyperacc.ops.transformer.rmsnorm import cpu
from tests.helpers import assert_matches, feature, only, ran, randomized, tiny_llama, with_twin


def net():
    return randomized(nn.Sequential(nn.Linear(8, 16), nn.RMSNorm(16), nn.Dropout(0.5), nn.Linear(16, 4)))


def plant(monkeypatch, name, damage):
    original = getattr(cpu, name)
    monkeypatch.setattr(cpu, name, lambda *arguments: damage(original(*arguments), *arguments))


PLANTED = {
    "wrong output": ("forward", lambda _, outputs, *rest: outputs[0].mul_(1.001)),
    "wrong input gradient": ("backward", lambda grads, *rest: (grads[0] * 1.001, grads[1])),
    "wrong weight gradient": ("backward", lambda grads, *rest: (grads[0], grads[1].roll(1))),
    "nan": ("backward", lambda grads, *rest: (grads[0] * float("nan"), grads[1])),
    "raises": ("backward", lambda *_: 1 / 0),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_faulty_kernel_never_returns_a_result(fault, monkeypatch, log):
    plant(monkeypatch, *PLANTED[fault])
    model, stock = with_twin(net(), rmsnorm=True, strict=False)
    for _ in range(2):
        assert_matches(model, stock, lambda m: m(torch.randn(5, 8)), 0)
    assert (feature("rmsnorm")["status"], feature("rmsnorm")["calls"]) == ("reverted", 0)
    assert sum("kept the original RMSNorm" in line for line in log) == 1


def test_strict_raises_instead(monkeypatch):
    plant(monkeypatch, *PLANTED["wrong output"])
    with pytest.raises(hyperacc.StrictError, match="the output differs"):
        only(net(), rmsnorm=True)(torch.randn(5, 8))


@pytest.mark.parametrize(
    ("setting", "deterministic", "status"),
    [("auto", False, "skipped"), (True, False, "applied"), ("auto", True, "applied")],
)
def test_only_auto_drops_a_slow_kernel(setting, deterministic, status, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(devices, "perf_counter", lambda: next(clock))
    plant(monkeypatch, "forward", lambda *_: next(clock))  # so it takes two ticks, and the original one
    torch.use_deterministic_algorithms(deterministic)
    model, stock = with_twin(net(), rmsnorm=setting)
    for length in (1, 3, 9):
        assert_matches(model, stock, lambda m, length=length: m(torch.randn(1, length, 8)))
    assert feature("rmsnorm")["status"] == status


def test_a_win_on_a_bounded_part_counts_for_similar_sizes(monkeypatch):
    timed = []
    monkeypatch.setattr(timing, "time_share", lambda original, *_: timed.append(len(original()[0])) or 0.5)
    model = only(nn.RMSNorm(16), rmsnorm="auto")
    for rows in (4, 5, 7, 40_000, 4, 40_001, 400_000, 800_000):
        model(torch.randn(rows, 16))
    assert timed == [4, 20_000]
    assert feature("rmsnorm")["calls"] == 8


def test_a_loss_on_a_sample_is_tried_again_on_a_larger_one(monkeypatch):
    timed = []

    def loses_on_few_rows(original, *_):
        timed.append(len(original()[0]))
        return 0.5 if timed[-1] > 50_000 else 2.0

    monkeypatch.setattr(timing, "time_share", loses_on_few_rows)
    model = only(nn.RMSNorm(16), rmsnorm="auto")
    for rows in (100, 400_000):
        model(torch.randn(rows, 16))
    assert timed == [100, 25_000, 100_000]
    assert feature("rmsnorm")["calls"] == 1


def test_slow_first_rounds_are_not_taken_for_a_loss(monkeypatch):
    monkeypatch.setattr(type(devices.adapter("cpu")), "seconds", lambda _, work: work())
    seconds = itertools.chain([3e-3] * 4, itertools.repeat(5e-4))
    assert timing.time_share(lambda: 1e-3, lambda: next(seconds), torch.device("cpu")) == 0.5


def test_probing_leaves_no_trace():
    model = net()
    state = torch.get_rng_state()
    only(model, rmsnorm="auto")
    model[1](torch.ones(3, 16))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_first_use_during_validation(mode):
    model, stock = with_twin(net(), rmsnorm=True)
    with mode():
        model(torch.randn(5, 8))
    assert_matches(model, stock, lambda m: m(torch.randn(5, 8)))
    assert ran("rmsnorm")


def selective():
    return checkpoint.create_selective_checkpoint_contexts(
        [torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor]
    )


@pytest.mark.parametrize(
    "settings",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": selective}],
)
def test_first_use_under_activation_checkpointing(settings):
    if "context_fn" in settings and torch.__version__ < "2.5":
        pytest.skip("this torch has no selective checkpointing")
    model, stock = with_twin(net(), rmsnorm=True)
    wrap = functools.partial(checkpoint.checkpoint, **settings)
    assert_matches(model, stock, lambda m: wrap(m, torch.randn(5, 8, requires_grad=True)))
    assert ran("rmsnorm")


def test_non_finite_input_is_no_reason_to_fall_back():
    x = torch.randn(3, 16)
    x[0, 0] = float("nan")
    y = only(nn.RMSNorm(16), rmsnorm=True)(x)
    assert y.isnan().any(1).tolist() == [True, False, False]
    assert ran("rmsnorm")


def test_shift_compare_sees_a_kernel_that_goes_wrong_later(monkeypatch):
    model = only(nn.RMSNorm(16), rmsnorm=True, shift_compare=True)
    model(torch.randn(3, 16))
    assert feature("rmsnorm")["max_difference"] < 1e-5
    plant(monkeypatch, "forward", lambda _, outputs, *rest: outputs[0].add_(0.25))
    model(torch.randn(3, 16))
    assert feature("rmsnorm")["max_difference"] == pytest.approx(0.25, abs=1e-4)


def test_tracers_see_the_stock_model():
    model, stock = with_twin(net().eval(), rmsnorm=True, matmul=True)
    x = torch.randn(5, 8)
    graphs = [torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(model)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
        graphs += [torch.jit.trace(model, x), torch.jit.script(model)]
    for traced in graphs:
        assert "hyperacc::" not in str(traced.graph)
        torch.testing.assert_close(traced(x), stock(x))


@pytest.fixture
def self_tests(tmp_path, monkeypatch):
    """`self_tests(script)` makes that shell script the subprocess, and gives a reader of its runs."""
    pytest.importorskip("triton")
    monkeypatch.setattr(selftest, "_problems", {})

    def use(script):
        (program := tmp_path / "python").write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/runs\n{script}\n')
        program.chmod(0o755)
        monkeypatch.setattr("sys.executable", str(program))
        return lambda: (tmp_path / "runs").read_text().splitlines()

    return use


PASS_ALL = 'shift 3; for name; do echo "[\\"$name\\", null]"; done'


def ask(name="rms_norm", device="cpu"):
    selftest._problems.clear()  # as in a new process
    return selftest.problem(name, torch.device(device), Cache(Path("cache").absolute()))


def test_the_self_test_runs_in_a_subprocess_and_its_pass_is_kept(self_tests):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert ask("fast_gelu", device) is None
    self_tests("kill -SEGV $$")
    assert ask("fast_gelu", device) is None
    assert "self-test failed" in ask("rope", device)


def test_a_failure_holds_only_for_its_own_launch(self_tests, monkeypatch):
    runs = self_tests("exit 1")
    assert "exit status 1" in ask()
    assert "failed for another rank" in ask()
    monkeypatch.setenv("MASTER_PORT", "1")
    self_tests(PASS_ALL)
    assert (ask(), len(runs())) == (None, 2)


def test_ranks_that_ask_at_once_start_one_self_test(self_tests):
    runs = self_tests(f"sleep 0.3; {PASS_ALL}")
    test = functools.partial(selftest._test, ["rope"], torch.device("cpu"), Cache(Path("cache").absolute()))
    with ThreadPoolExecutor(3) as pool:
        assert [found.result() for found in [pool.submit(test) for _ in range(3)]] == [{"rope": None}] * 3
    assert len(runs()) == 1


def test_a_model_is_tested_before_its_first_call_and_a_crash_costs_one_kernel(self_tests, monkeypatch):
    runs = self_tests(
        'shift 3; for name; do [ $name = gated ] && kill -SEGV $$; echo "[\\"$name\\", null]"; done'
    )
    monkeypatch.setattr(devices.Cpu, "is_host", False)
    monkeypatch.setattr(devices.Cpu, "backend", lambda _: "triton")
    hyperacc.optimize(tiny_llama())
    assert [line.split()[3:] for line in runs()] == [
        ["cross_entropy", "gated", "rms_norm", "rope"],
        ["rms_norm", "rope"],
    ]
    assert [name for (name, _), problem in selftest._problems.items() if problem] == ["gated"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there Triton does not interpret CPU tensors")
def test_a_gpu_in_exclusive_mode_is_tested_in_this_process(self_tests):
    self_tests("echo 'CUDA-capable device(s) is/are busy or unavailable' >&2; exit 1")
    assert ask("expert_combine") is None


def test_tf32_widens_the_tolerance(monkeypatch):
    monkeypatch.setattr(devices.Cpu, "rounds_products", lambda _: True)
    assert probe.tolerance(torch.ones(1)) > 2.0**-10
