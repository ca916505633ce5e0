"""Whatever a job does with a model, compiling it changes nothing and ends nothing."""

import contextvars
import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyperacc.compat.torch import compiler
from tests.helpers import as_stock, assert_matches, assert_same, close, feature, needs, only, slow, with_twin
from tests.skipping.jobs import model_of, one_step

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), needs("torch", "2.10")]
AOT = {"compile": True, "compile_backend": "aot_eager"}


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout))
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        return self.out(self.layers(x))


def stack(dropout=0.0):
    return nn.Sequential(*(Block(dropout) for _ in range(3)))


def follows(model, loss_of, steps=3, **options):
    model, stock = with_twin(model, **AOT | options)
    for step in range(steps):
        assert_same(one_step(model, loss_of, step), as_stock(one_step, stock, loss_of, step), 1e-4)
    return feature("compile")


def inputs(rows=6):
    return torch.randn(rows, 4, requires_grad=True)


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_retain_graph_may_start_late_and_stays_compiled(backend):
    def loss_of(model, step):
        loss = model(inputs()).square().mean()
        (grad,) = torch.autograd.grad(loss, model[0].out.weight, retain_graph=True) if step else [loss]
        return loss * grad.detach().norm()

    report = follows(stack(), loss_of, compile_backend=backend)
    assert (report["calls"], "eagerly" in report["reason"]) == (9, False)


@pytest.mark.parametrize(("backend", "dropout"), [("aot_eager", 0.0), ("aot_eager", 0.5), ("inductor", 0.5)])
def test_a_gradient_penalty_that_starts_late(backend, dropout):
    def loss_of(model, step):
        score = model(x := inputs()).sin().sum()
        return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum() if step else score

    report = follows(stack(dropout), loss_of, compile_backend=backend)
    assert report["calls"] == 6
    assert "create_graph=True" in report["reason"] and "random numbers" not in report["reason"]


def transposing_dropout(backend):
    """A backend that lays dropout's input out differently, as Inductor may, and so draws other masks."""

    def dropout(x, *args, **kwargs):
        return nn.functional.dropout(x.mT.contiguous(), *args, **kwargs).mT

    def compile_changed(graph, examples):
        graph = copy.deepcopy(graph)
        for node in graph.graph.nodes:
            if node.target is nn.functional.dropout:
                node.target = dropout
        graph.recompile()
        return backend(graph, examples)

    return compile_changed


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_graph_that_draws_other_masks_never_runs(recomputed, monkeypatch):
    stock_backend = compiler.compile_backend("aot_eager", "default")
    monkeypatch.setattr(compiler, "compile_backend", lambda *_: transposing_dropout(stock_backend))
    model = stack(0.5)
    for block in model:  # as in a new LoRA branch, the outputs do not show the masks
        nn.init.zeros_(block.out.weight)

    def loss_of(model, _):
        x = inputs()
        score = (checkpoint(model, x, use_reentrant=False) if recomputed else model(x)).sin().sum()
        return score + torch.autograd.grad(score, model[2].out.weight, create_graph=True)[0].square().sum()

    assert "may draw other random numbers" in follows(model, loss_of, steps=2)["reason"]


def test_batched_gradients():
    def loss_of(model, step):
        y = model(x := inputs()).sum(0)
        (jacobian,) = torch.autograd.grad(y.sin(), x, torch.eye(4), retain_graph=True, is_grads_batched=True)
        return y.sin().sum() * (1 + jacobian.square().sum())

    assert "batches its gradients" in follows(stack(), loss_of)["reason"]


class Heads(nn.Module):
    def __init__(self, shared=True):
        super().__init__()
        self.trunk, self.a, self.b = (
            nn.Linear(4, 4) if shared else nn.Identity(),
            nn.Linear(4, 2),
            nn.Linear(4, 2),
        )

    def forward(self, x):
        x = self.trunk(x)
        return self.a(x).tanh(), (self.b(x) * 0).sqrt()  # whose slope is infinite


def test_an_output_without_a_gradient_leaves_its_weights_without_one():
    model = Heads()
    assert "got no gradient" in follows(model, lambda m, _: m(inputs())[0].sum())["reason"]
    assert model.b.weight.grad is None and model.trunk.weight.grad.isfinite().all()


