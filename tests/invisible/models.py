"""Layers as people write them, and a comparison of one piece of code with and without the default set."""

import torch
import torch.nn.functional as F
from torch import nn

import hyperacc
from tests.helpers import close


class Norm(nn.Module):
    """Llama's RMSNorm, which can be faded out."""

    def __init__(self, width=16):
        super().__init__()
        self.weight, self.eps, self.share = nn.Parameter(torch.rand(width) + 0.5), 1e-6, 1.0

    def forward(self, x):
        wide = x.float()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)
        return self.weight * (normed if self.share == 1 else self.share * normed + (1 - self.share) * x)


class Swish(nn.Module):
    beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


class Mlp(nn.Module):
    def __init__(self, act=F.silu, width=16, inner=24):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(width, inner),
            nn.Linear(width, inner),
            nn.Linear(inner, width),
        )
        self.act, self.p = act, 0.0

    def forward(self, x):
        return self.down(F.dropout(self.act(self.gate(x)) * self.up(x), self.p, self.training))


class Attention(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.project, self.p = nn.Linear(16, 48), p

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.p, is_causal=True)
        return y.transpose(1, 2).reshape(x.shape)


def assert_equivalent(actual, expected, tolerance):
    if isinstance(expected, torch.Tensor):
        close(actual, expected, tolerance if expected.is_floating_point() else 0)
    elif isinstance(expected, list | tuple):
        for got, want in zip(actual, expected, strict=True):
            assert_equivalent(got, want, tolerance)
    else:
        assert actual == expected


def same_as_stock(case, tolerance=1e-4, **options):
    """`case(optimize)` gives the same before hyperacc is in the process and with it."""
    torch.manual_seed(0)
    expected = case(lambda target: target)
    torch.manual_seed(0)
    actual = case(lambda target: hyperacc.optimize(target, strict=True, log_level="ERROR", **options))
    assert_equivalent(actual, expected, tolerance)
