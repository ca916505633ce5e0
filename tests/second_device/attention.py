"""Attention with dropout, and over sequences that lie end to end. A GPU has such kernels, and the CPU none.

Tensors are [batch, heads, tokens, width]. Forward draws a seed from the device's generator, and backward
makes the same mask from it.
"""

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


def _gradients(grad, q, k, v, weights, factors, scale):
    """Those of the keys and values have a head for each query head."""
    weights_grad = grad.float() @ _for_each_query_head(v, q).mT * factors
    scores_grad = weights * (weights_grad - (weights * weights_grad).sum(-1, keepdim=True)) * scale
    return (
        scores_grad @ _for_each_query_head(k, q),
        scores_grad.mT @ q.float(),
        (weights * factors).mT @ grad.float(),
    )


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
        by_query_head = _gradients(grad, q, k, v, weights, factors, scale)
        results = [torch.empty_like(tensor) for tensor in (query, key, value)]
        for result, values in zip(host_views(results), by_query_head, strict=True):
            result.copy_(values.unflatten(1, (result.shape[1], -1)).sum(2))
    return *results, None


def _as_batch(*tensors):
    """From [rows, heads, width]."""
    return [t.transpose(0, 1)[None] for t in host_views(tensors)]


def _varlen_weights(q, k, sequences, is_causal, scale, window_size_left=-1, window_size_right=-1, **_):
    """As in Flash Attention, a sequence's last query stands at its last key."""
    assert q.dtype in (torch.float16, torch.bfloat16)
    numbers, from_the_end = [], []
    for tensor, offsets, longest in zip((q, k), host_views(sequences[:2]), sequences[2:], strict=True):
        rows = torch.arange(tensor.shape[2])
        assert offsets.dtype == torch.int32 and offsets[-1] == len(rows)
        assert 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
        numbers.append(torch.bucketize(rows, offsets, right=True))
        from_the_end.append(rows - offsets[numbers[-1]])
    is_hidden, distances = numbers[0][:, None] != numbers[1], from_the_end[0][:, None] - from_the_end[1]
    for sign, reach in ((1, window_size_left), (-1, 0 if is_causal else window_size_right)):
        is_hidden |= (sign * distances > reach) & (reach >= 0)
    return _weights(q, k, torch.where(is_hidden, -torch.inf, 0), False, scale)


def varlen_forward(query, key, value, *rest, scale=None, **window):
    scale, sequences, is_causal = scale or query.shape[-1] ** -0.5, rest[:4], rest[5]
    with kernel("varlen_attention"), torch.autocast("cpu", enabled=False):
        output = torch.empty_like(query)
        q, k, v, result = _as_batch(query, key, value, output)
        result.copy_(
            _varlen_weights(q, k, sequences, is_causal, scale, **window) @ _for_each_query_head(v, q)
        )
        log_sum_exp = query.new_empty((query.shape[1], len(query)), dtype=torch.float32)
        return output, log_sum_exp, query.new_empty(2), query.new_empty(0), query.new_empty(0)


def varlen_backward(grad, query, key, value, *saved, scale=None, **window):
    sequences, is_causal = saved[2:6], saved[7]
    scale = scale or query.shape[-1] ** -0.5
    with kernel("varlen_attention_backward"), torch.autocast("cpu", enabled=False):
        grad, q, k, v = _as_batch(grad, query, key, value)
        weights = _varlen_weights(q, k, sequences, is_causal, scale, **window)
        results = [torch.empty_like(tensor) for tensor in (query, key, value)]
        for result, values in zip(
            _as_batch(*results), _gradients(grad, q, k, v, weights, 1, scale), strict=True
        ):
            result.copy_(values.unflatten(1, (result.shape[1], -1)).sum(2))
    return tuple(results)