def test_independent_outputs_each_get_a_backward_pass_with_a_step_between():
    def loss_of(model, step):
        first, second = model(inputs())
        second.sum().backward()
        model.b.weight.grad = model.b.bias.grad = None
        with torch.no_grad():
            model.b.weight.add_(1)
        return first.sum()

    assert follows(Heads(shared=False), loss_of)["calls"] == 1


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Block(), nn.Linear(4, 2)

    def forward(self, x):
        features = self.body(x)
        return features, self.head(features)


def test_a_hook_on_one_result_sees_the_gradient_through_another():
    def loss_of(model, step):
        features, scores = model(inputs())
        features.register_hook(torch.neg)
        return scores.sin().sum() + features.square().sum()

    report = follows(WithFeatures(), loss_of)
    assert "computed from another" in report["reason"]
    assert report["calls"] == 2, "the body is compiled in its place"


@pytest.mark.parametrize("kind", ["forward", "backward", "global"])
def test_a_hook_that_comes_and_goes(kind):
    def loss_of(model, step):
        layer = model[1].layers[0]
        register = {
            "forward": lambda: layer.register_forward_hook(lambda _, args, y: y.relu()),
            "backward": lambda: layer.register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
            "global": lambda: nn.modules.module.register_module_forward_hook(
                lambda module, args, y: y.relu() if module is layer else None
            ),
        }
        handle = register[kind]() if step == 1 else None
        loss = model(inputs()).sin().sum()
        return handle.remove() or loss if handle else loss

    report = follows(stack(), loss_of)
    assert "is hooked" in report["reason"] and report["graphs"] == 1 and report["calls"] >= 6


