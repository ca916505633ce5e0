"""TRL's SFT, DPO or GRPO on paragraphs of Python's reference manual. It knows nothing of hyperacc.

pip install trl
python train_with_trl.py dpo
hyperacc run -- python train_with_trl.py dpo
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl

WARM_UP = 2


class StepLog(transformers.TrainerCallback):
    def __init__(self):
        self.ends, self.logs = [], []

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.ends.append(time.perf_counter())
            self.logs.append(logs)


def examples(method):
    split = [part.split() for part in "\n\n".join(topics.values()).split("\n\n")]
    texts = [" ".join(words) + "\n" for words in split if 8 <= len(words) <= 80]
    for prompt, answer, other in zip(texts, texts[1:], reversed(texts), strict=False):
        rest = {"sft": {"completion": answer}, "dpo": {"chosen": answer, "rejected": other}, "grpo": {}}
        yield {"prompt": prompt} | rest[method]


def distinct_words(completions, **_):
    return [float(len(set(text.split()))) for text in completions]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("method", choices=("sft", "dpo", "grpo"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--bf16", action="store_true", help="use TRL's default of bfloat16 on CPU too")
arguments = parser.parse_args()
if arguments.steps <= WARM_UP:
    parser.error(f"--steps must be above {WARM_UP}, the number of steps that are not timed")

trainer_class, config_class, settings = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, {"per_device_train_batch_size": 4}),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, {"per_device_train_batch_size": 2}),
    "grpo": (
        trl.GRPOTrainer,
        trl.GRPOConfig,
        {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 16},
    ),
}[arguments.method]
log, on_cpu = StepLog(), not torch.cuda.is_available()
with tempfile.TemporaryDirectory() as folder:
    common = {"max_steps": arguments.steps, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    trainer_class(
        model=arguments.model,
        args=config_class(folder, use_cpu=on_cpu, bf16=arguments.bf16 or not on_cpu, **common, **settings),
        train_dataset=datasets.Dataset.from_list(list(examples(arguments.method))),
        callbacks=[log],
        **({"reward_funcs": distinct_words} if arguments.method == "grpo" else {}),
    ).train()
for key in ("loss", "grad_norm"):
    print(f"{key}:", *(f"{float(logs[key]):.6f}" for logs in log.logs))
print(f"step: {statistics.mean(b - a for a, b in itertools.pairwise(log.ends[WARM_UP - 1 :])):.2f} s")
