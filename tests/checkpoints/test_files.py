"""Checkpoints that are written in the background, against those of stock."""

import errno
import fcntl
import os
import shutil
import signal
import threading
import time
import types
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from transformers.trainer_utils import get_last_checkpoint

import hyperacc
from hyperacc.compat.torch import serialization
from hyperacc.hardware import limits
from hyperacc.passes.host.async_checkpoint import hooks, snapshot
from tests import lightning_job
from tests.helpers import feature, tiny_llama

ASYNC = {"all": False, "async_checkpoint": True}


def contents(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in sorted(Path(folder).rglob("*")) if p.is_file()
    }


@pytest.fixture
def held(monkeypatch):
    """No write begins until the event is set. `order` has each write's start and end."""
    gate, write = threading.Event(), serialization.write
    gate.order = []

    def gated(records, file):
        gate.order.append("start")
        assert gate.wait(60)
        write(records, file)
        gate.order.append("end")

    monkeypatch.setattr(serialization, "write", gated)
    yield gate
    gate.set()


@pytest.fixture
def slow_disk(monkeypatch):
    """Code that does not wait for a write runs before its end."""
    write = serialization.write
    monkeypatch.setattr(serialization, "write", lambda *args: time.sleep(0.05) or write(*args))


def fill_disk(monkeypatch):
    def write(records, file):
        with open("/dev/full", "wb", buffering=0) as full:
            full.write(b".")

    monkeypatch.setattr(serialization, "write", write)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))


tensors = st.builds(
    lambda shape, dtype, view: view(torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
    st.sampled_from(
        [lambda t: t, lambda t: t.flatten()[1::2], lambda t: [t, t.view(-1)], torch.Tensor.to_sparse]
    ),
)


@given(st.dictionaries(st.text(max_size=3), st.one_of(tensors, st.integers(), st.lists(st.text()))))
def test_a_snapshot_writes_the_bytes_that_torch_would_have(state):
    torch.save(state, "state.pt")
    expected, write = Path("state.pt").read_bytes(), snapshot.of_torch_save(state)
    for value in state.values():
        if isinstance(value, torch.Tensor):
            value.zero_()
        elif isinstance(value, list):
            value.append(None)
    write(Path("state.pt"))
    assert Path("state.pt").read_bytes() == expected


# Lightning


def fit(
    *callbacks, module=lightning_job.Module, saver=ModelCheckpoint, settings=None, name="{step}", **saving
):
    saver = saver("out", name, every_n_train_steps=2, **saving)
    trainer = lightning_job.trainer(saver, *callbacks, enable_checkpointing=True, **settings or {})
    trainer.fit(module(), lightning_job.loader(), lightning_job.loader())
    return trainer


def acting_at(step, action):
    """A module that acts within that training step, which does not wait for a write."""

    class Acting(lightning_job.Module):
        def training_step(self, batch):
            if self.global_step == step:
                action()
            return super().training_step(batch)

    return Acting


@pytest.mark.parametrize(
    "saving",
    [
        {"save_top_k": -1, "name": "same"},
        {"save_last": True},
        {"save_last": "link"},
        {"monitor": "loss", "save_top_k": 2},
    ],
    ids=str,
)
def test_lightning_leaves_the_files_that_stock_does(saving, slow_disk):
    fit(**saving)
    expected, before = contents("out"), signal.getsignal(signal.SIGTERM)
    shutil.rmtree("out")
    trainer = fit(hyperacc.HyperAccCallback(**ASYNC), **saving)
    assert contents("out") == expected and signal.getsignal(signal.SIGTERM) == before
    assert (feature("async_checkpoint")["calls"] >= 3) == (saving != {"save_last": "link"})
    trainer.test(dataloaders=lightning_job.loader(), ckpt_path="best", verbose=False)


def test_a_link_is_replaced_and_the_checkpoint_behind_it_stays():
    Path("out").mkdir()
    Path("old.ckpt").write_text("an earlier run's")
    Path("out/last.ckpt").symlink_to("../old.ckpt")
    fit(hyperacc.HyperAccCallback(**ASYNC), save_last=True, enable_version_counter=False)
    assert (
        Path("old.ckpt").read_text() == "an earlier run's" and torch.load("out/last.ckpt")["global_step"] == 8
    )


def test_lightning_trains_on_during_a_write_and_has_one_in_flight(held):
    def release():  # both files of step 2 are still to be written
        assert "end" not in held.order
        held.set()

    fit(hyperacc.HyperAccCallback(**ASYNC), module=acting_at(3, release), save_last=True)
    assert held.order == ["start", "end"] * 8


def keep_a_copy(*_):
    for file in Path().glob("out/*.ckpt"):
        Path("copies").mkdir(exist_ok=True)
        shutil.copy(file, f"copies/{len(os.listdir('copies'))}-{file.name}")


class CopyingModule(lightning_job.Module):
    on_train_batch_start = keep_a_copy


class CopyingSaver(ModelCheckpoint):
    def _save_checkpoint(self, *args):
        keep_a_copy(super()._save_checkpoint(*args))


class CopyingLogger(CSVLogger):
    after_save_checkpoint = keep_a_copy


class CopyingIO(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        keep_a_copy(super().save_checkpoint(*args, **kwargs))


class LaterCallback(Checkpoint):
    on_train_batch_end = keep_a_copy


class SavesByHand(lightning_job.Module):
    def on_train_epoch_end(self):
        keep_a_copy(self.trainer.save_checkpoint("out/own.ckpt"))


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (
            lambda *ours: fit(*ours, LambdaCallback(on_train_batch_start=keep_a_copy)),
            "LambdaCallback.on_train",
        ),
        (lambda *ours: fit(*ours, module=CopyingModule), "CopyingModule.on_train_batch_start waits"),
        (lambda *ours: fit(*ours, saver=CopyingSaver), "because CopyingSaver may use"),
        (lambda *ours: fit(*ours, settings={"logger": CopyingLogger("logs")}), "because CopyingLogger.after"),
        (lambda *ours: fit(*ours, settings={"plugins": [CopyingIO()]}), "because CopyingIO writes it"),
        (lambda *ours: fit(*ours, LaterCallback()), "because LaterCallback.on_train_batch_end may use"),
        (lambda *ours: fit(*ours, module=SavesByHand), "because the code that called save_checkpoint"),
    ],
    ids=["callback", "module", "saver", "logger", "io", "later callback", "by hand"],
)
def test_the_users_code_in_lightning_finds_what_stock_would_show_it(job, reason, slow_disk):
    job()
    expected = contents("copies")
    shutil.rmtree("copies"), shutil.rmtree("out")
    job(hyperacc.HyperAccCallback(**ASYNC))
    assert contents("copies") == expected and reason in feature("async_checkpoint")["reason"]


