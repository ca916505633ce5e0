"""Trains a language model on real text, stock and then with HyperAccCallback.

By default the model is a small Llama and the text is Python's own reference manual, so nothing is downloaded.
"""

import argparse
import collections
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
import transformers
from comparison import compare

VOCABULARY = 32000


class LanguageModel(lightning.LightningModule):
    def __init__(self, model, learning_rate):
        super().__init__()
        self.model, self.learning_rate = model, learning_rate

    def training_step(self, tokens):
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


def small_llama(text):
    words = re.findall(r"\w+|[^\w\s]", text)
    common = collections.Counter(words).most_common(VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, start=1)}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
    )
    return LanguageModel(transformers.LlamaForCausalLM(config), 3e-4), [
        numbers.get(word, 0) for word in words
    ]


def pretrained(name, text):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return LanguageModel(model, 2e-5), transformers.AutoTokenizer.from_pretrained(name)(
        text, verbose=False
    ).input_ids


def build(arguments):
    text = "\n".join(topics.values())
    if arguments.data:
        text = arguments.data.read_text(encoding="utf-8-sig", errors="replace")
    module, tokens = pretrained(arguments.model, text) if arguments.model else small_llama(text)
    if len(tokens) < arguments.length:
        sys.exit(f"{arguments.data} has {len(tokens)} tokens, fewer than --length {arguments.length}.")
    rows = torch.tensor(tokens).unfold(0, arguments.length, arguments.length)
    return module, torch.utils.data.DataLoader(rows, batch_size=arguments.batch_size, shuffle=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help="a Hugging Face name or folder, such as HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.add_argument("--data", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parsed = parser.parse_args()
    if parsed.data and not parsed.data.is_file():
        parser.error(f"--data: {parsed.data} is not a file")
    compare(build, parsed)
