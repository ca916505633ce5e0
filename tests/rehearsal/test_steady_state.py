"""What the default set adds to a step's waits and uploads once a job has settled, line by line."""

import collections
import contextlib
import functools

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import hyperacc
from tests.helpers import Mixed, as_stock, images, needs, slow
from tests.lightning_job import QUIET
from tests.perception.models import Detector
from tests.rehearsal import gpu
from tests.second_device import watch
from tests.skipping.jobs import batch_of, model_of, with_lora

pytestmark = [pytest.mark.second_device, needs("torch", "2.14"), needs("transformers", "5.0")]
#: By then the graphs are compiled, the kernels verified and the job's own waits watched.
WATCHED_STEP = 12
READING_EXPERTS = "grouped.py", "spans = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]"
rms_norm_under_autocast = pytest.mark.xfail(
    raises=hyperacc.StrictError,
    strict=torch.__version__ >= "2.14",
    reason="CUDA's autocast widens nn.RMSNorm, and ours does not",
)


class Module(lightning.LightningModule):
    """It watches from the start of one step to the start of the next, which takes in a batch's upload."""

    def __init__(self, model, make_optimizer):
        super().__init__()
        self.model, self.make_optimizer, self.watching = model, make_optimizer, contextlib.ExitStack()

    def training_step(self, batch):
        self.watching.close()
        if self.global_step == WATCHED_STEP:
            self.activity = self.watching.enter_context(watch())
        return self.model(**batch).loss if isinstance(batch, dict) else self.model(batch).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad], 1e-4)


def activity(model, batch, precision, optimizer, *callbacks):
    module = Module(model, optimizer)
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=list(callbacks), **gpu.trainer_settings(precision) | QUIET
    )
    trainer.fit(module, DataLoader([batch] * (WATCHED_STEP + 2), None, pin_memory=True))
    return module.activity


def default_set(**options):
    return hyperacc.HyperAccCallback(compile_backend=gpu.DEVICE, strict=True, **options)


def own(entries):
    return gpu.in_hyperacc((entry.file, entry.line) for entry in entries)


def others(entries):
    return collections.Counter(entry for entry in entries if not own([entry]))


JOBS = {
    "llama": lambda: (model_of("llama"), batch_of(0)),
    "lora": lambda: (with_lora(model_of("llama"), 0.1), batch_of(0)),
    "no mask": lambda: (model_of("llama"), {name: batch_of(0)[name] for name in ("input_ids", "labels")}),
    "bert": lambda: (model_of("bert", "MaskedLM"), batch_of(0)),
    "mixtral": lambda: (model_of("mixtral", num_hidden_layers=1), batch_of(0)),
    "convolutions": lambda: (Mixed(), images()[0]),
    "detector": lambda: (Detector(), images()[0]),
}


@pytest.mark.parametrize(
    ("job", "precision", "options", "waits"),
    [
        ("llama", "bf16-mixed", {}, []),
        ("llama", None, {"compile": False, "recompute": True}, []),
        ("no mask", "bf16-mixed", {"compile": False}, [gpu.COUNTING_LABELS]),
        ("lora", "bf16-mixed", {"compile": False}, []),
        ("bert", "bf16-mixed", {"compile": False}, []),
        ("mixtral", None, {"compile": False}, [READING_EXPERTS, gpu.COUNTING_LABELS]),
        ("convolutions", None, {"compile": False}, []),
        pytest.param("convolutions", "bf16-mixed", {"compile": False}, [], marks=rms_norm_under_autocast),
        ("detector", None, {"compile": False}, []),
        slow("bert", "bf16-mixed", {}, []),
    ],
)
def test_the_waits_and_uploads_of_a_step(job, precision, options, waits):
    optimizer = functools.partial(torch.optim.SGD, momentum=0.9)
    stock = as_stock(activity, *JOBS[job](), precision, optimizer)
    ours = activity(*JOBS[job](), precision, optimizer, default_set(**options))
    assert own(ours.waits) == waits
    assert not others(ours.waits) - others(stock.waits), "a library waits where it did not in stock"
    assert not own(upload for upload in ours.uploads if upload.what == "pageable")


@pytest.mark.xfail(strict=True, reason="the fused step uploads its step counts from pageable memory")
def test_adam_uploads_nothing_from_pageable_memory():
    ours = activity(*JOBS["convolutions"](), None, torch.optim.AdamW, default_set(compile=False))
    assert not own(ours.waits) and {upload.what for upload in ours.uploads} == {"pinned"}
