"""One capture serves every feature that changes a block, whichever of them asks first."""

import copy
import inspect
import itertools
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters, get_compilation_metrics

import hyperacc
from hyperacc.compat.torch import module_calls
from hyperacc.runtime.edits import Edits
from tests.helpers import as_stock, assert_same, feature, needs, only, python, ran, with_twin
from tests.invisible.models import Attention, Mlp, Norm
from tests.skipping.jobs import Pair, batch_of, model_of, one_step, own_loss, with_lora

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), needs("torch", "2.10")]
FUSED = dict.fromkeys(("rmsnorm", "rope", "gated_mlp"), True)
GRAPH_ITSELF = {"compile": True, "compile_backend": "eager"}


@pytest.fixture
def traces():
    """Gives the number of graphs that Dynamo has captured in this test."""
    before = counters["stats"]["unique_graphs"]
    return lambda: counters["stats"]["unique_graphs"] - before


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.mlp = Norm(), Attention(), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


def stack(block=Block):
    return nn.Sequential(*(block() for _ in range(4)))


def loss_of(model, step):
    return model(torch.randn(2, 6, 16)).square().mean()


def follows(model, loss=loss_of, steps=2, **options):
    model, stock = with_twin(model, **options)
    for step in range(steps):
        assert_same(one_step(model, loss, step), as_stock(one_step, stock, loss, step), 1e-4)


def test_no_block_is_captured_without_a_use_for_it(traces):
    Pair(model_of("llama"), all=True, strict=False).follow(own_loss())
    assert traces() == 0 and feature("recompute")["reason"] == "the step fits"


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        ("llama", {"rmsnorm": 2, "rope": 1, "gated_mlp": 1}),
        ("gemma2", {"rmsnorm": 4, "rope": 1, "gated_mlp": 1}),
        ("gpt2", {"fast_gelu": 1}),
        ("qwen3_moe", {"rmsnorm": 4, "rope": 1, "experts": 1}),
    ],
)
def test_equal_blocks_share_a_graph_that_has_our_fused_operators(kind, calls, traces):
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if "moe" in kind else {}
    pair = Pair(model_of(kind, num_hidden_layers=6, **sizes), **GRAPH_ITSELF, **dict.fromkeys(calls, True))
    pair.follow(own_loss(), steps=1)
    assert (feature("compile")["calls"], feature("compile")["graphs"]) == (6, 1)
    assert traces() <= 4, "the first two blocks are traced with their own slots of the cache"
    for name, in_each_block in calls.items():
        assert ran(name) and feature(name)["calls"] == 6 * in_each_block + (name == "rmsnorm")


def test_a_deeper_model_has_no_more_guards_to_check_in_each_block():
    def guards(layers):
        Pair(model_of("llama", num_hidden_layers=layers), **GRAPH_ITSELF, **FUSED).follow(own_loss(), steps=1)
        hyperacc.undo()
        return get_compilation_metrics()[-1].guard_count

    assert 0 < guards(12) <= guards(4)


def test_varying_shapes_soon_stop_adding_graphs(traces):
    pair = Pair(with_lora(model_of("llama", use_cache=False)), recompute=True, **FUSED)

    def loss(model, step):
        return model(**batch_of(step, rows=2 + step % 3)).loss

    pair.follow(loss, steps=3)
    settled = traces()
    pair.follow(loss, steps=6)
    assert traces() == settled <= 6 and feature("recompute")["calls"] == 2 * 9


@pytest.mark.parametrize(("name", "value"), [("eps", 0.3), ("share", 0.5)])
@pytest.mark.parametrize("from_step", [0, 1])
def test_a_block_that_differs_computes_with_its_own_settings(name, value, from_step):
    def loss(model, step):
        if step == from_step:
            setattr(model[2].norm, name, value)
        return loss_of(model, step)

    follows(stack(), loss, recompute=True, rmsnorm=True, gated_mlp=True)
    assert feature("recompute")["calls"] == 8 and ran("rmsnorm") and ran("gated_mlp")
    assert "own checkpoint" not in feature("recompute")["reason"]


