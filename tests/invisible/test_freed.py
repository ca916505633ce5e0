"""A finished stage's model and optimizer state are freed while hyperacc is still in place."""

import gc
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import hyperacc
from hyperacc.callbacks.plain import PlainLoop
from hyperacc.engine import Engine
from hyperacc.options import resolve
from tests import lightning_job
from tests.helpers import slow, tiny_llama

ROWS = [{"input_ids": ids, "labels": ids.where(ids % 2 == 0, -100)} for ids in torch.arange(48).view(6, 8)]


class Collator:
    """Holds the model, as transformers' DataCollatorForSeq2Seq does."""

    def __init__(self, model):
        self.model = model

    def __call__(self, rows):
        return torch.utils.data.default_collate(rows)


def plain(take=hyperacc.optimize):
    model = take(tiny_llama())
    optimizer = take(torch.optim.AdamW(model.parameters()))
    for batch in take(DataLoader(ROWS, collate_fn=Collator(model))):
        model(**batch).loss.backward()
        optimizer.step()
    model.generate(batch["input_ids"], max_new_tokens=1)
    return model, optimizer


def launched():
    PlainLoop(Engine(resolve())).install()
    return plain(take=lambda target: target)


def trainer():
    transformers = pytest.importorskip("transformers")
    hyperacc.HyperAccPlugin().install()
    settings = transformers.TrainingArguments("out", max_steps=5, bf16=True, use_cpu=True, save_strategy="no")
    model = tiny_llama()
    runner = transformers.Trainer(model, settings, Collator(model), ROWS)
    runner.train()
    return model, runner.optimizer


def lightning():
    module = lightning_job.Module()
    lightning_job.fit(module, hyperacc.HyperAccCallback())
    return module, module.trainer.optimizers[0]


@pytest.mark.parametrize("stage", [plain, slow(launched), trainer, slow(lightning)])
def test_a_finished_stage_is_freed(stage):
    model, optimizer = stage()
    model.cycle = [model, optimizer]
    moments = [value for state in optimizer.state.values() for value in state.values() if value is not None]
    references = [weakref.ref(tensor) for tensor in (*model.parameters(), *moments)]
    del model, optimizer, moments
    if stage is trainer:
        stage()  # Accelerate itself holds on to the latest one
    gc.collect()
    gc.collect()
    assert not [reference for reference in references if reference() is not None]
