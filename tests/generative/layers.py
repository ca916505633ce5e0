"""The layers that random models are made of. Images are [batch, 16, 6, 6] and tokens [batch, length, 16].

Every function here is smooth, so that rounding cannot flip a comparison.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma import modeling_gemma

from tests.invisible.models import Attention, Mlp, Norm, Swish

#: A global that `Neighbours` reads.
SETTINGS = {"mixing": 0.0}
#: Losses that layers leave for the script to add.
AUXILIARY = []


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


class Neighbours(nn.Module):
    """Treats each position alone, until a global is set."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        x = self.linear(x)
        return x + SETTINGS["mixing"] * x.roll(-1, 1) if SETTINGS["mixing"] else x


class Router(nn.Module):
    """Steers its bias by the load of all positions, without a gradient."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 2), nn.Linear(16, 32)
        self.register_buffer("bias", torch.zeros(2))

    def forward(self, x):
        shares = (self.gate(x) + self.bias).softmax(-1)
        if self.training:
            self.bias += 0.5 - shares.detach().flatten(0, -2).mean(0)
        return x + (self.experts(x).unflatten(-1, (2, 16)) * shares[..., None]).sum(-2)


class Annealed(nn.Module):
    """Its result depends on a counter, and on an average that it keeps in a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.calls, self.average = 0, nn.Parameter(torch.zeros(16), requires_grad=False)

    def forward(self, x):
        self.calls += 1
        result = (x - self.average.clone()).tanh() * (1 + 1 / self.calls)
        self.average.data.lerp_(x.detach().float().mean((0, 1)), 0.5)
        return result


class JointAttention(nn.Module):
    """Calls transformers' function, as openpi does. The last position is padding, and sees no key."""

    def __init__(self, keeps_weights):
        super().__init__()
        self.project, self.num_key_value_groups, self.keeps_weights = nn.Linear(16, 32), 2, keeps_weights

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (4, 8)).transpose(1, 2).split([2, 1, 1], 1)
        is_real = torch.arange(x.shape[1], device=x.device) < x.shape[1] - 1
        mask = torch.where(is_real & is_real[:, None], 0, torch.finfo(q.dtype).min).to(q.dtype)[None, None]
        if self.keeps_weights:
            y, weights = modeling_gemma.eager_attention_forward(self, q, k, v, mask, 0.3)
            return y.flatten(2) * weights[:, 0, :, :1]
        y, _ = modeling_gemma.eager_attention_forward(self, q, k, v, mask, 0.3)
        return y.flatten(2)


def balanced(x, layer):
    AUXILIARY.append(layer(x).softmax(-1).mean((0, 1)).square().sum())
    return x


def whitened(x, layer):
    x = layer(x)
    return (x - x.detach().mean((0, 1))) / x.detach().std()


def bottleneck(x, layer):
    y = layer(x)
    y += x
    return y


def normed(*after, norm=lambda: nn.BatchNorm2d(16)):
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), norm(), *after)


def used_twice(x, layer):
    y = layer(x)
    return nn.functional.silu(y) + y.square() / 4


def along_time(x, layer):
    return layer(x.flatten(2)).view(x.shape)


ANYWHERE = {
    "silu": lambda: nn.SiLU(inplace=True),
    "gelu": lambda: nn.GELU("tanh"),
    "erf gelu": nn.GELU,
    "dropout": lambda: nn.Dropout(0.2),
    "noise": lambda: Do(lambda x, _: x + 0.1 * torch.randn_like(x)),
    "flat": lambda: Do(lambda x, _: x.view(len(x), -1).roll(5, 1).view(x.shape)),
    "write through view": writing(lambda x: x.view(len(x), -1)[:, ::3].mul_(0.5)),
    "write through reshape": writing(lambda x: x.reshape(len(x), -1)[:, :40].zero_()),
    "write to a part": writing(lambda x: x[:, 2:5].add_(1)),
    "write to data": writing(lambda x: x.data.flatten()[:30].fill_(0.5)),
}
IMAGES = ANYWHERE | {
    "conv": conv,
    "pointwise": lambda: nn.Conv2d(16, 16, 1, bias=False),
    "depthwise": lambda: nn.Conv2d(16, 16, 3, padding=1, groups=16),
    "frozen conv, added in place": lambda: Do(add_in_place, conv().requires_grad_(False)),
    "down and up": lambda: nn.Sequential(
        nn.Conv2d(16, 32, 1), nn.Conv2d(32, 32, 3, 2, 1), nn.ConvTranspose2d(32, 16, 2, 2)
    ),
    "pool and upsample": lambda: nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2)),
    "batchnorm": lambda: nn.BatchNorm2d(16),
    "groupnorm": lambda: nn.GroupNorm(4, 16),
    "layernorm": lambda: nn.LayerNorm([6, 6]),
    "norm and activation": lambda: normed(nn.SiLU(inplace=True)),
    "groupnorm and activation": lambda: normed(nn.GELU(), norm=lambda: nn.GroupNorm(4, 16)),
    "norm used twice": lambda: Do(used_twice, normed()),
    "norm and residual": lambda: Do(bottleneck, normed()),
    "norm and residual, out of place": lambda: Do(lambda x, layer: x + layer(x), normed()),
    "grouped": lambda: nn.Sequential(
        nn.Conv2d(16, 64, 1), nn.Conv2d(64, 64, 3, 1, 1, groups=2), nn.Conv2d(64, 16, 1)
    ),
    "conv1d": lambda: Do(
        along_time, nn.Sequential(nn.Conv1d(16, 32, 1), nn.Conv1d(32, 32, 3, padding=1), nn.Conv1d(32, 16, 1))
    ),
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
    "neighbours": Neighbours,
    "router": Router,
    "annealed": Annealed,
    "auxiliary loss": lambda: Do(balanced, nn.Linear(16, 4)),
    "branch": lambda: Do(lambda x, _: x.tanh() if x.isfinite().all() else x),
    "whitened": lambda: Do(whitened, nn.Linear(16, 16)),
    "norm": Norm,
    "layernorm": lambda: nn.LayerNorm(16),
    "torch's norm": lambda: nn.RMSNorm(16),
    "mlp": lambda: Mlp(Swish()),
    "frozen mlp, added in place": lambda: Do(add_in_place, Mlp().requires_grad_(False)),
    "attention": Attention,
    "eager attention": recomputed(False, lambda: JointAttention(False)),
    "eager attention and its weights": lambda: JointAttention(True),
    "first example wiped out": lambda: Do(
        lambda x, layer: layer(x).index_fill(0, x.new_zeros(1, dtype=torch.int64), 0) + x, Attention()
    ),
    "attention with dropout": lambda: Attention(0.2),
    "checkpointed": recomputed(False, lambda: nn.Sequential(Norm(), Attention(0.1), Mlp())),
    "reentrant": recomputed(True, lambda: nn.Sequential(Norm(), Mlp())),
}
