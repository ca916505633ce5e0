import inspect

import pytest
import torch
from torch import nn

import hyperacc
from tests.helpers import Mixed, assert_matches, feature, images, needs, only, python, tiny_llama, with_twin

pytestmark = pytest.mark.usefixtures("fresh_compiler")
EAGER = {"compile": True, "compile_backend": "eager"}


class Broken(nn.Module):
    """Two graphs, with BatchNorm in the first."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.norm(x)
        torch._dynamo.graph_break()
        return self.linear(x).sin()


def sample(model):
    return model(torch.randn(6, 4))


def use_backend(monkeypatch, backend):
    monkeypatch.setattr("hyperacc.compat.torch.compiler.compile_backend", lambda name, mode: backend)


def test_auto_leaves_cpu_models_eager():
    hyperacc.optimize(Mixed())
    assert feature("compile") == feature("compile") | {"status": "skipped", "calls": 0}
    assert feature("compile")["reason"] == "auto leaves CPU models eager; set compile=True"


def test_inductor_matches():
    model, stock = with_twin(nn.Sequential(nn.Linear(4, 8), nn.RMSNorm(8)), compile=True, rmsnorm=True)
    assert_matches(model, stock, sample)
    assert feature("compile")["graphs"] == 1


@pytest.mark.parametrize(
    ("build", "call", "regions"),
    [
        (Mixed, lambda m: m(images()[0]), 1),
        (tiny_llama, lambda m: m(x := torch.randint(96, (2, 8)), labels=x).loss, 2),
    ],
    ids=["mixed", "llama"],
)
def test_the_default_set_breaks_no_graph_and_causes_no_recompile(build, call, regions):
    model, stock = with_twin(
        build(), all=True, compile=True, compile_backend="aot_eager", compile_fullgraph=True
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(3):
        assert_matches(model, stock, call)
        optimizer.step()
    assert (feature("compile")["graphs"], feature("compile")["calls"]) == (1, 3 * regions)
    assert "left to the compiler" in feature("gated_mlp" if regions > 1 else "rmsnorm")["reason"]
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)


def test_a_failing_second_graph_falls_back_alone(monkeypatch):
    seen = []
    use_backend(monkeypatch, lambda graph, inputs: 1 / 0 if seen else seen.append(1) or graph.forward)
    model, stock = with_twin(Broken(), compile=True, strict=False)
    assert_matches(model, stock, sample, 0)
    assert (feature("compile")["status"], feature("compile")["graphs"]) == ("applied", 1)
    assert "ZeroDivisionError" in feature("compile")["reason"]


def test_a_failing_backward_compilation_falls_back(monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    use_backend(monkeypatch, aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=lambda *_: 1 / 0))
    model, stock = with_twin(Broken(), compile=True, strict=False)
    assert_matches(model, stock, sample, 0)
    assert feature("compile")["status"] == "reverted"


def test_strict_raises_when_a_graph_fails(monkeypatch):
    use_backend(monkeypatch, lambda *_: 1 / 0)
    with pytest.raises(hyperacc.StrictError, match="ZeroDivisionError"):
        sample(only(Broken(), compile=True))


@needs("torch", "2.10")
def test_a_missing_compiler(tmp_path):
    code = """
        import torch
        from tests.helpers import *
        model, stock = with_twin(Mixed(), compile=True, strict=False)
        assert_matches(model, stock, lambda m: m(images()[0]))
        print(feature("compile"))
    """
    printed = python(code, env={"CXX": "/nowhere/c++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}).stdout
    assert "'reverted'" in printed
    assert "compiler" in printed


def test_fullgraph_with_a_break_runs_eagerly():
    model, stock = with_twin(Broken(), **EAGER, compile_fullgraph=True, strict=False)
    assert_matches(model, stock, sample, 0)
    assert feature("compile")["status"] == "reverted"


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_users_error_passes_unchanged(fullgraph):
    model = only(nn.Sequential(nn.Linear(3, 3)), **EAGER, compile_fullgraph=fullgraph)
    with pytest.raises(RuntimeError, match=r"^(addmm: )?mat1 and mat2 shapes cannot be multiplied") as error:
        sample(model)
    assert type(error.value) is RuntimeError


class Changing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, repeats):
        for _ in range(repeats):
            x = self.linear(x).tanh()
        return x


def test_recompiles_are_bounded_and_announced_once(log):
    model, stock = with_twin(Changing(), **EAGER)
    for n in range(1, 31):
        assert_matches(model, stock, lambda m, n=n: m(torch.randn(n, 4), n))
    assert feature("compile")["graphs"] <= 10
    (warning,) = [line for line in log if line.startswith("WARNING")]
    assert "Changing.forward keeps recompiling" in warning
    assert "args[1]" in warning or "repeats" in warning


def test_explain_gives_cause_and_line():
    model = only(Broken(), **EAGER, compile_explain=True)
    model(torch.randn(6, 4)), model(torch.randn(7, 4))
    assert "test_compile.py:" in feature("compile")["graph_breaks"][0]
    assert "size mismatch" in feature("compile")["recompiles"][0]


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2), (False, 3)])
def test_dynamic_shapes(dynamic, graphs):
    model = only(nn.Sequential(nn.Linear(4, 4)), **EAGER, compile_dynamic=dynamic)
    for rows in (5, 6, 7):
        model(torch.randn(rows, 4))
    assert feature("compile")["graphs"] == graphs


@pytest.mark.parametrize(("widths", "graphs"), [([8] * 12, 1), (range(5, 17), 12)])
def test_drilldown_compiles_block_by_block(widths, graphs):
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, w), nn.Linear(w, 4)) for w in widths))
    model, stock = with_twin(blocks, **EAGER, compile_drilldown_threshold=10)
    assert_matches(model, stock, lambda m: m(torch.randn(6, 4, requires_grad=True)))
    assert (feature("compile")["graphs"], feature("compile")["calls"]) == (graphs, 12)


def test_mode_and_workers_reach_inductor(monkeypatch):
    from torch._inductor import compile_fx, config

    seen, before = [], config.compile_threads

    def spy(graph, inputs, config_patches=None, **kwargs):
        seen.append((config_patches["max_autotune"], config.compile_threads))
        return graph.forward

    monkeypatch.setattr(compile_fx, "compile_fx", spy)
    sample(only(nn.Linear(4, 4), compile=True, compile_mode="max-autotune", compile_max_parallel=7))
    hyperacc.undo()
    assert (seen, config.compile_threads) == ([(True, 7)], before)


def test_an_unknown_backend_stops_before_training():
    with pytest.raises(hyperacc.ConfigError, match="Did you mean 'inductor'"):
        only(Mixed(), compile=True, compile_backend="inducter")


def test_a_model_that_the_user_compiled_is_left_alone():
    hyperacc.optimize(torch.compile(Mixed(), backend="eager"), **EAGER)
    assert feature("compile")["reason"] == "the model is already compiled"


def test_patched_torch_functions_break_no_graph():
    def step(x):
        x = nn.functional.gelu(nn.functional.dropout(x, 0.5), approximate="tanh")
        x = nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.1)[0]
        return nn.functional.cross_entropy(x, torch.arange(4))

    x = torch.randn(4, 4)
    torch.manual_seed(0)
    expected = step(x)
    model = only(nn.Linear(1, 1), fast_gelu=True, dropout=True, cross_entropy=True)
    torch.manual_seed(0)
    torch.testing.assert_close(torch.compile(step, backend="aot_eager", fullgraph=True)(x), expected)
    assert feature("dropout")["calls"] == 0
    del model
