"""Checkpoints that are written in the background, against those of stock."""

import errno
import os
import shutil
import signal
import threading
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

import hyperacc
from hyperacc.compat.torch import serialization
from hyperacc.hardware import limits
from hyperacc.passes.host.async_checkpoint import snapshot
from hyperacc.passes.host.async_checkpoint.staging import Staging
from tests import lightning_job
from tests.helpers import Mixed, feature, images, tiny_llama

ASYNC = {"all": False, "async_checkpoint": True, "strict": True}


def contents(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in sorted(Path(folder).rglob("*")) if p.is_file()
    }


@pytest.fixture
def held(monkeypatch):
    """No write begins until the event is set. `order` has each write's start and end."""
    gate, publish = threading.Event(), Staging.publish
    gate.order = []

    def gated(staging):
        gate.order.append("start")
        assert gate.wait(60)
        publish(staging)
        gate.order.append("end")

    monkeypatch.setattr(Staging, "publish", gated)
    yield gate
    gate.set()


def fill_disk(monkeypatch):
    def write(records, file, real=serialization.write):
        real(records, "/dev/full")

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
    expected, write = Path("state.pt").read_bytes(), snapshot.of_torch_save(state, Path("state.pt"))
    for value in state.values():
        if isinstance(value, torch.Tensor):
            value.zero_()
        elif isinstance(value, list):
            value.append(None)
    write()
    assert Path("state.pt").read_bytes() == expected


# Lightning


def fit(*callbacks, folder="out", plugins=None, **saving):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, **saving)
    trainer = lightning_job.trainer(*callbacks, saver, enable_checkpointing=True, plugins=plugins)
    trainer.fit(lightning_job.Module(), lightning_job.loader(), lightning_job.loader())
    return trainer


@pytest.mark.parametrize(
    "saving",
    [{"save_top_k": -1}, {"save_last": True}, {"save_last": "link"}, {"monitor": "loss", "save_top_k": 2}],
    ids=str,
)
def test_lightning_leaves_the_files_that_stock_does(saving):
    fit(**saving)
    expected, before = contents("out"), (os.stat, torch.save, signal.getsignal(signal.SIGTERM))
    shutil.rmtree("out")
    trainer = fit(hyperacc.HyperAccCallback(**ASYNC), **saving)
    assert contents("out") == expected and feature("async_checkpoint")["calls"] >= 3
    assert (os.stat, torch.save, signal.getsignal(signal.SIGTERM)) == before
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
    def batch_ends(trainer, *_):
        if trainer.global_step == 3:  # both files of step 2 are still to be written
            assert "end" not in held.order
            held.set()

    fit(hyperacc.HyperAccCallback(**ASYNC), LambdaCallback(on_train_batch_end=batch_ends), save_last=True)
    assert held.order == ["start", "end"] * 8


def test_a_full_disk_raises_in_lightning_s_loop_and_keeps_the_last_checkpoint(monkeypatch):
    def batch_ends(trainer, *_):
        if trainer.global_step == 3:
            assert os.listdir("out") == ["step=2.ckpt"]
            fill_disk(monkeypatch)

    with pytest.raises(hyperacc.CheckpointError, match=r"step=4.ckpt: No space left") as raised:
        fit(hyperacc.HyperAccCallback(**ASYNC), LambdaCallback(on_train_batch_end=batch_ends))
    assert raised.value.errno == errno.ENOSPC and os.listdir("out") == ["step=2.ckpt"]
    assert torch.load("out/step=2.ckpt")["global_step"] == 2


def test_another_plugin_and_a_host_without_memory_write_in_the_loop(monkeypatch, log):
    class Own(TorchCheckpointIO):
        pass

    callback = hyperacc.HyperAccCallback(**ASYNC | {"strict": False})
    fit(callback, plugins=[Own()])
    assert feature("async_checkpoint")["reason"] == "written in the loop, because Own writes it"
    assert "async_checkpoint is on but idle" in log[-1]
    monkeypatch.setattr(limits, "memory", lambda: (2**30, 10))
    fit(callback, folder="small")
    assert "no memory for a copy" in feature("async_checkpoint")["reason"]
    assert not feature("async_checkpoint")["calls"] and torch.load("small/step=8.ckpt")["global_step"] == 8


# Accelerate


