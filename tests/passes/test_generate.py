"""`generate` gives stock's tokens and leaves stock's random state, or leaves the call to stock's loop."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import fx
from transformers import LogitsProcessorList
from transformers.models.llama import modeling_llama

import hyperacc
from hyperacc.hardware import native
from hyperacc.passes.model.generate import independence, kernels, sampling
from hyperacc.passes.model.generate.decoder import Decoder
from tests.helpers import as_stock, close, feature, needs_known_loop, only, slow
from tests.skipping.jobs import batch_of, checkpointed, model_of, unlabelled, with_lora

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ENDS = {"eos_token_id": [2, 3, 4, 5, 6], "pad_token_id": 0, "max_new_tokens": 24}
SAMPLING = ENDS | {"do_sample": True, "top_k": 0, "num_return_sequences": 2}
tuned = pytest.mark.skipif(not native.is_tuned(), reason="needs the C++ kernels")


def prompts_of(step=1, rows=4):
    return unlabelled(batch_of(step, "left", rows))


class Twins:
    def __init__(self, model=None, **options):
        self.model = model_of("llama") if model is None else model
        self.stock = copy.deepcopy(self.model)
        only(self.model, **{"generate": True} | options)

    def agree(self, prompts=None, ours=True, seed=0, **settings):
        """Asserts which loop has run, and gives the result."""
        prompts, before, results = prompts or prompts_of(), feature("generate")["calls"], []
        for generate in (functools.partial(as_stock, self.stock.generate), self.model.generate):
            torch.manual_seed(seed)
            result = generate(**prompts, **SAMPLING | settings)
            results.append((getattr(result, "sequences", result), torch.get_rng_state()))
        (expected, expected_state), (tokens, state) = results
        assert (tokens.dtype, tokens.stride()) == (expected.dtype, expected.stride())
        assert tokens.equal(expected) and state.equal(expected_state)
        assert feature("generate")["calls"] == before + ours, feature("generate")["reason"]
        return tokens


@needs_known_loop
@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        "gpt2",
        slow("gemma2"),
        *map(slow, ["qwen3", "mistral", "gemma3_text", "opt", "bloom", "gpt_neox", "phi"]),
    ],
)
def test_architectures_with_their_default_configs(kind):
    twins = Twins(model_of(kind).eval())
    twins.agree()
    twins.agree(prompts_of(2, rows=3), do_sample=False, top_k=None, num_return_sequences=1)
    assert feature("generate")["share_skipped"] > 0.2
    assert kind == "gemma2" or not native.is_tuned() or feature("generate")["backend"] == "cpu"


@needs_known_loop
def test_random_calls_share_their_graphs(monkeypatch):
    twins, draw, traces = Twins(), random.Random(0), []
    monkeypatch.setattr(Decoder, "_trace", lambda *args, own=Decoder._trace: traces.append(1) or own(*args))
    monkeypatch.setattr(Decoder, "run_eagerly", None)
    choices = {
        "temperature": [0.5, 2.0],
        "top_k": [1, 7],
        "top_p": [0.8],
        "min_p": [0.05],
        "typical_p": [0.9],
        "epsilon_cutoff": [0.003],
        "eta_cutoff": [0.003],
        "repetition_penalty": [1.5],
        "no_repeat_ngram_size": [2],
        "min_new_tokens": [5],
        "bad_words_ids": [[[9], [10, 11]]],
        "suppress_tokens": [[12, 13]],
        "begin_suppress_tokens": [[14]],
        "forced_eos_token_id": [2],
        "exponential_decay_length_penalty": [(3, 1.5)],
        "renormalize_logits": [True],
        "remove_invalid_values": [True],
        "eos_token_id": [None, 2, [*range(2, 40)]],
        "max_new_tokens": [1, 2, 200],
        "num_return_sequences": [1, 5, 20],
    }
    for seed in range(30):
        settings = {name: draw.choice(choices[name]) for name in draw.sample(list(choices), 3)}
        prompts = prompts_of(seed, draw.randint(1, 4))
        if draw.random() < 0.3:
            prompts = {"input_ids": prompts["input_ids"].clamp(min=7)[:, : draw.choice([1, 9])]}
        twins.agree(prompts, seed=seed, **settings)
    twins.agree(prompts_of(rows=1), num_return_sequences=1)
    assert len(traces) == 2  # for one row, and for any other number


@needs_known_loop
def test_the_report_counts_the_positions_left_out():
    tokens = Twins().agree(prompts := prompts_of(), num_return_sequences=3)
    start = prompts["input_ids"].shape[1]
    is_end = torch.isin(tokens[:, start:-1], torch.tensor(ENDS["eos_token_id"]))
    running = (is_end.cumsum(1) == 0).sum(0).clamp(min=2)
    found = feature("generate")
    assert found["rows"] == tokens[:, :-1].numel()
    assert found["rows"] - found["rows_skipped"] == 4 * start + running.sum()


@needs_known_loop
def test_equal_tokens_behind_other_masks_are_not_one_prompt():
    tokens, mask = torch.arange(10, 18).repeat(3, 1), torch.ones(3, 8, dtype=torch.long)
    mask[1, :3] = mask[2, 4] = 0
    twins = Twins()
    twins.agree({"input_ids": tokens, "attention_mask": mask})
    twins.agree({"input_ids": tokens, "position_ids": torch.arange(8) * torch.tensor([[1], [2], [1]])})


@needs_known_loop
@pytest.mark.parametrize("eos", [None, 2])
def test_a_criterion_sees_stocks_arguments_once_and_may_draw_and_change_the_model(eos):
    def criterion(tokens, scores, **rest):
        seen.append((tokens.tolist(), tokens.is_contiguous(), scores, rest, float(torch.rand(()))))
        model = twins.stock if len(seen) <= 12 else twins.model
        model.model.layers[0].self_attn.scaling = 0.3 if tokens.shape[1] % 2 else 2.0
        return tokens.shape[1] - 15 >= torch.arange(5, 13)

    seen, twins = [], Twins()
    twins.agree(stopping_criteria=[criterion], eos_token_id=eos, suppress_tokens=[2])
    assert len(seen) == 24 and seen[:12] == seen[12:]


@needs_known_loop
def test_the_step_follows_the_model_between_calls():
    twins = Twins(with_lora(checkpointed(model_of("llama")), 0.2, task_type="CAUSAL_LM"))
    twins.agree()
    assert "draws random numbers" in feature("generate")["reason"]
    assert not feature("generate")["rows_skipped"]
    for model in (twins.model, twins.stock):
        checkpointed(model).eval()  # which adds a hook to the embedding
        for weight in model.parameters():
            weight.data = weight.data * 1.1
    twins.agree()
    with twins.model.disable_adapter(), twins.stock.disable_adapter():
        twins.agree()
    assert feature("generate")["rows_skipped"]


@needs_known_loop
def test_a_mixture_of_experts_computes_every_row():
    Twins(model_of("mixtral")).agree()
    assert "sort may mix rows" in feature("generate")["reason"] and not feature("generate")["rows_skipped"]


@needs_known_loop
@pytest.mark.parametrize("way", ["inference mode", "autocast", slow("bfloat16"), "accelerate"])
def test_other_modes_of_computing(way):
    model = model_of("llama", initializer_range=0.05)
    model.lm_head.weight.data *= 400  # so that rounding seldom decides
    twins = Twins(model.bfloat16() if way == "bfloat16" else model)
    if way == "accelerate":
        from accelerate.utils import convert_outputs_to_fp32

        for model in (twins.model, twins.stock):
            model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    with torch.inference_mode(way == "inference mode"), torch.autocast("cpu", enabled=way == "autocast"):
        twins.agree(prompts_of(rows=2), max_new_tokens=4)


class Quiet:
    def put(self, _):
        pass

    def end(self):
        pass


@needs_known_loop
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 2}, "no step has run"),
        ({"streamer": Quiet()}, "streamer"),
        ({"return_dict_in_generate": True, "output_scores": True}, "more than the tokens"),
        ({"logits_processor": LogitsProcessorList([lambda _, scores: scores.flip(0)])}, "is not known"),
        ({"prefix_allowed_tokens_fn": lambda row, _: [row + 10, row + 20]}, "is not known"),
        ({"use_cache": False}, "cache"),
        ({"cache_implementation": "static"}, "cache"),
        ({"prefill_chunk_size": 4}, "prefill"),
    ],
)
def test_an_unknown_request_gets_stocks_loop(settings, reason):
    Twins().agree(ours=False, **settings)
    assert reason in feature("generate")["reason"]


@needs_known_loop
@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mistral", {"sliding_window": 20}, "sliding window"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
        ("phi3", {"pad_token_id": 0}, "its own prepare_inputs_for_generation"),
    ],
)
def test_an_unknown_model_gets_stocks_loop(kind, changes, reason):
    Twins(model_of(kind, **changes)).agree(ours=False)
    assert reason in feature("generate")["reason"]


@needs_known_loop
def test_the_users_code_runs_as_often_as_in_stock(monkeypatch):
    twins, shapes = Twins(), []
    twins.agree()
    hooks = [
        m.lm_head.register_forward_hook(lambda *call: shapes.append(call[2].shape))
        for m in vars(twins).values()
    ]
    twins.agree(ours=False)
    for hook in hooks:
        hook.remove()
    twins.agree()
    assert shapes[: len(shapes) // 2] == shapes[len(shapes) // 2 :]
    shapes.clear()
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: shapes.append(x.shape) or x.flip(-1))
    twins.agree(ours=False)
    assert shapes[: len(shapes) // 2] == shapes[len(shapes) // 2 :]


@needs_known_loop
def test_an_unknown_release_or_a_patched_loop_is_left_alone(monkeypatch):
    own = transformers.GenerationMixin._prefill
    patched = functools.wraps(own)(lambda *args, **kwargs: own(*args, **kwargs))
    twins = Twins()
    monkeypatch.setattr(transformers.GenerationMixin, "_prefill", patched)
    twins.agree(ours=False)
    hyperacc.undo()
    monkeypatch.setattr("transformers.__version__", "99.0.0")
    Twins(strict=False).agree(ours=False)
    assert "transformers 99.0 is not known" in feature("generate")["reason"]


@needs_known_loop
@tuned
def test_a_step_that_differs_from_stocks_is_not_used(monkeypatch):
    monkeypatch.setattr(kernels, "attend", lambda q, *_: q)
    twins = Twins(strict=False)
    for _ in range(2):
        twins.agree(ours=False)
    assert feature("generate")["status"] == "reverted" and "differs" in feature("generate")["reason"]


@needs_known_loop
def test_auto_traces_a_deep_model_only_if_it_generates_again():
    twins = Twins(model_of("gpt2", num_hidden_layers=9).eval(), generate="auto")
    twins.agree(ours=False)
    twins.agree()


@needs_known_loop
def test_probabilities_that_are_not_numbers_raise_stocks_error():
    twins = Twins()
    twins.agree()
    twins.model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        twins.model.generate(**prompts_of(), **SAMPLING)


@needs_known_loop
@pytest.mark.parametrize(
    ("function", "mixes"),
    [
        (lambda x, w: F.linear(x.softmax(-1), w).view(-1, 2).relu(), False),
        (lambda x, w: x[torch.arange(len(x))[:, None], torch.arange(2)], False),
        (lambda x, w: x - x.mean(0), True),
        (lambda x, w: x / x.max(), True),
        (lambda x, w: x.cumsum(0), True),
        (lambda x, w: x.softmax(-2), True),
        (lambda x, w: x.flip(0), True),
        (lambda x, w: x.roll(1), True),
        (lambda x, w: x * len(x), True),
        (lambda x, w: x + torch.arange(len(x))[:, None], True),
        (lambda x, w: x + x[:1], True),
        (lambda x, w: x[x.argmax(1) % 2], True),
        (lambda x, w: x.t().reshape(-1, 4), True),
        (lambda x, w: x @ x.t() @ x, True),
        (lambda x, w: torch.cat([x, x]), True),
        (lambda x, w: x.tril(), True),
        (lambda x, w: x.sum(1)[..., x.argmax(1) % 2], True),
        (lambda x, w: x + w[torch.arange(len(x))], True),
        (lambda x, w: F.embedding(x.argmax(1) % 2, x), True),
        (lambda x, w: F.layer_norm(x, x.shape), True),
        (lambda x, w: F.scaled_dot_product_attention(x, x, x), True),
    ],
)
def test_the_proof_that_rows_are_independent(function, mixes):
    def backend(graph: fx.GraphModule, _):
        values = (node.meta["example_value"] for node in graph.graph.nodes if node.op == "placeholder")
        rows = next(value for value in values if isinstance(value, torch.SymInt))
        found.append(independence.mixes_rows(graph.graph, rows))
        return graph.forward

    found, x = [], torch.randn(3, 4)
    torch._dynamo.mark_dynamic(x, 0)
    torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(x, torch.randn(4, 4))
    assert (found[0] is not None) == mixes, found


def test_sampling_some_rows_draws_what_torch_draws_for_all():
    draw = random.Random(0)
    for seed in range(60):
        batch, width = draw.randint(1, 6), draw.choice([1, 2, 63, 64, 65, 2496, 2497, 9000])
        torch.manual_seed(seed)
        scores = torch.randn(batch, width) * draw.choice([0, 1, 30])
        probabilities = scores.masked_fill((scores < -0.5) & (torch.arange(width) > 0), -torch.inf).softmax(1)
        rows, before = (
            torch.randperm(batch)[: draw.choice([batch, draw.randint(1, batch)])],
            torch.get_rng_state(),
        )
        rows = rows.sort().values if len(rows) == batch else rows
        expected, after = torch.multinomial(probabilities, 1)[rows, 0], torch.get_rng_state()
        torch.set_rng_state(before)
        assert sampling.sample(probabilities[rows], rows, batch).equal(expected)
        assert torch.get_rng_state().equal(after)


@tuned
@pytest.mark.parametrize(
    ("given", "stored", "computed", "tolerance"),
    [
        (torch.float32, torch.float32, torch.float32, 1e-5),
        (torch.float32, torch.float32, torch.bfloat16, 1e-2),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16, 1e-2),
        (torch.float32, torch.float16, torch.float16, 1e-3),
    ],
)
def test_the_product_of_few_rows_against_float64(given, stored, computed, tolerance):
    draw = random.Random(0)
    for _ in range(40):
        m, n, k = draw.randint(1, 16), draw.choice([1, 3, 4, 67, 1030]), draw.choice([1, 15, 16, 100, 384])
        x, weight = torch.randn(k, 1, m).to(given).permute(2, 1, 0), torch.randn(n, k).to(stored)
        bias = draw.choice([None, torch.randn(n).to(stored)])
        expected = F.linear(*(t if t is None else t.to(computed).double() for t in (x, weight, bias)))
        close(kernels.linear(x, weight, bias, computed), expected.to(computed), tolerance)


@pytest.mark.parametrize("attend", [pytest.param(kernels.attend, marks=tuned), kernels.attend_in_groups])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_attention_over_the_cache_against_float64(attend, dtype, tolerance):
    draw = random.Random(0)
    for _ in range(40):
        rows, heads, group = (draw.randint(1, 3) for _ in range(3))
        length, width, scale = (
            draw.choice([1, 5, 16, 17, 300]),
            draw.choice([3, 8, 64, 80]),
            draw.choice([None, 0.4]),
        )
        q = torch.randn(rows, 1, heads * group, width).to(dtype).transpose(1, 2)
        keys, values = (
            torch.randn(rows, heads, length + 7, width).to(dtype)[:, :, :length] for _ in range(2)
        )
        mask = torch.rand(rows, 1, 1, length) < 0.7
        mask[..., -1] = True
        wide = q.double(), *(x.double().repeat_interleave(group, 1) for x in (keys, values))
        expected = F.scaled_dot_product_attention(*wide, mask, scale=scale)
        close(attend(q, keys, values, mask, scale), expected.to(dtype), tolerance)
