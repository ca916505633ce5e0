"""Attention with dropout as one kernel each way. A GPU has such a kernel, and the CPU has none.

Tensors are [batch, heads, tokens, width]. Forward draws a seed from the device's generator, and backward
makes the same mask from it.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch

from .library import host_views, kernel


def _for_each_query_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _weights(query, key, bias, is_causal, scale):
    scores = query.float() @ _for_each_query_head(key, query).mT * scale
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    if bias is not None:
        scores += bias
    # A query that may see no key gets zeros.
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _dropout_factors(shape, rate, seed):
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(int(seed)))
    return torch.where(draws >= rate, 1 / (1 - rate) if rate < 1 else 0.0, 0.0)


def forward(query, key, value, bias=None, rate=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    with kernel("attention"), torch.autocast("cpu", enabled=False):
        seed = torch.randint(1 << 62, (), device=query.device)
        q, k, v, host_bias, host_seed = host_views((query, key, value, bias, seed))
        weights = _weights(q, k, host_bias, is_causal, scale)
        dropped = weights * _dropout_factors(weights.shape, rate, host_seed)
        is_square = value.shape[-1] == query.shape[-1]
        output = torch.empty_like(query) if is_square else query.new_empty(*query.shape[:3], value.shape[-1])
        host_views(output).copy_(dropped @ _for_each_query_head(v, q))
        # Backward computes the weights again, so it reads neither the log-sum-exp nor the offset.
        log_sum_exp, offset = query.new_empty(query.shape[:3], dtype=torch.float32), torch.empty_like(seed)
    return output, log_sum_exp, None, None, query.shape[2], key.shape[2], seed, offset, None


def backward(grad, query, key, value, bias, *saved, scale=None):
    *_, rate, is_causal, seed, _offset = saved
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    with kernel("attention_backward"), torch.autocast("cpu", enabled=False):
        grad, q, k, v, bias, seed = host_views((grad, query, key, value, bias, seed))
        weights = _weights(q, k, bias, is_causal, scale)
        factors = _dropout_factors(weights.shape, rate, seed)
        weights_grad = grad.float() @ _for_each_query_head(v, q).mT * factors
        scores_grad = weights * (weights_grad - (weights * weights_grad).sum(-1, keepdim=True)) * scale
        by_query_head = (
            scores_grad @ _for_each_query_head(k, q),
            scores_grad.mT @ q.float(),
            (weights * factors).mT @ grad.float(),
        )
        results = [torch.empty_like(tensor) for tensor in (query, key, value)]
        for result, values in zip(host_views(results), by_query_head, strict=True):
            result.copy_(values.unflatten(1, (result.shape[1], -1)).sum(2))
    return *results, None


def _each_sequence(query, key, value, offsets, scale, before, after):
    """Variable-length attention over [rows, heads, width], in host memory."""
    results, positions = [], torch.arange(len(query))
    for start, end in itertools.pairwise(offsets.tolist()):
        distance = positions[: end - start, None] - positions[: end - start]
        is_far = ((distance > before) & (before >= 0)) | ((-distance > after) & (after >= 0))
        q, k, v = (t[None, start:end].transpose(1, 2) for t in (query, key, value))
        weights = _weights(q, k, torch.zeros(is_far.shape).masked_fill(is_far, -torch.inf), False, scale)
        results.append((weights @ _for_each_query_head(v, q))[0].transpose(0, 1))
    return torch.cat(results)


def _varlen_settings(query, offsets, longest, is_causal, scale=None, window_size_left=-1, window_size_right=-1, **_):
    assert query.dtype in (torch.float16, torch.bfloat16) and offsets.dtype == torch.int32
    offsets = host_views(offsets)
    assert offsets[-1] == len(query) and 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
    return offsets, scale or query.shape[-1] ** -0.5, window_size_left, 0 if is_causal else window_size_right


def varlen_forward(query, key, value, offsets, _, longest, __, rate, is_causal, debug, **rest):
    with kernel("varlen_attention"), torch.autocast("cpu", enabled=False):
        settings = _varlen_settings(query, offsets, longest, is_causal, **rest)
        output = torch.empty_like(query)
        host_views(output).copy_(_each_sequence(*host_views((query, key, value)), *settings))
        log_sum_exp = query.new_empty((query.shape[1], len(query)), dtype=torch.float32)
    return output, log_sum_exp, query.new_empty(2), query.new_empty(0), query.new_empty(0)


def varlen_backward(grad, query, key, value, _, __, offsets, ___, longest, ____, rate, is_causal, *state, **rest):
    with kernel("varlen_attention_backward"), torch.autocast("cpu", enabled=False):
        settings = _varlen_settings(query, offsets, longest, is_causal, **rest)
        results = [torch.empty_like(t) for t in (query, key, value)]

        def differentiate():
            inputs = [t.float().requires_grad_() for t in host_views((query, key, value))]
            return torch.autograd.grad(_each_sequence(*inputs, *settings), inputs, host_views(grad).float())

        with ThreadPoolExecutor(1) as pool:  # this thread is below autograd
            for result, values in zip(host_views(results), pool.submit(differentiate).result(), strict=True):
                result.copy_(values)
    return tuple(results)
