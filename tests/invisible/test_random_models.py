"""Small models made of layers, views, in-place writes, hooks and late changes train as in stock.

Every function here is smooth, so that rounding cannot flip a comparison.
"""

import collections

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc import outcomes
from tests.invisible.models import Attention, Mlp, Norm, Swish

# Images are [2, 16, 6, 6] and tokens [2, 36, 16] throughout.


class Do(nn.Module):
    """`function(x, layer)`."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x, self.layer)


def writing(write):
    def function(x, _):
        x = x * 1
        write(x)
        return x

    return lambda: Do(function)


def halves(x, layer):
    first, second = x.chunk(2, 1)
    return torch.cat([first, layer(second)], 1)


def add_in_place(x, layer):
    x = x * 1
    x += layer(x)
    return x


def recomputed(reentrant, build):
    return lambda: Do(lambda x, layer: checkpoint(layer, x, use_reentrant=reentrant), build())


def conv():
    return nn.Conv2d(16, 16, 3, padding=1)


ANYWHERE = {
    "silu": lambda: nn.SiLU(inplace=True),
    "gelu": lambda: nn.GELU("tanh"),
    "dropout": lambda: nn.Dropout(0.2),
    "noise": lambda: Do(lambda x, _: x + 0.1 * torch.randn_like(x)),
    "flat": lambda: Do(lambda x, _: x.view(2, -1).roll(5, 1).view(x.shape)),
    "write through view": writing(lambda x: x.view(2, -1)[:, ::3].mul_(0.5)),
    "write through reshape": writing(lambda x: x.reshape(2, -1)[:, :40].zero_()),
    "write to a part": writing(lambda x: x[:, 2:5].add_(1)),
    "write to data": writing(lambda x: x.data.flatten()[:30].fill_(0.5)),
}
IMAGES = ANYWHERE | {
    "conv": conv,
    "pointwise": lambda: nn.Conv2d(16, 16, 1, bias=False),
    "depthwise": lambda: nn.Conv2d(16, 16, 3, padding=1, groups=16),
    "frozen conv, added in place": lambda: Do(add_in_place, conv().requires_grad_(False)),
    "down and up": lambda: nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1), nn.ConvTranspose2d(16, 16, 2, 2)),
    "pool and upsample": lambda: nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2)),
    "batchnorm": lambda: nn.BatchNorm2d(16),
    "groupnorm": lambda: nn.GroupNorm(4, 16),
    "residual": lambda: Do(lambda x, layer: x + layer(x), conv()),
    "excite": lambda: Do(lambda x, layer: x * layer(x.mean((2, 3), True)).sigmoid(), nn.Conv2d(16, 16, 1)),
    "halves": lambda: Do(halves, nn.Conv2d(8, 8, 3, padding=1)),
    "transposed": lambda: Do(lambda x, _: x.transpose(2, 3)),
    "own channels_last": lambda: Do(lambda x, _: x.contiguous(memory_format=torch.channels_last)),
    "checkpointed": recomputed(False, conv),
    "reentrant": recomputed(True, conv),
}
TOKENS = ANYWHERE | {
    "linear": lambda: nn.Linear(16, 16),
    "norm": Norm,
    "torch's norm": lambda: nn.RMSNorm(16),
    "mlp": lambda: Mlp(Swish()),
    "frozen mlp, added in place": lambda: Do(add_in_place, Mlp().requires_grad_(False)),
    "attention": Attention,
    "attention with dropout": lambda: Attention(0.2),
    "checkpointed": recomputed(False, lambda: nn.Sequential(Norm(), Attention(0.1), Mlp())),
    "reentrant": recomputed(True, lambda: nn.Sequential(Norm(), Mlp())),
}


def keep_gradient(layer, seen):
    def hook(_, __, y):
        if y.requires_grad:
            y.register_hook(seen.append)

    layer.register_forward_hook(hook)


def every(kind, name, value):
    return lambda layer, _: [setattr(m, name, value) for m in layer.modules() if isinstance(m, kind)]


#: Each takes one of the model's layers, and a list for what it sees.
CHANGES = {
    "keep the output": lambda layer, seen: layer.register_forward_hook(lambda _, __, y: seen.append(y)),
    "keep the input": lambda layer, seen: layer.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].detach())
    ),
    "scale the output": lambda layer, _: layer.register_forward_hook(lambda _, __, y: y * 0.5),
    "keep the gradient": keep_gradient,
    "hook the children": lambda layer, _: [
        m.register_forward_hook(lambda _, __, y: y + 0.1) for m in layer.modules()
    ],
    "evaluate": lambda layer, _: layer.eval(),
    "freeze": lambda layer, _: layer.requires_grad_(False),
    "eps": every((Norm, nn.RMSNorm, nn.BatchNorm2d), "eps", 0.3),
    "fade": every(Norm, "share", 0.5),
    "beta": every(Swish, "beta", 2.0),
    "rate": every((Mlp, Attention, nn.Dropout), "p", 0.4),
    "erf": every(nn.GELU, "approximate", "none"),
}


def train(optimize, images, tokens, changes):
    torch.manual_seed(0)
    to_tokens = Do(lambda x, _: x.flatten(2).transpose(1, 2).contiguous())
    layers = [conv(), *(IMAGES[name]() for name in images), conv(), to_tokens]
    layers += [*(TOKENS[name]() for name in tokens), nn.Linear(16, 16)]
    model, seen = nn.Sequential(*layers), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for step in range(3):
        for name, when, where in changes:
            if when == step:
                CHANGES[name](layers[where % len(layers)], seen)
        if step == 0:
            optimize(model), optimize(optimizer)
        x = torch.randn(2, 16, 6, 6, requires_grad=True)
        try:
            y = model(x)
            F.cross_entropy(y.flatten(0, 1), torch.arange(72) % 16).mul(10).backward()
        except RuntimeError as error:  # an impossible view, or a write to something that was saved
            return str(error)[:40], []
        seen += y, x.grad
        optimizer.step()
        optimizer.zero_grad()
    return [*map(type, model.modules())], [*seen, *model.state_dict().values(), torch.rand(3)]


def names(table, most):
    return st.lists(st.sampled_from(list(table)), max_size=most)


def test_the_default_set_equals_stock():
    calls = collections.Counter()
    changes = st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, 2), st.integers(0, 12))

    @settings(max_examples=80)
    @given(names(IMAGES, 6), names(TOKENS, 4), st.lists(changes, max_size=4))
    def check(images, tokens, changes):
        hyperacc.undo(), outcomes.begin()
        expected = train(lambda target: target, images, tokens, changes)
        actual = train(
            lambda t: hyperacc.optimize(t, strict=True, gc=False, log_level="ERROR"), images, tokens, changes
        )
        calls.update({name: outcome.calls for name, outcome in hyperacc.report().features.items()})
        assert actual[0] == expected[0]
        for got, want in zip(actual[1], expected[1], strict=True):
            assert got.stride() == want.stride()
            torch.testing.assert_close(got, want, rtol=0, atol=3e-4 * float(want.detach().abs().max()) + 1e-6)

    check()
    served = [
        "matmul",
        "conv",
        "batchnorm",
        "attention",
        "rmsnorm",
        "gated_mlp",
        "fast_gelu",
        "cross_entropy",
        "optimizer",
    ]
    assert all(calls[name] for name in served), calls