class Widening(nn.Module):
    """Stock keeps only a copy of the input."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4).double()

    def forward(self, x):
        return self.linear(x.double().sin()).float()


def test_a_caller_that_writes_into_a_blocks_input():
    def loss_of(model, step):
        x = inputs() * 2
        for block in model:
            x += block(x)
        return x.square().sum()

    model = nn.ModuleList(Widening() for _ in range(3))
    assert "writes into its input" in follows(model, loss_of, compile_backend="inductor")["reason"]


def test_the_jobs_own_second_backward_still_raises():
    loss = only(stack(), **AOT)(inputs()).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_kept_loss_keeps_no_activation():
    model, seen = only(stack(), **AOT), []
    model[0].register_forward_hook(lambda _, args, y: seen.append(weakref.ref(y.untyped_storage())))
    losses = [model(inputs()).sum() for _ in range(2)]
    assert seen[1]() is not None
    sum(losses).backward()
    assert [reference() for reference in seen] == [None, None]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_finds_its_graph_after_other_shapes_and_a_fallback(reentrant):
    def loss_of(model, step):
        losses = [checkpoint(model, inputs(rows), use_reentrant=reentrant).sin().sum() for rows in (6, 7)]
        if step == 1:
            torch.autograd.grad(model(x := inputs()).sin().sum(), x, create_graph=True)
        return sum(losses)

    assert follows(stack(0.5), loss_of)["graphs"] >= 2


def test_a_reentrant_checkpoints_two_runs_get_a_graph_each():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    assert follows(model, lambda m, _: checkpoint(m[0], inputs(), use_reentrant=True).sum())["graphs"] == 2


class Checkpointing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        return self.second(x) if x.isfinite().all() else x


@pytest.mark.parametrize("inner", [Block, Branching])
def test_a_checkpoint_inside_a_block(inner):
    model = nn.Sequential(*(Checkpointing(inner()) for _ in range(2)))
    assert "runs eagerly" in follows(model, lambda m, _: m(inputs()).sin().sum())["reason"]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_dropout_in_a_checkpoint_inside_a_block_under_a_gradient_penalty(backend):
    def loss_of(model, step):
        score = model(x := inputs()).sin().sum()
        return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum() if step else score

    blocks = (Checkpointing(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())) for _ in range(2))
    assert "checkpoint inside" in follows(nn.Sequential(*blocks), loss_of, compile_backend=backend)["reason"]


def test_generate_and_decoding_stay_eager():
    model, tokens = only(model_of("llama"), **AOT), torch.arange(3, 19).view(2, 8)
    model.eval().generate(tokens, max_new_tokens=3, do_sample=False, pad_token_id=0)
    assert feature("compile")["graphs"] == 0
    with torch.no_grad():
        output = model(tokens)
        calls = feature("compile")["calls"]
        cache = next(value for value in output.values() if hasattr(value, "layers"))
        (name,) = [key for key, value in output.items() if value is cache]
        model(tokens[:, :1], **{name: cache})
    assert feature("compile")["calls"] == calls == 2


@pytest.mark.parametrize(
    ("kind", "settings", "graphs"),
    [
        ("llama", {}, 1),
        ("mistral", {"sliding_window": 4}, 1),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, 4),
    ],
)
def test_blocks_share_a_graph_unless_their_slot_enters_the_maths(kind, settings, graphs):
    model, stock = with_twin(model_of(kind, num_hidden_layers=4, **settings), **AOT)
    tokens = torch.arange(3, 19).view(2, 8)

    def cached(model):
        cache = next(value for value in model(tokens).values() if hasattr(value, "layers"))
        return torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])

    assert_matches(model, stock, lambda m: m(tokens, labels=tokens).loss, 1e-4)
    assert (feature("compile")["graphs"], feature("compile")["calls"]) == (graphs, 4)
    assert "eagerly" not in feature("compile")["reason"]
    assert_matches(model, stock, cached, 1e-4)


class DropPath(Block):
    def __init__(self, keep):
        super().__init__()
        self.keep = keep

    def forward(self, x):
        return x + super().forward(x) * x.new_empty((len(x), 1)).bernoulli_(self.keep) / self.keep


def test_blocks_that_differ_in_a_number_each_compute_with_their_own():
    model = nn.Sequential(*(DropPath(keep) for keep in (0.9, 0.7, 0.5, 0.3)))
    assert follows(model, lambda m, _: m(inputs()).sin().sum())["calls"] == 12


def test_a_call_leaves_nothing_behind():
    model, counts = only(Block(), **AOT), []
    for _ in range(3):
        model(inputs()).sum().backward()
        counts.append(len(contextvars.copy_context()))
    assert counts[1] == counts[2]


def test_a_region_that_fails_to_compile_gets_our_kernels(monkeypatch):
    monkeypatch.setattr("hyperacc.compat.torch.compiler.compile_backend", lambda *_: lambda *_: 1 / 0)
    model, stock = with_twin(model_of("llama"), **AOT, rope=True, gated_mlp=True, strict=False)
    tokens = torch.arange(3, 19).view(2, 8)
    for _ in range(2):
        assert_matches(model, stock, lambda m: m(tokens, labels=tokens).loss, 1e-4)
    assert (feature("compile")["status"], feature("compile")["calls"]) == ("reverted", 0)
    assert feature("rope")["calls"] == feature("gated_mlp")["calls"] == 3


@pytest.mark.parametrize("wanted", [True, False])
def test_channels_last_is_asked_of_inductor_at_every_shape(wanted, monkeypatch):
    from torch._inductor import config

    forced = []
    monkeypatch.setattr(
        "hyperacc.compat.torch.compiler.compile_backend",
        lambda *_: lambda graph, inputs: forced.append(config.force_layout_optimization) or graph.forward,
    )
    model = only(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)), compile=True, channels_last=wanted)
    for rows in (4, 3):
        model(torch.randn(rows, 3, 8, 8))
    assert (forced, config.force_layout_optimization) == ([wanted] * 2, False)


def test_cuda_graphs_learn_of_each_step_and_gradients_leave_their_memory(monkeypatch):
    """The backend hands out the same gradient buffers at every call, as a replayed CUDA graph does."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def replaying(graph, _):
        buffers = {}

        def run(*args):
            results = enumerate(graph(*args))
            return [
                y if y is None else buffers.setdefault(i, y.clone()).copy_(y).detach() for i, y in results
            ]

        return make_boxed_func(run)

    modes, marks = [], []
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=replaying)
    monkeypatch.setattr(
        "hyperacc.compat.torch.compiler.compile_backend", lambda _, m: modes.append(m) or backend
    )
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: marks.append(1))
    stock = nn.Sequential(*(nn.Sequential(nn.Linear(4, w), nn.Tanh(), nn.Linear(w, 4)) for w in (5, 6)))
    model = only(copy.deepcopy(stock), compile=True, compile_mode="reduce-overhead")
    for x in torch.randn(3, 6, 4):
        model(x).sum().backward()
        as_stock(lambda x=x: stock(x).sum().backward())
    close(model[0][0].bias.grad, stock[0][0].bias.grad)
    assert len(marks) == 3
    (model(x) + model(x)).sum().backward()
    assert len(marks) == 4, "the second call must not overwrite what the first has saved"
    assert modes == ["reduce-overhead", "default"]