class WritingNorm(Norm):
    def forward(self, x):
        hidden = x.clone()
        hidden.mul_(torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps))
        return hidden * self.weight


def test_a_fused_operator_replaces_writes_in_place_too():
    model = stack()
    for block in model:
        block.norm = WritingNorm()
    follows(model, **GRAPH_ITSELF, rmsnorm=True)
    assert feature("rmsnorm")["calls"] == 8


class Branching(Block):
    def forward(self, x):
        if x.sum() > 1e9:
            x = -x
        return super().forward(x)


BRANCH = f"{__file__}:{inspect.getsourcelines(Branching)[1] + 2}: "


@pytest.mark.parametrize(
    ("options", "calls", "words"),
    [
        ({"compile": True, "compile_backend": "aot_eager"}, None, "runs eagerly"),
        ({"recompute": "auto", "memory_budget_mb": 0.01, "strict": False}, 0, "is not recomputed"),
        ({"recompute": True}, 8, "gets torch's own checkpoint"),
    ],
)
def test_a_block_that_cannot_be_captured_is_reported_with_its_line(options, calls, words):
    follows(stack(Branching), **options)
    report = feature(next(iter(options)))
    assert f"Branching.forward {words}, because it is not one graph ({BRANCH}" in report["reason"]
    assert calls in (None, report["calls"])


SCALE = [1.0]


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -SCALE[0] * grad


@pytest.mark.parametrize(
    "last_step", [lambda y: y.to(y.dtype), torch.Tensor.contiguous, lambda y: y.mul_(1), torch.Tensor.clone]
)
@pytest.mark.parametrize("options", [{"compile": True, "compile_backend": "aot_eager"}, {"recompute": True}])
def test_a_custom_function_whose_result_is_also_an_intermediate_value_gets_its_gradient(last_step, options):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return last_step(2 * x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    class Doubled(Block):
        def forward(self, x):
            return x + Double.apply(super().forward(x))

    follows(stack(Doubled), loss_of, **options, strict=False)
    if last_step is torch.Tensor.clone or torch.__version__ >= "2.14":
        assert "would lose" not in feature(next(iter(options)))["reason"]


def with_hook(x):
    x.register_hook(lambda grad: SCALE[0] * grad)
    return x


@pytest.mark.parametrize("scaled", [Reversal.apply, with_hook])
@pytest.mark.parametrize(
    "options",
    [{"compile": True, "compile_backend": "aot_eager"}, {"recompute": "auto", "memory_budget_mb": 0.01}],
)
def test_backward_reads_a_scale_that_is_set_after_the_forward_pass(scaled, options):
    class Scaled(Block):
        def forward(self, x):
            return scaled(super().forward(x))

    def loss(model, step):
        SCALE[0] = 1.0
        result = loss_of(model, step)
        SCALE[0] = 3.0
        return result

    follows(stack(Scaled), loss, **options, strict=False)
    assert "Scaled.forward" in feature(next(iter(options)))["reason"]


def test_with_dynamo_switched_off_the_blocks_run_as_they_are():
    with torch.compiler.set_stance("force_eager"):
        follows(stack(), **GRAPH_ITSELF)
    assert feature("compile")["calls"] == 0 and "captured no graph" in feature("compile")["reason"]


def test_the_order_of_optimize_calls_does_not_matter():
    start, found = stack(), []
    calls = [GRAPH_ITSELF, {"recompute": True}, {"rmsnorm": True, "gated_mlp": True}]
    for order in itertools.permutations(calls):
        model = copy.deepcopy(start)
        for options in order:
            only(model, **options)
        result = one_step(model, loss_of, 0)
        found.append((result, [feature(name)["calls"] for name in ("compile", "recompute", "rmsnorm")]))
        hyperacc.undo()
    for result, counts in found:
        assert_same(result, found[0][0], 0)
        assert counts == [4, 4, 8]


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("made", ["before", "under an earlier optimize", "after"])
def test_blocks_stay_captured_in_a_subclass_such_as_fsdp2_moves_them_to(made, checkpoints):
    model = model_of("llama", num_hidden_layers=3)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    layer = type(model.model.layers[0])
    if made == "under an earlier optimize":
        only(model, **GRAPH_ITSELF)
    subclass = None if made == "after" else type("Sharded", (layer,), {})
    hyperacc.undo()
    pair = Pair(model, **GRAPH_ITSELF)
    subclass = subclass or type("Sharded", (layer,), {})
    for block in pair.model.model.layers:
        block.__class__ = subclass
    pair.follow(own_loss(), steps=1)
    assert (feature("compile")["calls"], feature("compile")["graphs"]) == (6 if checkpoints else 3, 1)


def convolutions():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 4, 3, padding=1))