@pytest.mark.parametrize(("log_model", "name"), [(False, None), ("all", "WandbLogger.after_save_checkpoint")])
def test_a_frameworks_logger_is_in_the_way_only_if_it_uploads(log_model, name):
    logger = object.__new__(WandbLogger)  # its constructor needs wandb
    logger._log_model = log_model
    assert hooks.foreign([CSVLogger("logs"), logger], "after_save_checkpoint") == name


def test_a_killed_jobs_file_is_cleared_and_a_live_ones_stays():
    Path("out").mkdir()
    for name in ("killed", "live"):
        Path(f"out/.hyperacc-partial-{name}").write_text("half")
    with Path("out/.hyperacc-partial-live").open() as live:
        fcntl.flock(live, fcntl.LOCK_EX)
        fit(hyperacc.HyperAccCallback(**ASYNC))
    assert sorted(os.listdir("out")) == [".hyperacc-partial-live", "step=8.ckpt"]


def test_a_full_disk_raises_in_lightning_s_loop_and_keeps_the_last_checkpoint(monkeypatch):
    def batch_ends(trainer, *_):
        if trainer.global_step == 3:
            fill_disk(monkeypatch)

    with pytest.raises(hyperacc.CheckpointError, match=r"step=4.ckpt: No space left") as raised:
        fit(hyperacc.HyperAccCallback(**ASYNC), LambdaCallback(on_train_batch_end=batch_ends))
    assert raised.value.errno == errno.ENOSPC and os.listdir("out") == ["step=2.ckpt"]
    assert torch.load("out/step=2.ckpt")["global_step"] == 2


def test_a_host_without_memory_writes_in_the_loop(monkeypatch, log):
    monkeypatch.setattr(limits, "memory", lambda: (2**30, 10))
    fit(hyperacc.HyperAccCallback(**ASYNC))
    assert "no memory for a copy" in feature("async_checkpoint")["reason"]
    assert not feature("async_checkpoint")["calls"] and torch.load("out/step=8.ckpt")["global_step"] == 8
    assert "async_checkpoint is on but idle" in log[-1]


# Accelerate


