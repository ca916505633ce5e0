"""`keep_activations` and `generate` on a real or simulated GPU."""

import copy

import pytest
import torch

from hyperacc.hardware import devices, locate
from tests.helpers import as_stock, feature, needs_known_loop, only, slow
from tests.passes.test_generate import SAMPLING, prompts_of
from tests.rehearsal import gpu
from tests.rehearsal.test_packing import COMPILED, on_device, own_loss, simulated
from tests.second_device import graphs, runtime, watch
from tests.skipping.jobs import checkpointed, follows, model_of, needs_packing, with_lora

pytestmark = [gpu.on_device, *needs_packing]


@pytest.mark.parametrize(
    ("reentrant", "options"),
    [
        (False, {"padding": True, **COMPILED}),
        (True, {"padding": True}),
        slow(True, {"padding": False, **COMPILED}),
    ],
)
def test_blocks_are_kept_without_a_wait(reentrant, options):
    model = checkpointed(with_lora(model_of("llama"), 0.1).to(gpu.DEVICE), reentrant)
    pair = follows(model, own_loss(), 3, 5e-4, keep_activations=True, **options)
    assert feature("keep_activations")["calls"] == 2 * 2, feature("keep_activations")
    loss = own_loss()(pair.model, 2)
    with gpu.own_waits() as waits:
        loss.backward()
    assert not waits and feature("keep_activations")["calls"] == 3 * 2


@simulated
@pytest.mark.parametrize(
    ("processes", "used_gb", "is_shared"), [(1, 9, False), (2, 0, True), (None, 1, False), (0, 9, True)]
)
def test_a_neighbour_on_the_device_is_found(processes, used_gb, is_shared, monkeypatch):
    monkeypatch.setattr(runtime, "get_device_properties", lambda _: type("Properties", (), {"uuid": "0"}))
    monkeypatch.setattr(runtime, "mem_get_info", lambda _: ((80 - used_gb) << 30, 80 << 30))
    monkeypatch.setattr(locate, "computing_processes", {"GPU-0": processes}.get)
    assert devices.adapter(gpu.DEVICE, 0).is_shared() == is_shared


def agree(model, stock, **settings):
    results, random_state = [], devices.adapter(gpu.DEVICE).random_state
    for generate in (lambda **given: as_stock(stock.generate, **given), model.generate):
        torch.manual_seed(0)
        results.append((generate(**on_device(prompts_of()), **SAMPLING | settings).cpu(), random_state()))
    assert all(map(torch.equal, *results))


@needs_known_loop
@pytest.mark.parametrize("kind", ["llama", slow("gemma2"), slow("mixtral"), slow("gpt2")])
def test_sampling_gives_stocks_tokens_and_random_state(kind):
    stock = model_of(kind).to(gpu.DEVICE)
    model = only(copy.deepcopy(stock), generate=True)
    agree(model, stock, max_new_tokens=300)
    agree(model, stock, max_new_tokens=150, eos_token_id=None)
    agree(model, stock, eos_token_id=[*range(2, 90)])
    agree(model, stock, stopping_criteria=[lambda tokens, _: tokens[:, -1] % 5 == 0])
    assert feature("generate")["calls"] == 4, feature("generate")["reason"]


@needs_known_loop
@simulated
def test_a_decoding_step_is_a_replay_and_seldom_waits():
    model, prompts = only(model_of("llama").to(gpu.DEVICE), generate=True), on_device(prompts_of())
    waits = []
    for tokens in (16, 16, 48):
        before = dict(graphs.counts)
        with watch() as activity:
            model.generate(
                **prompts, do_sample=False, max_new_tokens=tokens, eos_token_id=200, pad_token_id=0
            )
        waits.append(len(activity.waits))
    assert {name: graphs.counts[name] - before[name] for name in before} == {"recorded": 1, "replayed": 47}
    assert waits[2] - waits[1] == 32 // 8


@needs_known_loop
@simulated
def test_a_step_that_cannot_be_recorded_runs_as_it_is(monkeypatch):
    monkeypatch.delattr(runtime, "CUDAGraph")
    stock = model_of("llama").to(gpu.DEVICE)
    agree(only(copy.deepcopy(stock), generate=True), stock)
    assert feature("generate")["calls"] == 1 and "no CUDA graph" in feature("generate")["reason"]
