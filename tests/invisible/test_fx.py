"""`torch.fx` and `inspect` see an optimised model as they see stock's."""

import copy
import inspect
from math import sqrt

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

import hyperacc
from tests.helpers import as_stock, close, feature, images, only


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Gated(), Gated())
        self.norm, self.head = nn.RMSNorm(8), nn.Linear(8, 8)

    def body(self, x):
        return self.head(F.gelu(self.norm(self.blocks(x)), approximate="tanh")) / sqrt(x.shape[-1])


class KeywordOnly(Base):
    def forward(self, x, *, scale: float = 2.0):
        return self.body(x) * scale


class Defaults(Base):
    def forward(self, x, /, scale=2.0):
        return self.body(x) * scale


class Variadic(Base):
    def forward(self, x, *args, **kwargs):
        return self.body(x) * args[0]


class Closure(Base):
    def forward(self, x, scale=2.0):
        return super().body(x) * scale * sqrt(x.shape[0])


@pytest.mark.parametrize("cls", [KeywordOnly, Defaults, Variadic, Closure])
@pytest.mark.parametrize("options", [{}, {"rmsnorm": True, "gated_mlp": True, "fast_gelu": True}])
def test_symbolic_trace_gives_stock_s_graph(cls, options):
    model, x, signature = cls(), torch.randn(4, 8), inspect.signature(cls.forward)
    stock = fx.symbolic_trace(copy.deepcopy(model))
    traced = fx.symbolic_trace(hyperacc.optimize(model, **options))
    assert traced.code == stock.code and inspect.signature(cls.forward) == signature
    close(traced(x, 3.0), as_stock(stock, x, 3.0))


def test_replacements_return_after_a_trace_even_if_it_fails():
    class Branching(Base):
        def forward(self, x):
            return self.body(x) if x.sum() > 0 else x

    model = only(Branching(), gated_mlp=True)
    with pytest.raises(fx.proxy.TraceError):
        fx.symbolic_trace(model)
    model(torch.ones(4, 8))
    assert feature("gated_mlp")["calls"] == 2


def test_torchvision_extracts_features():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    from torchvision.models.resnet import BasicBlock

    model = nn.Sequential(nn.Conv2d(3, 8, 1), BasicBlock(8, 8), BasicBlock(8, 8), nn.RMSNorm(8))
    stock, nodes, x = copy.deepcopy(model), ["1.relu_1", "3"], images()[0]
    names, expected = (
        extraction.get_graph_node_names(stock),
        extraction.create_feature_extractor(stock, nodes)(x),
    )
    hyperacc.optimize(model, channels_last=True, rmsnorm=True)
    assert extraction.get_graph_node_names(model) == names
    for node, found in extraction.create_feature_extractor(model, nodes)(x).items():
        close(found, expected[node])
        assert found.stride() == expected[node].stride()
