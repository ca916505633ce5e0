"""A small Llama, and Python's own reference manual as bytes for it to learn. Nothing is downloaded."""

from pydoc_data.topics import topics

import torch
import transformers


def small_llama():
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def rows(length=128):
    tokens = torch.tensor(list("\n".join(topics.values()).encode()))
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]
