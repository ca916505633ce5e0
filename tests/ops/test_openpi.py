"""openpi overwrites transformers' Gemma with one whose norm takes a condition and returns a pair."""

import json

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GemmaConfig
from transformers.models.gemma import modeling_gemma as gemma

from tests.helpers import assert_matches, feature, python, ran, randomized, upstream, with_twin


class PairNorm(nn.Module):
    """Written from the contract of openpi's norm."""

    def __init__(self, width, condition=None):
        super().__init__()
        self.eps, self.dense = 1e-6, condition and nn.Linear(condition, 3 * width)
        if not condition:
            self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x, cond=None):
        n = x * x.float().pow(2).mean(-1, True).add(self.eps).rsqrt()
        if self.dense is None:
            return (n * (1 + self.weight.float())).to(x.dtype), None
        scale, shift, gate = self.dense(cond)[:, None].chunk(3, -1)
        return (n * (1 + scale.float()) + shift.float()).to(x.dtype), gate.to(x.dtype)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        config = GemmaConfig(
            hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=1, head_dim=8
        )
        config._attn_implementation = "eager"
        self.plain, self.adaptive = PairNorm(32), PairNorm(32, 6)
        self.attention, self.mlp = gemma.GemmaAttention(config, 0), gemma.GemmaMLP(config)
        self.rotary = gemma.GemmaRotaryEmbedding(config)

    def forward(self, x, cond):
        normed, _ = self.plain(x, cond=None)
        x = x + self.attention(normed, self.rotary(x, torch.arange(x.shape[1])[None]), None)[0]
        normed, gate = self.adaptive(x, cond=cond)
        return x + self.mlp(normed) * gate


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 8e-2)], ids=str)
def test_all_three_take_effect_under_checkpointing(dtype, tolerance):
    layer = Layer()
    randomized(layer.plain), layer.attention.to(dtype), layer.mlp.to(dtype)
    model, stock = with_twin(layer, rmsnorm=True, rope=True, fast_gelu=True)
    x, cond = torch.randn(2, 5, 32).to(dtype), torch.randn(2, 6, requires_grad=True)
    assert_matches(model, stock, lambda m: checkpoint(m, x, cond, use_reentrant=False), tolerance)
    assert all(map(ran, ("rmsnorm", "rope", "fast_gelu")))
    assert feature("rmsnorm")["reason"] == "2 modules"


def test_the_adaptive_norm_of_transformers():
    model, stock = with_twin(upstream("pi05", "PI05AdaptiveRMSNorm")(16), rmsnorm=True)
    assert_matches(model, stock, lambda m: torch.mul(*m(torch.randn(2, 5, 16), torch.randn(2, 16))))
    assert ran("rmsnorm")


def test_through_the_flags_with_the_gelu_inside_the_gated_kernel():
    code = """
        import hyperacc.auto, json, torch
        from tests.ops.test_openpi import Layer
        model = Layer()
        model(torch.randn(2, 5, 32), torch.randn(2, 6)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        print(json.dumps(hyperacc.report().to_dict()["features"]))
    """
    names = ("rmsnorm", "rope", "fast_gelu", "gated_mlp")
    features = json.loads(python(code, env={f"HA_USE_{name.upper()}": "1" for name in names}).stdout)
    assert [(features[name]["status"], features[name]["backend"]) for name in names] == [
        ("applied", "cpu")
    ] * 4