def prepared(options=ASYNC, **project):
    torch.manual_seed(0)
    accelerator, model = Accelerator(cpu=True, project_config=ProjectConfiguration(**project)), Mixed()
    hyperacc.HyperAccPlugin(**options).attach(accelerator)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def step():
        model(images()[0]).sum().backward()
        optimizer.step()

    step()
    return accelerator, step


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("project", [{}, {"automatic_checkpoint_naming": True, "total_limit": 2}], ids=str)
def test_accelerate_leaves_the_files_that_stock_does(project, safe):
    found = []
    for options in ({"all": False}, ASYNC):
        accelerator, step = prepared(options, project_dir="out", **project)
        Path("out/same").mkdir(parents=True)
        Path("out/same/notes.txt").write_text("the user's")
        places = [(accelerator.save_state("out/same", safe), step())[0] for _ in range(4)]
        hyperacc.undo()
        found.append((places, contents("out"), sorted(os.listdir("out"))))
        shutil.rmtree("out")
    assert found[0] == found[1] and feature("async_checkpoint")["calls"] == 4


@pytest.mark.parametrize(
    "use",
    [
        lambda _: os.path.exists("out/new/optimizer.bin"),
        lambda _: os.listdir("out"),
        lambda _: Path("out/new/extra.json").write_text("{}"),
        lambda _: torch.save({}, "out/new/extra.pt") is None,
        lambda _: safetensors.torch.load_file("out/new/model.safetensors"),
        lambda _: shutil.rmtree("out/old") is None,
        lambda _: os.system("test -e out/new/optimizer.bin") == 0,
        lambda accelerator: accelerator.load_state("out/new") is None,
        lambda accelerator: accelerator.save_state("out/next"),
        lambda accelerator: accelerator.end_training() is None,
    ],
)
def test_whatever_uses_the_checkpoint_waits_for_it(use, held):
    accelerator, step = prepared()
    Path("out/old").mkdir(parents=True)
    accelerator.save_state("out/new")
    step()
    Path("out/log.txt").write_text("this does not wait")
    assert "end" not in held.order
    threading.Timer(0.05, held.set).start()
    assert use(accelerator) and "end" in held.order


def test_a_hook_can_use_what_it_has_just_saved():
    def hook(models, weights, folder):
        torch.save(torch.ones(3), f"{folder}/new.pt")
        os.rename(f"{folder}/new.pt", f"{folder}/own.pt")

    accelerator, _ = prepared()
    accelerator.register_save_state_pre_hook(hook)
    assert torch.load(accelerator.save_state("state") / "own.pt").tolist() == [1, 1, 1]


def test_a_full_disk_raises_at_a_later_step_and_rotates_nothing(monkeypatch):
    accelerator, step = prepared(project_dir="out", automatic_checkpoint_naming=True, total_limit=1)
    accelerator.save_state()
    good = contents("out/checkpoints")
    fill_disk(monkeypatch)
    accelerator.save_state()
    os.system("true")  # the write has ended
    with pytest.raises(OSError, match="checkpoint_1: No space left"):
        step()
    assert contents("out/checkpoints") == good and os.listdir("out") == ["checkpoints"]


def test_an_error_of_the_framework_passes_through_and_leaves_nothing():
    accelerator, _ = prepared()
    accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        accelerator.save_state("state")
    assert os.listdir() == []


# transformers.Trainer


def test_the_trainer_leaves_the_files_that_stock_does_and_loads_the_best():
    tokens = torch.arange(96).view(8, 12)
    rows, found = [{"input_ids": row, "labels": row} for row in tokens], []
    for options in ({"all": False}, ASYNC):
        hyperacc.HyperAccPlugin(**options).install()
        every = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 2}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        settings = transformers.TrainingArguments(
            "out", max_steps=4, use_cpu=True, report_to=[], **every, **best
        )
        trainer = transformers.Trainer(model := tiny_llama(), settings, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        hyperacc.undo()
        files = contents("out")
        for name in [name for name in files if name.endswith("trainer_state.json")]:  # it has timings
            files[name] = transformers.TrainerState.load_from_json(f"out/{name}").best_model_checkpoint
        files = {name: data for name, data in files.items() if "training_args" not in name}
        found.append((files, model.lm_head.weight.tolist(), trainer.state.best_model_checkpoint))
        assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-4"]
        shutil.rmtree("out")
    assert found[0] == found[1] and feature("async_checkpoint")["calls"] == 4
