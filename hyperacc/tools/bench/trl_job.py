"""A fine-tuning workload under TRL's `SFTTrainer` with `padding_free`, on the same rows in the same order."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.tools.bench.workloads import PADDING


def prepare(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Sequence[tuple[Tensor, Tensor]],
    step: Callable[[Callable[[], Tensor]], Tensor],
    *,
    on_host: bool,
    in_bfloat16: bool,
) -> Callable[[], object]:
    """Returns the function that trains. `step` is given each step's forward pass, and returns its loss."""
    import datasets
    import tokenizers
    import transformers
    import trl

    class Trainer(trl.SFTTrainer):
        def compute_loss(self, *args: Any, **kwargs: Any) -> Tensor:
            forward = super().compute_loss
            return step(lambda: forward(*args, **kwargs))

    rows = [
        {"input_ids": row[row != PADDING].tolist(), "labels": labels[row != PADDING].tolist()}
        for batch in batches
        for row, labels in zip(*batch, strict=True)
    ]
    # The rows are tokens already. TRL only asks the tokenizer for its special ones.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": PADDING}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<pad>"
    )
    settings = trl.SFTConfig(
        tempfile.gettempdir(),
        padding_free=True,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        per_device_train_batch_size=len(batches[0][0]),
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        use_cpu=on_host,
        bf16=in_bfloat16,
        # As the other contenders train:
        gradient_checkpointing=False,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(rows)
    return Trainer(
        model, settings, train_dataset=data, processing_class=tokenizer, optimizers=(optimizer, None)
    ).train
