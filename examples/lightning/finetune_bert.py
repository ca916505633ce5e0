"""Fine-tunes a pretrained BERT as a classifier, stock and then with HyperAccCallback.

It learns whether a sentence of Python's reference manual comes from a page about statements.
"""

import argparse
import re
from pydoc_data.topics import topics

import lightning
import torch
import transformers
from comparison import compare


class Classifier(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


def build(arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    examples = [
        tokenizer(sentence, truncation=True, max_length=128) | {"labels": int("statement" in page[:80])}
        for page in topics.values()
        for sentence in re.split(r"(?<=\.)\s", page)
    ]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    loader = torch.utils.data.DataLoader(examples, arguments.batch_size, shuffle=True, collate_fn=collate)
    return Classifier(arguments.model), loader


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="google-bert/bert-base-uncased", help="a Hugging Face name or folder"
    )
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=8)
    compare(build, parser.parse_args())
