"""Lazy logits are the tensor in every use, and hold no more memory than it."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

import hyperacc
from hyperacc.tools.bench import memory
from tests.helpers import as_stock, close, feature, only, slow, with_twin
from tests.skipping.jobs import batch_of, needs_lazy_logits
from tests.skipping.test_ignored_labels import Small, flat

pytestmark = needs_lazy_logits
TOKENS, LABELS = batch_of(0)["input_ids"], batch_of(0)["labels"]


def compare(use, prepare=lambda model: None, may_be_plain=False):
    """`use(model, logits, loss)` gives what it has seen. It runs between the loss and its backward pass."""

    def seen(model):
        torch.manual_seed(0)
        prepared = prepare(model)
        logits = model(TOKENS)
        assert may_be_plain or model is stock or type(logits) is not torch.Tensor
        loss = flat(logits, LABELS)
        found = use(model, logits, loss)
        if found is not None and found.requires_grad:
            loss = loss + found.sin().mean()
        loss.backward()
        return [found, *(prepared or ()), logits, *(p.grad for p in model.parameters())]

    model, stock = with_twin(Small(), ignored_labels=True)
    for got, want in zip(seen(model), as_stock(seen, stock), strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            close(got, want)
            assert got.stride() == want.stride() or got.grad_fn is None


def data_into_a_buffer(z):
    buffer = torch.zeros(3)
    buffer.data = z
    z.data.add_(1)  # which the buffer shares
    return buffer


def data_of_a_view_into_a_buffer_in_inference_mode(z):
    buffer, view = torch.zeros(3), z[1:, 2]
    with torch.inference_mode():
        buffer.data = view
    return buffer


def data_from_a_tensor(z):
    z.data = torch.rand(z.shape)
    return z * 2


def memory_from_set(z):
    with torch.no_grad():
        return torch.zeros(3).set_(z)


def shape_changed_in_place(z):
    doubled = (z * 2).unsqueeze_(0).transpose_(1, 2)
    return doubled + len(doubled) + doubled.shape[1]


def made_a_leaf(z):
    leaf = (z * 2).detach_().requires_grad_()
    flat(leaf, LABELS).backward()
    return leaf.grad


def written_through_dlpack(z):
    from_dlpack(to_dlpack(z[0])).zero_()
    return z.detach()


def written_as_out(z):
    with torch.no_grad():
        assert torch.add(z, 1, out=z) is z


def a_long_chain(z):
    for _ in range(400):
        z = z * 1.001
    return flat(z, LABELS)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        with torch.enable_grad():
            return z * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Tagged(torch.Tensor):
    pass


def pointwise(z):
    return (z * 2 + 1).tanh() * z


def scripted(z):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    function = torch.jit.script(pointwise)
    for _ in range(3):  # after which it has fused the operators
        function(torch.rand(z.shape, requires_grad=True))
    return function(z)


USES = {
    "dlpack": lambda z: from_dlpack(to_dlpack(z)),
    "dlpack of a derived tensor": lambda z: from_dlpack(torch.to_dlpack(z[:, 1:] / 2)),
    "dlpack's protocol": lambda z: torch.from_dlpack(z.detach()),
    "storage": lambda z: torch.zeros(0).set_(z.untyped_storage()),
    "parameter": lambda z: nn.Parameter(z).detach(),
    "tensor": lambda z: torch.tensor(z),
    "constructor": lambda z: torch.Tensor(z),
    "subclass": lambda z: z.as_subclass(Tagged).as_subclass(torch.Tensor),
    "apply_": lambda z: z.detach().apply_(abs),
    "shared": lambda z: z.detach().share_memory_(),
    "inference mode": lambda z: torch.inference_mode()(lambda: z[0] * 2)().clone(),
    "vmap": lambda z: torch.vmap(lambda row: row.softmax(-1))(z),
    "into a slice": lambda z: torch.zeros(z.shape).index_put((torch.tensor([1]),), z[2]),
    "indexed after a transposition": lambda z: z.transpose(0, 1)[torch.tensor([2, 0])],
    "custom function": lambda z: flat(Reversed.apply(z), LABELS),
    "versions": lambda z: torch.tensor([z._version, z.detach().mul_(2)._version, z._version]),
    **{
        f.__name__: f
        for f in (
            *(data_into_a_buffer, data_of_a_view_into_a_buffer_in_inference_mode, data_from_a_tensor),
            *(memory_from_set, shape_changed_in_place, made_a_leaf, written_through_dlpack, written_as_out),
            *(a_long_chain, scripted),
        )
    },
}


@pytest.mark.parametrize("name", USES)
def test_a_use_of_their_memory(name):
    compare(lambda model, z, loss: USES[name](z))


def test_a_weight_that_the_model_changes_right_after_the_layer():
    def prepare(model):
        model.head.register_forward_hook(
            lambda head, *_: setattr(head.bias, "data", head.bias.data.uniform_())
        )

    compare(lambda *_: None, prepare)


def test_a_weight_that_is_changed_before_backward_raises_as_in_stock():
    model = only(Small(), ignored_labels=True)
    loss = flat(model(TOKENS), LABELS)
    model.head.weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("where", ["head", "model", "everywhere"])
@pytest.mark.parametrize("kind", ["backward_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_backward_hooks_get_stocks_gradients(kind, where, request):
    def prepare(model):
        def hook(module, *grads):
            seen.extend(grad for group in grads for grad in group if module in (model, model.head))

        seen = []
        if where == "everywhere":
            handle = getattr(nn.modules.module, f"register_module_{kind}")(hook)
            request.addfinalizer(handle.remove)
        else:
            getattr(model.head if where == "head" else model, f"register_{kind}")(hook)
        return seen

    request.addfinalizer(lambda: setattr(nn.modules.module, "_global_is_full_backward_hook", None))
    compare(lambda *_: None, prepare, may_be_plain=True)


def test_a_hook_on_their_node_and_a_backward_pass_to_them():
    def use(model, z, loss):
        loss.backward(inputs=[z], retain_graph=True)
        seen = z.grad.clone()
        z.grad_fn.register_prehook(lambda grads: (grads[0].flip(0),))
        return seen

    compare(use)


def mutated(z):
    z.mul_(2)
    return z[0]


COMPILED = {
    "loss": lambda z: flat(z, LABELS),
    "view": lambda z: z[1:].transpose(0, 1),
    "itself": lambda z: z,
    "detached": lambda z: z.detach().argmax(-1).float() + z.detach().sum(),
    "data": lambda z: z.data * z.shape[1],
    "graph break": lambda z: (y := z * 2, print(end=""), y + z)[2],
    "mutated": mutated,
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", slow("inductor")])
@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_function(name, backend, fresh_compiler):
    compiled = torch.compile(COMPILED[name], backend=backend, fullgraph=name != "graph break")

    def use(model, z, loss):
        function = COMPILED[name] if type(z) is torch.Tensor else compiled
        # The second and third calls reuse the graph, and the fourth makes its shapes dynamic.
        others = [model(TOKENS), model(TOKENS) / 2, *([] if name == "loss" else [model(TOKENS)[:, 2:]])]
        return torch.cat([function(t).flatten() for t in (z, *others)])

    compare(use)


def test_compiled_code_that_takes_their_address_is_told_the_flag():
    logits = only(Small(), ignored_labels=True)(TOKENS)
    with pytest.raises(RuntimeError, match="ignored_labels=False"), torch._C.DisableTorchFunctionSubclass():
        logits.data_ptr()  # as an extension would read it
    close(from_dlpack(torch._C._to_dlpack(logits.detach())), logits)


def test_logits_that_outlive_the_run():
    model, stock = with_twin(Small(), ignored_labels=True)
    logits = model(TOKENS)
    hyperacc.undo()
    close(from_dlpack(to_dlpack(logits)), stock(TOKENS))


def peaks(job, model):
    """Of stock and of the default set's two features for the output layer."""
    stock = as_stock(memory.peak, "cpu", lambda: job(model))
    model.zero_grad()
    only(model, ignored_labels="auto", cross_entropy="auto")
    job(model)  # in which the kernel proves itself
    model.zero_grad()
    return stock, memory.peak("cpu", lambda: job(model))


