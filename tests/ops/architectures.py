"""Many architectures at tiny size, under the default set.

`python -m tests.ops.architectures` prints the table of docs/models.md.
"""

import copy
from unittest import mock

import timm
import torch
import transformers

import hyperacc
from hyperacc.guard import timing
from hyperacc.ops.layers.attention import flash
from hyperacc.passes.model.blocks import blocks_of
from tests.helpers import assert_same, feature, observe
from tests.skipping.jobs import follows, groups_of, own_loss, skipped

OPERATORS = ("rmsnorm", "rope", "gated_mlp", "experts", "fast_gelu", "cross_entropy")
SKIPPING = ("ignored_labels", "shared_prefix", "padding")
COLUMNS = *OPERATORS, *SKIPPING
SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "rotary_dim": 4,
    "d_ff": 48,
    "d_kv": 8,
    "num_decoder_layers": 2,
    "embedding_size": 16,
    "ffn_dim": 48,
    "word_embed_proj_dim": 32,
    "use_cache": False,
    "initializer_range": 0.2,
}
CHANGES = {
    "deepseek_v3": {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
                    "v_head_dim": 8, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "t5": {"decoder_start_token_id": 0},
    "mt5": {"decoder_start_token_id": 0},
}  # fmt: skip
TEXT = {
    transformers.AutoModelForCausalLM: """
        llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text phi phi3 olmo
        olmo2 olmoe granite cohere cohere2 glm glm4 helium ernie4_5 smollm3 starcoder2 stablelm nemotron
        nanochat deepseek_v3 gpt_oss gpt2 gptj gpt_neo gpt_neox gpt_bigcode falcon opt bloom""",
    transformers.AutoModelForMaskedLM: "bert roberta albert modernbert",
    transformers.AutoModelForSeq2SeqLM: "t5 mt5",
}
TEXT_MODELS = {name: auto for auto, names in TEXT.items() for name in names.split()}
PATCHES = {"img_size": 32, "embed_dim": 32, "depth": 2, "num_heads": 2}
IMAGE_MODELS = {
    "eva02_tiny_patch14_224": PATCHES | {"img_size": 28},
    "vit_small_patch16_rope_224": PATCHES,
    "aimv2_large_patch14_224": PATCHES | {"img_size": 28},
    "vit_base_patch16_siglip_gap_224": PATCHES | {"act_layer": "gelu_tanh"},
    "vit_giant_patch14_dinov2": PATCHES | {"img_size": 28},
    "convnext_zepto_rms": {},
    "test_resnet": {},
    "test_efficientnet": {},
}
NAMES = [*TEXT_MODELS, *IMAGE_MODELS]


def build(name):
    """The model, and a function from it to a tensor that all its outputs flow into."""
    torch.manual_seed(0)
    if name in IMAGE_MODELS:
        side = IMAGE_MODELS[name].get("img_size", 64)
        x = torch.randn(4, 3, side, side)
        return timm.create_model(name, num_classes=7, **IMAGE_MODELS[name]).eval(), lambda model: model(x)
    defaults = transformers.AutoConfig.for_model(name)
    settable = {
        key: value
        for key, value in SIZES.items()
        if not isinstance(getattr(type(defaults), key, 0), property)
    }
    sizes = {
        defaults.attribute_map.get(key, key): value
        for key, value in settable.items()
        if hasattr(defaults, key)
    }
    model = TEXT_MODELS[name].from_config(
        transformers.AutoConfig.for_model(name, **sizes | CHANGES.get(name, {}))
    )
    tokens = torch.randint(3, 99, (2, 9))

    def call(model):
        output = model(input_ids=tokens, labels=tokens)
        return output.logits.flatten() / 100 + output.loss

    return model.train(), call


def check(model, call, tolerance=2e-4):
    """Compares outputs and every gradient with stock, and returns the operators whose kernels ran."""
    expected = observe(copy.deepcopy(model), call)  # first, as a rotary function is patched for all
    # At these sizes the timing would keep most originals, and nothing would be tested.
    with mock.patch.object(timing, "time_share", return_value=0.5):
        assert_same(
            observe(hyperacc.optimize(model, strict=True, log_level="ERROR"), call), expected, tolerance
        )
    features = hyperacc.report().features
    return [name for name in OPERATORS if features[name].calls and features[name].backend == "cpu"]


def check_padded(model):
    """Trains beside stock on padded batches. Returns the table's cells for the features that skip rows."""
    settings = {"tolerance": 3e-4, "all": True, "padding": True, "log_level": "ERROR"}
    settings["shared_prefix"] = bool(blocks_of(model))  # or `strict` would raise
    with mock.patch.object(timing, "time_share", return_value=0.5), mock.patch.object(flash, "MIN_SCORES", 1):
        pair = follows(model, own_loss(rows=6), steps=1, **settings).follow(own_loss(side="left"), 1, 3e-4)
        padding = feature("padding")
        pair.follow(lambda model, step: model(**groups_of(step)).loss, 1, 3e-4)
    obstacle = padding["reason"].partition("because ")[2] or "it repeats no block"
    is_packed = padding["rows_skipped"] and not padding["fills"]
    return {
        "ignored_labels": "yes" * bool(feature("ignored_labels")["calls"]),
        "padding": "packed" if is_packed else obstacle,
        "shared_prefix": "yes" * bool(skipped("shared_prefix") and not feature("shared_prefix")["fills"]),
    }


def row(name):
    cells = dict.fromkeys(check(*build(name)), "yes")
    hyperacc.undo()
    if name in TEXT_MODELS:
        cells |= check_padded(build(name)[0])
        hyperacc.undo()
    return f"| {name} | {' | '.join(cells.get(column, '') for column in COLUMNS)} |"


if __name__ == "__main__":
    print(f"| Architecture | {' | '.join(f'`{name}`' for name in COLUMNS)} |")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name in NAMES:
        print(row(name), flush=True)
