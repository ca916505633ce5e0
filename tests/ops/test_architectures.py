import peft
import pytest
import torch
import transformers

from tests.helpers import ROOT, randomized, slow
from tests.ops import architectures

LLAMA_OPERATORS = ["rmsnorm", "rope", "gated_mlp", "cross_entropy"]
#: Each is written almost like another one in the list.
NEAR_COPIES = """mistral qwen2 qwen2_moe gemma olmo olmoe granite cohere glm helium ernie4_5 smollm3 stablelm
    gpt_bigcode roberta mt5""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "name", [slow(name) if name in NEAR_COPIES else name for name in architectures.NAMES]
)
def test_outputs_and_gradients_match_with_the_operators_that_the_docs_list(name):
    if name in architectures.TEXT_MODELS and name not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    row = architectures.row(name)  # which compares with stock
    # In transformers 4, some models are written otherwise, and other operators take effect.
    assert (
        transformers.__version__.startswith("4.") or row in (ROOT / "docs/models.md").read_text().splitlines()
    )


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("lora", [False, True])
def test_lora_and_activation_checkpointing(lora, reentrant):
    model, call = architectures.build("llama")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))
        randomized(torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    assert architectures.check(model, call) == LLAMA_OPERATORS


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_under_autocast(name):
    model, call = architectures.build(name)
    assert "cross_entropy" in architectures.check(model, torch.autocast("cpu")(call), tolerance=0.15)
