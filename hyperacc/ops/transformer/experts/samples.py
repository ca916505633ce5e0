"""The benchmark of stacked experts. Its two operators have their own samples."""

import torch

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker


def experts(make: Maker, scale: int = 1) -> Case:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe import modeling_qwen3_moe

    sizes = {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts": 32}
    config = Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")
    stock = modeling_qwen3_moe.Qwen3MoeExperts(config).to(make.device, make.dtype)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    weights, ids = make(1024 * scale, 32, grad=False).softmax(1).topk(8)
    return Case(
        (make(1024 * scale, 512), weights.requires_grad_(), stock.gate_up_proj, stock.down_proj),
        lambda x, routing, *_: stock(x, ids, routing),
        lambda x, routing, *stacked: ops.routed_experts(x, ids, routing, *stacked),
        0,
    )


BENCHMARKS = {"experts": experts}
