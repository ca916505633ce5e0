"""transformers.Trainer, with one line added."""

import argparse

import transformers
from text import rows, small_llama

from hyperacc import HyperAccPlugin

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
arguments = parser.parse_args()

HyperAccPlugin().install()

transformers.set_seed(0)
settings = transformers.TrainingArguments(
    "outputs",
    max_steps=arguments.steps,
    learning_rate=1e-3,
    logging_steps=5,
    save_strategy="no",
    report_to=[],
)
transformers.Trainer(small_llama(), settings, train_dataset=rows()).train()
