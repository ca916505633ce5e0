"""Decoding makes tiny calls, on which any Python of ours costs more than a kernel saves."""

import contextlib
import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc.compat.torch import dispatcher
from tests.helpers import as_stock, feature, only, process_state, tiny_llama

pauses = pytest.mark.skipif(not dispatcher.HANDS_OUT_KERNELS, reason="with this torch, overrides stay")


@contextlib.contextmanager
def our_calls():
    """The names of hyperacc's Python functions that run meanwhile."""
    names, before, home = [], sys.getprofile(), hyperacc.__path__[0]

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(home):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(before)


@pauses
@pytest.mark.parametrize("autocast", [False, True])
def test_later_tokens_reach_no_route_and_no_guard(autocast):
    stock, prompts = tiny_llama(eos_token_id=None), torch.arange(8).view(2, 4)
    model = hyperacc.optimize(copy.deepcopy(stock))
    state, counts = process_state(), []
    for tokens in (10, 12):
        settings = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0, "use_cache": True}
        with torch.autocast("cpu", enabled=autocast):
            with our_calls() as names:
                generated = model.generate(prompts, **settings)
            assert torch.equal(generated, as_stock(stock.generate, prompts, **settings))
        counts.append([names.count(name) for name in ("_serve", "hold", "run")])
    assert counts[0] == counts[1] and counts[0][1:] == [0, 0]
    assert process_state() == state


class Sampler(nn.Linear):
    def generate(self, x, then=lambda: None):
        for _ in range(40):
            self(x)
        return then()


def is_overridden():
    return "aten/addmm/CPU" in process_state()[-1]


@pauses
def test_an_override_pauses_only_where_no_route_can_change_before_a_recomputation():
    model, x = only(Sampler(4, 4), matmul="auto"), torch.ones(2, 4)
    assert model.generate(x, is_overridden)
    generate = torch.no_grad()(model.generate)
    assert not generate(x, is_overridden)
    with pytest.raises(ZeroDivisionError):
        generate(x, lambda: 1 / 0)
    assert is_overridden()
    with ThreadPoolExecutor() as pool:
        pool.submit(model, x).result()
    assert generate(x, is_overridden)


def test_only_small_calls_without_a_backward_pass_skip_a_replacement():
    torch.use_deterministic_algorithms(True)  # so that no timing decides
    model, small = only(nn.RMSNorm(64), rmsnorm="auto"), torch.randn(2, 64, requires_grad=True)
    with torch.no_grad():
        model(small)
        assert feature("rmsnorm")["calls"] == 0
        model(torch.randn(4096, 64))
    assert feature("rmsnorm")["calls"] == 1
    checkpoint(model, small, use_reentrant=True).sum().backward()
    assert feature("rmsnorm")["calls"] == 3