def images(model, step):
    return model(torch.randn(2, 4, 6, 6)).square().mean()


def test_compiling_one_model_leaves_anothers_layout_alone():
    compiled = only(stack(), **GRAPH_ITSELF)
    loss_of(compiled, 0).backward()
    follows(convolutions(), images, channels_last=True)
    assert feature("channels_last")["calls"] > 0


def test_a_captured_block_inside_a_channels_last_region():
    model = nn.Sequential(*convolutions(), *(convolutions() for _ in range(2)), *convolutions())
    follows(model, images, channels_last=True, recompute=True)
    assert feature("channels_last")["calls"] >= 8 and feature("recompute")["calls"] == 4


def test_hidden_states_can_be_collected_from_captured_blocks():
    def loss(model, step):
        return model(**batch_of(0), output_hidden_states=True).hidden_states[1].square().mean()

    Pair(model_of("llama"), recompute=True).follow(loss, steps=2)
    assert feature("recompute")["calls"] == 4 and "checkpoint" not in feature("recompute")["reason"]


def test_the_users_python_does_not_run_in_backward():
    loss, files = loss_of(only(stack(), recompute=True, rmsnorm=True, gated_mlp=True), 0), set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        loss.backward(), sys.setprofile(None)
    finally:
        sys.setprofile(None)
    assert inspect.getfile(Norm) not in files and any(name.endswith("replay.py") for name in files)


TRANSFORMATION = """
import torch
from hyperacc.passes.model.capture import BlockPass

class Sines(BlockPass):
    def transform(self, graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.cos):
            node.target = torch.sin

PASS = Sines
"""


def test_a_new_transformation_is_one_file_and_one_row(tmp_path):
    package = shutil.copytree(Path(hyperacc.__file__).parent, tmp_path / "hyperacc")
    (package / "passes/model/sines.py").write_text(TRANSFORMATION)
    table, row = package / "options/table.py", '    Feature(\n        "shared_prefix",'
    table.write_text(
        table.read_text().replace(row, f'    Feature("sines", "passes.model", "Sines."),\n{row}')
    )
    code = """
        import sys
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
        import torch, hyperacc

        class Block(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.Linear(2, 2)

            def forward(self, x):
                return torch.cos(self.linear(x))

        model, x = torch.nn.Sequential(Block(), Block()), torch.randn(3, 2)
        hyperacc.optimize(model, all=False, sines=True, recompute=True)
        expected = model[1].linear(model[0].linear(x).sin()).sin()
        weights = list(model.parameters())
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weights) for y in (model(x), expected)))
        print([hyperacc.report().features[name].calls for name in ("sines", "recompute")])
    """
    assert python(code).stdout == "[2, 2]\n"


def test_a_patch_of_module_calls_that_is_undone_within_a_captured_call_stays_out():
    original, edits = torch.nn.Module.__call__, Edits()
    module_calls.intercept(edits, lambda proceed, *args, **kwargs: proceed(*args, **kwargs))
    module_calls.unpatched(edits.undo)
    assert torch.nn.Module.__call__ is original