@pytest.mark.parametrize("rows", [4, 70, 140])
def test_a_loop_that_scores_each_call_holds_no_more_than_stock(rows):
    def job(model):
        tokens = torch.randint(4000, (12, rows))
        sum(F.cross_entropy(model(row), row) for row in tokens).backward()

    stock, ours = peaks(job, Small(4000, 64))
    assert ours <= 1.1 * stock
    assert (feature("ignored_labels")["calls"] > 0) == (rows > 64)


@pytest.mark.parametrize("keep", [lambda z: z[:, -1].clone(), lambda z: z[:, -1].detach().cpu() * 2])
def test_a_few_rows_that_are_kept_do_not_keep_the_weights(keep):
    def job(model):
        kept = []
        for tokens in torch.randint(4000, (16, 2, 70)):
            flat(logits := model(tokens), tokens).backward()
            kept.append(keep(logits))

    stock, ours = peaks(job, Small(4000, 64))
    assert ours <= 1.1 * stock


def test_they_are_freed_without_the_collector():
    logits = only(Small(), ignored_labels=True)(TOKENS)
    flat(logits.tanh(), LABELS).backward()
    references = weakref.ref(logits), weakref.ref(logits.promise.recipe.sources[0].term.weight)
    gc.disable()
    try:
        del logits
        assert not any(reference() for reference in references)
    finally:
        gc.enable()
