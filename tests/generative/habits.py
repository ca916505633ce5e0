"""What training scripts do. Each habit takes the `Run` and one of the model's layers.

It puts what it reads into `run.see`, and may add to `run.loss`.
"""

import copy
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.dlpack import from_dlpack, to_dlpack

from tests.generative.layers import SETTINGS
from tests.invisible.models import Attention, Mlp, Norm, Swish


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def scores_of(logits, labels):
    return logits.float().log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def whitened_advantages(logits, labels):
    scores = scores_of(logits, labels)
    return -(scores * ((scores - scores.mean()) / scores.std()).detach() * (labels >= 0)).mean()


#: For a model that computes no loss itself, or whose own is not used.
LOSSES = {
    "shifted": shifted,
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.1),
    "selected": lambda z, y: F.cross_entropy(z[y >= 0] / 0.7, y[y >= 0]),
    "for each sequence": lambda z, y: sum(map(F.cross_entropy, z, y)) / len(z),
    "policy": lambda z, y: -(scores_of(z, y) * (y >= 0) * torch.rand(len(y), 1)).mean(),
    "whitened advantages": whitened_advantages,
}


def first_tensor(value):
    return first_tensor(value[0]) if isinstance(value, tuple) and value else value


def hook(kind, make):
    """Registers `make(run)` as a hook of that kind."""
    return lambda run, layer: run.handles.append(getattr(layer, f"register_{kind}")(make(run)))


def gradient_watcher(run):
    def watch(_, __, output):
        if isinstance(y := first_tensor(output), torch.Tensor) and y.requires_grad:
            y.register_hook(lambda grad: run.see("a hooked gradient", grad))

    return watch


def scale(_, __, output):
    return output * 0.5 if isinstance(output, torch.Tensor) and output.is_floating_point() else None


def hook_children(run, layer):
    run.handles += [module.register_forward_hook(scale) for module in list(layer.modules())[:4]]


def hook_the_head(kind):
    def register(run, _):
        if not any(map(len, (run.head._backward_hooks, run.head._backward_pre_hooks))):
            hook(kind, lambda run: lambda _, *grads: run.see("the head's gradients", grads))(run, run.head)

    return register


def remove_hooks(run, _):
    while run.handles:
        run.handles.pop().remove()


def every(kind, name, value):
    return lambda _, layer: [setattr(m, name, value) for m in layer.modules() if isinstance(m, kind)]


def checkpoints(reentrant):
    def enable(run, _):
        if hasattr(run.model, "gradient_checkpointing_enable"):
            run.model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    return enable


def validate(mode):
    def run_once(run, _):
        with mode():
            run.see("validation", run.model.eval()(**run.batch))
        run.model.train()

    return run_once


def sample(**settings):
    """As an RL trainer does before its forward pass, which then trains on other tokens here."""

    def generate(run, _):
        model = getattr(run.model, "model", None)
        if hasattr(model, "generate") and model.can_generate():
            prompts = {name: run.batch[name][:, :9].repeat(2, 1) for name in ("input_ids", "attention_mask")}
            ends = {"eos_token_id": [*range(3, 20)], "pad_token_id": 0, "max_new_tokens": 6}
            run.see("sampled tokens", model.generate(**prompts, **ends, **settings))

    return generate


#: Only jobs that are drawn to sample get these.
SAMPLING = {
    "search greedily": sample(do_sample=False),
    "sample": sample(do_sample=True, top_k=0),
    "sample a nucleus": sample(do_sample=True, top_p=0.9, temperature=0.7, repetition_penalty=1.2),
}


def swap_a_weight(run, layer):
    for weight in list(layer.parameters())[:1]:
        weight.data = weight.data * 0.9