def test_save_state_writes_in_the_loop_and_the_report_says_so():
    accelerator = hyperacc.HyperAccPlugin(**ASYNC).attach(Accelerator(cpu=True))
    accelerator.prepare(torch.nn.Linear(2, 2))
    assert "model.safetensors" in os.listdir(accelerator.save_state("state"))
    assert feature("async_checkpoint")["reason"].startswith("written in the loop, because the script may use")


# transformers.Trainer


def build(trainer=transformers.Trainer, callbacks=None, **settings):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(8, 12)]
    settings = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1} | settings
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], **settings)
    return trainer(tiny_llama(), arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)


def with_stock_and_ours(job):
    """What the job returns, and the files that it leaves."""
    found = []
    for options in ({"all": False}, ASYNC):
        hyperacc.HyperAccPlugin(**options).install()
        result, files = job(), contents("out")
        hyperacc.undo()
        for name in [name for name in files if name.endswith("trainer_state.json")]:  # it has timings
            files[name] = transformers.TrainerState.load_from_json(f"out/{name}").best_model_checkpoint
        found.append((result, {name: "training_args" in name or data for name, data in files.items()}))
        shutil.rmtree("out")
    return found


def stepping(step, action):
    """A Trainer that acts within that training step, which does not wait for a write."""

    class Acting(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            if self.state.global_step == step:
                action()
            return super().compute_loss(*args, **kwargs)

    return Acting


@pytest.mark.parametrize("greater_is_better", [True, False])
def test_the_trainer_leaves_the_files_that_stock_does_and_loads_the_best(greater_is_better, slow_disk):
    def job():
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        trainer = build(eval_strategy="steps", eval_steps=1, greater_is_better=greater_is_better, **best)
        trainer.train()
        return trainer.model.lm_head.weight.tolist(), trainer.state.best_model_checkpoint

    stock, ours = with_stock_and_ours(job)
    assert ours == stock and feature("async_checkpoint")["calls"] == 3


def test_the_trainer_trains_on_and_a_file_added_meanwhile_is_kept(held):
    def add_a_file():
        assert "end" not in held.order and get_last_checkpoint("out") is None
        Path("out/checkpoint-1").mkdir()
        Path("out/checkpoint-1/notes.txt").write_text("the user's")
        held.set()

    hyperacc.HyperAccPlugin(**ASYNC).install()
    build(stepping(1, add_a_file), max_steps=2, save_total_limit=None).train()
    assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-2"]
    assert set(os.listdir("out/checkpoint-1")) == {"notes.txt", *os.listdir("out/checkpoint-2")}


def keep_the_last(*_, **__):
    if last := get_last_checkpoint("out"):
        shutil.copytree(last, f"out/copy-of-{Path(last).name}", dirs_exist_ok=True)


def subclass(parent, method):
    """One that copies the last checkpoint after that method."""

    def override(self, *args, **kwargs):
        keep_the_last(getattr(parent, method)(self, *args, **kwargs))

    return type("Own", (parent,), {method: override})


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("on_save", "because Own.on_save may use"),
        ("on_step_begin", "Own.on_step_begin waits"),
        ("_save", "because Own._save may use"),
        ("_save_checkpoint", "because Own._save_checkpoint may use"),
    ],
)
def test_the_users_code_in_the_trainer_finds_what_stock_would_show_it(method, reason, slow_disk):
    def job():
        if method.startswith("on_"):
            build(callbacks=[subclass(transformers.TrainerCallback, method)], max_steps=2).train()
        else:
            build(subclass(transformers.Trainer, method), max_steps=2).train()

    stock, ours = with_stock_and_ours(job)
    assert ours == stock and reason in feature("async_checkpoint")["reason"]


def test_a_script_that_catches_an_error_finds_the_last_checkpoint(slow_disk):
    hyperacc.HyperAccPlugin(**ASYNC).install()
    with pytest.raises(ZeroDivisionError):
        build(stepping(2, lambda: 1 / 0)).train()
    assert os.listdir("out") == ["checkpoint-2"] and feature("async_checkpoint")["calls"] == 2


def test_a_full_disk_raises_in_the_trainers_loop_and_rotates_nothing(monkeypatch):
    class Fills(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                fill_disk(monkeypatch)

    hyperacc.HyperAccPlugin(**ASYNC).install()
    with pytest.raises(hyperacc.CheckpointError, match="checkpoint-2: No space left"):
        build(callbacks=[Fills]).train()
    assert os.listdir("out") == ["checkpoint-1"] and torch.load("out/checkpoint-1/optimizer.pt")["state"]
