"""Fine-tunes a language model on prompts and answers, stock and then with HyperAccCallback.

Each paragraph of a text is a prompt, and the next one its answer. A batch is padded to its longest row, and
only the answers have labels. By default the model is a small, untrained Llama and the text is Python's own
reference manual, so nothing is downloaded.
"""

import argparse
import collections
import itertools
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
import transformers
from comparison import compare
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, UNLABELLED = 32000, -100
#: Shorter paragraphs are headings and the like.
LEAST_WORDS = 8


class LanguageModel(lightning.LightningModule):
    def __init__(self, model, learning_rate):
        super().__init__()
        self.model, self.learning_rate = model, learning_rate

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


def small_llama(paragraphs):
    split = [re.findall(r"\w+|[^\w\s]", paragraph) for paragraph in paragraphs]
    common = collections.Counter(itertools.chain(*split)).most_common(VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, start=1)}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
    )
    tokens = [[numbers.get(word, 0) for word in words] for words in split]
    return LanguageModel(transformers.LlamaForCausalLM(config), 3e-4), tokens


def pretrained(name, paragraphs):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return LanguageModel(model, 2e-5), tokenizer(paragraphs, verbose=False).input_ids


def example(prompt, answer, length):
    prompt = prompt[: length // 2]
    tokens, labels = torch.tensor(prompt + answer), torch.tensor([UNLABELLED] * len(prompt) + answer)
    return tokens[:length], labels[:length]


def collate(examples):
    tokens, labels = zip(*examples, strict=True)
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=UNLABELLED),
    }


def build(arguments):
    text = "\n\n".join(topics.values())
    if arguments.data:
        text = arguments.data.read_text(encoding="utf-8-sig", errors="replace")
    paragraphs = [
        " ".join(words) for part in re.split(r"\n\s*\n", text) if len(words := part.split()) >= LEAST_WORDS
    ]
    if len(paragraphs) < 2:
        sys.exit(
            f"{arguments.data} needs two paragraphs of {LEAST_WORDS} words or more, between blank lines."
        )
    module, tokens = pretrained(arguments.model, paragraphs) if arguments.model else small_llama(paragraphs)
    examples = [example(*pair, arguments.length) for pair in itertools.pairwise(tokens)]
    return module, torch.utils.data.DataLoader(
        examples, arguments.batch_size, shuffle=True, collate_fn=collate
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help="a Hugging Face name or folder, such as HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.add_argument("--data", type=Path, help="a UTF-8 text file, with blank lines between paragraphs")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=256, help="the most tokens in a row")
    parsed = parser.parse_args()
    if parsed.data and not parsed.data.is_file():
        parser.error(f"--data: {parsed.data} is not a file")
    if parsed.length < 2:
        parser.error("--length must be at least 2, for a prompt and an answer")
    compare(build, parsed)