BEFORE_FORWARD = {
    "keep outputs": hook("forward_hook", lambda run: lambda _, __, y: run.keep("a hook's output", y)),
    "see inputs": hook("forward_pre_hook", lambda run: lambda _, x: run.see("a hook's input", x)),
    "scale outputs": hook("forward_hook", lambda run: scale),
    "see gradients": hook("forward_hook", gradient_watcher),
    "hook the children": hook_children,
    "backward hook on the head": hook_the_head("backward_hook"),
    "full backward hook on the head": hook_the_head("full_backward_pre_hook"),
    "remove hooks": remove_hooks,
    "evaluate": lambda _, layer: layer.eval(),
    "freeze": lambda _, layer: layer.requires_grad_(False),
    "unfreeze": lambda _, layer: layer.requires_grad_(True),
    "eps": every((Norm, nn.RMSNorm, nn.BatchNorm2d, nn.LayerNorm), "eps", 0.3),
    "variance_epsilon": every(nn.Module, "variance_epsilon", 0.3),
    "fade": every(Norm, "share", 0.5),
    "beta": every(Swish, "beta", 2.0),
    "rate": every((Mlp, Attention, nn.Dropout), "p", 0.4),
    "erf": every(nn.GELU, "approximate", "none"),
    "set a global": lambda *_: SETTINGS.update(mixing=0.5),
    "checkpoint": checkpoints(False),
    "reentrant checkpoint": checkpoints(True),
    "validate": validate(torch.no_grad),
    "validate in inference mode": validate(torch.inference_mode),
    "math attention": lambda run, _: setattr(run, "around_forward", lambda: sdpa_kernel(SDPBackend.MATH)),
    "swap a weight": swap_a_weight,
    "reload": lambda run, _: run.model.load_state_dict(copy.deepcopy(run.model.state_dict())),
}


def add(term):
    def habit(run, _):
        run.loss = run.loss + term(run)

    return habit


def retain(name):
    def habit(run, _):
        if (tensor := getattr(run.output, name)).requires_grad:
            tensor.retain_grad()
            run.after_backward.append(lambda: run.see(f"the gradient of the {name}", tensor.grad))

    return habit


def saliency(run, _):
    run.see("saliency", torch.autograd.grad(run.loss, run.output.hidden, retain_graph=True))


def shift_biases(run, layer):
    """Backward does not read them, so stock does not mind."""
    for module in layer.modules():
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.data.add_(0.1)


def last_block(run):
    """Each model checkpoints it, if it has checkpoints at all."""
    lists = [module for module in run.model.modules() if isinstance(module, nn.ModuleList)]
    return lists[0][-1] if lists else nn.Identity()


def change_weights(change):
    def habit(run, _):
        with torch.no_grad():
            for weight in list(last_block(run).parameters())[:3]:
                change(weight)

    return habit


#: These make a checkpoint's recomputation differ from its forward pass.
BEFORE_RECOMPUTATION = {
    "scale weights": change_weights(lambda weight: weight.mul_(0.8)),
    "scale weights unseen": change_weights(lambda weight: weight.data.mul_(0.8)),
    "a late epsilon": lambda run, _: every((Norm, nn.LayerNorm), "eps", 0.3)(run, last_block(run)),
    "draw before backward": lambda run, _: run.see("a draw", torch.rand(3)),
}


def gradient_penalty(run):
    (grad,) = torch.autograd.grad(run.loss, run.output.logits, create_graph=True)
    return grad.float().square().sum()


def memory_bank(run):
    pooled = run.output.hidden.float().mean(1)
    negatives, run.bank = run.bank, pooled.detach()
    return 0 if negatives is None else (pooled @ negatives.t()).tanh().mean()


def mean_pooling(run):
    is_read = (run.batch["labels"] >= 0)[..., None]
    return 0.1 * (run.output.hidden.float().tanh() * is_read).sum(1).square().mean()


def into_a_buffer(run, _):
    buffer = torch.zeros(1, dtype=run.output.logits.dtype)
    buffer.data = run.output.logits.detach()
    run.see("a buffer", buffer)


