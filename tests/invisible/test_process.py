"""Probes disturb no thread, forked child or trace, and cost no memory."""

import sys
import textwrap
import threading

import pytest
import torch
from torch import nn

import hyperacc
from hyperacc.guard import timing
from tests.helpers import feature, python, ran, run, tiny_llama
from tests.invisible.models import Attention, Mlp, Norm


def under_hyperacc_run(code):
    return run("hyperacc", "run", "--", sys.executable, "-c", textwrap.dedent(code))


def test_numbers_that_another_thread_draws_during_a_probe_are_not_repeated(monkeypatch):
    drawn = []

    def draw_elsewhere(*_):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand((), dtype=torch.float64).item()))
        thread.start(), thread.join()
        return 0.5

    monkeypatch.setattr(timing, "time_share", draw_elsewhere)
    hyperacc.optimize(nn.Sequential(Norm(), Mlp(), Attention()))(torch.ones(2, 9, 16)).sum().backward()
    assert len(set(drawn)) == len(drawn) > 5


def test_a_child_forked_before_training_does_not_hang():
    code = """
        import multiprocessing, torch, hyperacc
        from tests.invisible.models import Mlp, Norm

        model = hyperacc.optimize(torch.nn.Sequential(Mlp(width=8, inner=11008), Norm(8)))
        work = lambda: model(torch.randn(64, 8)).sum().backward()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start(), child.join(90)
        print(child.exitcode)
        child.kill()
    """
    assert python(code, env={"OMP_NUM_THREADS": "2"}).stdout == "0\n"


def test_a_constructor_that_calls_its_layers_traces_them_and_tests_their_types():
    done = under_hyperacc_run("""
        import torch, hyperacc
        from torch import nn

        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.RMSNorm(30), nn.GELU("tanh"), nn.Linear(30, 512)
        body, kinds, x = nn.Sequential(*layers).eval(), [*map(type, layers)], torch.zeros(1, 3, 32, 32)
        for _ in range(2):  # before the model is taken, and after
            if hasattr(torch.jit, "trace"):
                assert "hyperacc::" not in str(torch.jit.trace(body, x, check_trace=False).inlined_graph)
            body(x)
        print([*map(type, body)] == kinds, hyperacc.report().features["channels_last"].calls)
    """)
    assert done.stdout == "True 1\n"


def largest_tensor(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return max(event.self_cpu_memory_usage for event in profile.events() if "aten::" in event.name)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(1024, 16000), (16, 1024)),
        (lambda: nn.Conv2d(64, 64, 3, padding=1), (8, 64, 128, 128)),
        (lambda: nn.BatchNorm2d(64), (8, 64, 128, 128)),
        (lambda: Norm(1024), (8192, 1024)),
    ],
    ids=["matmul", "conv", "batchnorm", "rmsnorm"],
)
def test_timing_holds_no_tensor_of_the_jobs_size(build, shape, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        timing, "time_share", lambda *works: sizes.extend(map(largest_tensor, works[:2])) or 0.5
    )
    hyperacc.optimize(build())(torch.ones(shape))
    assert 0 < max(sizes) <= 12 << 20


def test_the_peak_of_the_first_steps_stays_near_stocks():
    code = """
        import sys, psutil, torch, hyperacc
        from torch import nn
        from hyperacc.hardware import limits

        model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(True), nn.Conv2d(64, 64, 3, padding=1))
        x = torch.randn(6, 64, 160, 160)
        hyperacc.optimize(model)
        before = psutil.Process().memory_info().rss
        for _ in range(2):
            model(x).sum().backward()
        print((limits.peak_resident() - before) >> 20)
    """
    stock, ours = (int(python(code, env={"HA_DISABLE": flag}).stdout) for flag in ("1", None))
    assert ours < 1.1 * stock + 60


def test_where_the_original_does_not_fit_the_replacement_is_used(monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(timing, "time_share", out_of_memory)
    model, tokens = (
        hyperacc.optimize(tiny_llama(), all=False, cross_entropy="auto"),
        torch.arange(24).view(2, 12),
    )
    model(tokens, labels=tokens).loss.backward()
    assert ran("cross_entropy") and "without timing" in feature("cross_entropy")["reason"]


def test_a_large_vocabulary_is_timed_on_a_few_rows(monkeypatch):
    sizes = []
    monkeypatch.setattr(timing, "time_share", lambda *works: sizes.append(largest_tensor(works[0])) or 0.5)
    model = hyperacc.optimize(tiny_llama(vocab_size=64_000), all=False, cross_entropy="auto")
    tokens = torch.arange(256).view(1, 256)
    model(tokens, labels=tokens)
    assert ran("cross_entropy") and 0 < max(sizes) <= 16 * 64_000 * 4
