"""Where torch is too old for a feature, that feature declines even when it is on, and the job is stock's."""

import pytest
import torch

from hyperacc import optimize
from tests.helpers import LEAST_TORCH, assert_matches, feature, tiny_llama

TOKENS = torch.arange(24).view(2, 12)


@pytest.mark.parametrize(("name", "least"), [*LEAST_TORCH.items(), ("ignored_labels", "2.6")])
def test_a_feature_declines_with_the_reason(name, least):
    if torch.__version__ >= least:
        pytest.skip("this torch is new enough")
    model, stock = optimize(tiny_llama(), all=False, **{name: True}), tiny_llama()
    assert_matches(model, stock, lambda m: m(TOKENS, labels=TOKENS).loss, 0)
    assert feature(name)["status"] == "skipped" and feature(name)["reason"].startswith("it needs torch")