def through_a_file(tensor):
    torch.save(tensor.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def read(function):
    return lambda run, _: run.see("a read", function(run.output))


READS = {
    "a metric": read(lambda output: output.logits.detach().float().softmax(-1).mean((0, 1))),
    "the hidden states": read(lambda output: output.hidden.detach()),
    "numpy": read(lambda output: torch.from_numpy(output.logits[:, -1].detach().float().numpy())),
    "dlpack": read(lambda output: from_dlpack(to_dlpack(output.logits.detach()))),
    "save": read(lambda output: through_a_file(output.logits)),
    "into a buffer": into_a_buffer,
    "the first position": read(lambda output: F.normalize(output.hidden[:, 0].detach().float())),
    "keep the states": lambda run, _: run.keep("kept states", run.output.hidden.detach()),
    "keep the output": lambda run, _: run.keep("a kept output", run.output),
    "keep some rows": lambda run, _: run.keep("kept rows", run.output.logits[:, -1].clone()),
}
AFTER_FORWARD = READS | {
    "z-loss": add(lambda run: 0.01 * run.output.logits.float().logsumexp(-1).square().mean()),
    "a penalty on all states": add(lambda run: 0.1 * run.output.hidden.float().square().mean()),
    "mean pooling": add(mean_pooling),
    "a gradient from a hook": lambda run, _: (
        run.output.hidden.requires_grad and run.output.hidden.register_hook(lambda grad: grad + 1e-3)
    ),
    "a second loss": add(lambda run: shifted(run.output.logits, run.batch["labels"].clamp(min=0))),
    "a memory bank": add(memory_bank),
    "a gradient penalty": add(gradient_penalty),
    "retain the logits' gradient": retain("logits"),
    "retain the states' gradient": retain("hidden"),
    "saliency": saliency,
    "shift the biases": shift_biases,
    "backward twice": lambda run, _: run.loss.backward(retain_graph=True),
    "write into the logits": lambda run, _: run.output.logits.data.mul_(0.5),
}
AFTER_BACKWARD = READS | {
    "clip": lambda run, _: run.see("the norm", nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)),
    "halve the rate": lambda run, _: run.optimizer.param_groups[0].update(lr=0.01),
}
AFTER_UPDATE = READS | {
    "decay by hand": lambda _, layer: [weight.data.mul_(0.9) for weight in layer.parameters()],
    "draw": lambda run, _: run.see("a draw", torch.rand(3)),
}


def for_each_example(x):
    return torch.linspace(0.5, 1.5, len(x)).view(-1, *[1] * (x.dim() - 1))


def on_the_embedding(change):
    def register(run, _):
        embedding = next(module for module in run.model.modules() if isinstance(module, nn.Embedding))
        hook("forward_hook", lambda run: lambda _, __, output: change(run, output))(run, embedding)

    return register


def retain_the_embedded(run, x):
    if x.requires_grad and torch.is_grad_enabled():
        x.retain_grad()
        run.after_backward.append(lambda: run.see("the embedded tokens' gradient", x.grad))


def perturb(run, x):
    """Its values are those of every copy, but it tells their gradients apart."""
    zeros = torch.zeros_like(x, requires_grad=True)
    retain_the_embedded(run, zeros)
    return x + zeros


def hook_the_states(change):
    return lambda run, _: run.output.hidden.requires_grad and run.output.hidden.register_hook(change(run))


def through_data(_, x):
    x.data.mul_(for_each_example(x))


#: These can tell the copies of a prefix apart.
ON_COPIES = {
    "before forward": {
        "retain the embedding's gradient": on_the_embedding(retain_the_embedded),
        "require the embedding's gradient": on_the_embedding(lambda _, x: x.requires_grad_(True)),
        "watch the embedding's gradient": on_the_embedding(
            lambda run, x: gradient_watcher(run)(None, None, x)
        ),
        "perturb the embedding": on_the_embedding(perturb),
        "write into the embedding": on_the_embedding(through_data),
        "detach some examples": on_the_embedding(lambda _, x: x.where(for_each_example(x) > 1, x.detach())),
    },
    "after forward": {
        "weigh each example's gradient": hook_the_states(
            lambda _: lambda grad: grad * for_each_example(grad)
        ),
        "keep a gradient": hook_the_states(lambda run: lambda grad: run.keep("a kept gradient", grad)),
    },
}
HABITS = {
    "before forward": BEFORE_FORWARD,
    "after forward": AFTER_FORWARD,
    "after backward": AFTER_BACKWARD,
    "after the update": AFTER_UPDATE,
}
