import collections

import pytest
import torch
import torchvision
from torch import nn

from hyperacc.passes.model.blocks import blocks_of
from tests.skipping.jobs import model_of, with_lora


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.online, self.target = model_of("llama"), model_of("llama")


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: with_lora(model_of("llama")), {"LlamaDecoderLayer": 2}),
        (Towers, {"LlamaDecoderLayer": 4}),
        (torchvision.models.resnet50, {"Bottleneck": 16}),
        (torchvision.models.convnext_tiny, {"CNBlock": 18, "Sequential": 3}),
        (torchvision.models.vgg11, {}),
    ],
    ids=["lora", "towers", "resnet", "stages", "plain layers"],
)
def test_the_repeated_blocks_are_found(build, expected):
    with torch.device("meta"):
        model = build()
    assert collections.Counter(type(block).__name__ for block in blocks_of(model)) == expected
