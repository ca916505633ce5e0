"""The transformer operators. The eager side is transformers' or torch's own code."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F

from hyperacc import ops
from hyperacc.ops.core.samples import Maker
from hyperacc.tools.bench.case import Case, liger


def rmsnorm(make: Maker, scale: int = 1) -> Case:
    from transformers.models.llama import modeling_llama

    x, norm = make(4096 * scale, 2048), modeling_llama.LlamaRMSNorm(2048).to(make.device, make.dtype)
    return Case(
        (x, norm.weight),
        lambda x, _: norm(x),
        lambda x, weight: ops.rms_norm(x, weight, cast="input"),
        5 * x.nbytes,
        liger("rms_norm", 1e-6),
    )


def rope(make: Maker, scale: int = 1) -> Case:
    from transformers.models.llama import modeling_llama

    q, k = (
        make(4 * scale, 1024, heads, 128, grad=False).transpose(1, 2).requires_grad_() for heads in (16, 4)
    )
    tables = make(1, 1024, 128, grad=False), make(1, 1024, 128, grad=False)
    eager = modeling_llama.apply_rotary_pos_emb
    return Case(
        (q, k, *tables),
        lambda *t: eager(*t),
        ops.rope,
        4 * (q.nbytes + k.nbytes),
        liger("rope"),
    )


def new_gelu(make: Maker, scale: int = 1) -> Case:
    from transformers import activations

    x = make(4096 * scale, 2048)
    return Case((x,), activations.NewGELUActivation(), ops.fast_gelu, 5 * x.nbytes)


def torch_gelu(make: Maker, scale: int = 1) -> Case:
    x = make(4096 * scale, 2048)
    return Case((x,), lambda x: F.gelu(x, approximate="tanh"), ops.fast_gelu, 5 * x.nbytes)


def swiglu(make: Maker, scale: int = 1) -> Case:
    gate, up = make(4096 * scale, 2048), make(4096 * scale, 2048)
    return Case(
        (gate, up),
        lambda g, u: F.silu(g) * u,
        ops.swiglu,
        8 * up.nbytes,
        liger("swiglu"),
    )


def geglu(make: Maker, scale: int = 1) -> Case:
    gate, up = make(4096 * scale, 2048), make(4096 * scale, 2048)
    return Case(
        (gate, up),
        lambda g, u: F.gelu(g, approximate="tanh") * u,
        ops.geglu,
        8 * up.nbytes,
        liger("geglu"),
    )


def dropout(make: Maker, scale: int = 1) -> Case:
    x = make(4096 * scale, 2048)
    return Case((x,), lambda x: F.dropout(x, 0.1), lambda x: ops.dropout(x, 0.1), 4 * x.nbytes)


def cross_entropy(make: Maker, scale: int = 1) -> Case:
    logits = make(1024 * scale, 32000)
    return Case(
        (logits, make.integers(32000, 1024 * scale)),
        lambda logits, target: F.cross_entropy(logits.float(), target),
        ops.cross_entropy,
        3 * logits.nbytes,
        liger("cross_entropy"),
    )


def linear_cross_entropy(make: Maker, scale: int = 1) -> Case:
    weight = (make(32000, 384, grad=False) / 20).requires_grad_()
    return Case(
        (make(1024 * scale, 384), weight, make.integers(32000, 1024 * scale)),
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
        ops.linear_cross_entropy,
        0,
        liger("fused_linear_cross_entropy"),
    )


def torch_linear_cross_entropy(make: Maker, scale: int = 1) -> Case:
    """The eager side is torch's own chunked version."""
    options = torch.nn.LinearCrossEntropyOptions()
    return replace(
        linear_cross_entropy(make, scale), eager=lambda *t: F.linear_cross_entropy(*t, options=options)
    )


_ALL = [rmsnorm, rope, new_gelu, torch_gelu, swiglu, geglu, dropout, cross_entropy, linear_cross_entropy]
if hasattr(torch.nn, "LinearCrossEntropyOptions"):
    _ALL.append(torch_linear_cross_entropy)
CASES = {case.__name__: case for case in _ALL}
