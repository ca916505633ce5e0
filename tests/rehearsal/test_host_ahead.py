"""Batches are copied early, we wait for the device only if that pays, and the job's own waits are named."""

import inspect
import time
import warnings

import accelerate
import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, _utils

import hyperacc
from hyperacc.passes.model.ignored_labels import labelled
from tests.helpers import feature, only
from tests.rehearsal import gpu
from tests.skipping.jobs import causal_loss, model_of, needs_lazy_logits

OPTIONS = {"all": False, "device_prefetch": True, "strict": True}
DATA = torch.arange(48.0).view(12, 4)


@pytest.fixture
def loader(monkeypatch):
    """With a worker and a pinning thread, which without a GPU hands the batches on as they are."""
    if gpu.DEVICE == "cpu":
        if not hasattr(torch, "accelerator"):
            pytest.skip("this torch starts a pinning thread only for a real GPU")
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cpu"))
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
        monkeypatch.setattr(_utils.pin_memory, "pin_memory", lambda data, *_: data)
    return DataLoader(DATA, 2, num_workers=1, pin_memory=True)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = nn.Linear(4, 1), []

    def training_step(self, batch):
        self.seen.append(batch.cpu())
        time.sleep(0.05)  # in which the worker gets ahead
        return self.linear(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


class WithHooks(Module):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert batch.is_cpu and self.global_step == len(self.seen)
        batch.numpy()[:] += 1  # which raises no version counter
        return batch


def fit(module, loader):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    callback = hyperacc.HyperAccCallback(**OPTIONS)
    lightning.Trainer(accelerator=gpu.DEVICE, devices=1, max_epochs=1, callbacks=callback, **quiet).fit(
        module, loader
    )
    return torch.cat(module.seen)


def test_lightnings_next_batch_is_copied_while_this_one_runs(loader):
    stock = lightning.pytorch.strategies.Strategy.batch_to_device
    assert torch.equal(fit(Module(), loader), DATA)
    assert feature("device_prefetch")["calls"] == 6 and feature("device_prefetch")["copied_early"] > 0
    assert lightning.pytorch.strategies.Strategy.batch_to_device is stock


def test_a_transfer_hook_sees_its_batch_first_and_at_the_usual_time(loader):
    assert torch.equal(fit(WithHooks(), loader), DATA + 1)
    assert feature("device_prefetch")["calls"] == 6 and "copied_early" not in feature("device_prefetch")


def test_accelerates_next_batch(loader):
    accelerator = hyperacc.HyperAccPlugin(**OPTIONS).attach(accelerate.Accelerator())
    _, loader = accelerator.prepare(nn.Linear(4, 1), loader)
    assert torch.equal(torch.cat([time.sleep(0.05) or batch.cpu() for batch in loader]), DATA)
    assert feature("device_prefetch")["calls"] == 6 and feature("device_prefetch")["copied_early"] > 0


def test_a_plain_loop_is_told_why_not():
    hyperacc.optimize(nn.Linear(4, 1).to(gpu.DEVICE))
    assert feature("device_prefetch")["reason"] == "a plain loop copies its batches itself"


@needs_lazy_logits
@pytest.mark.parametrize("has_own_loss", [False, True])
def test_a_plain_loop_with_nothing_to_skip_soon_stops_waiting(has_own_loss, monkeypatch):
    waits, exactly = [], labelled._exactly
    monkeypatch.setattr(labelled, "_exactly", lambda has_label: waits.append(1) or exactly(has_label))
    model = hyperacc.optimize(model_of("llama", num_hidden_layers=1).to(gpu.DEVICE), compile=False)
    for step in range(60):
        if step == 40:
            waits.clear()
        tokens = torch.arange(3, 67, device=gpu.DEVICE).view(2, 32)
        output = model(
            tokens, attention_mask=torch.ones_like(tokens), labels=None if has_own_loss else tokens
        )
        (causal_loss(output.logits, tokens) if has_own_loss else output.loss).backward()
    assert len(waits) <= 1 and feature("ignored_labels")["calls"] == 60


def test_the_report_names_the_jobs_own_synchronisations(log):
    model = only(nn.Linear(4, 1).to(gpu.DEVICE), step_times=True)
    optimizer, filters = torch.optim.SGD(model.parameters(), 0), list(warnings.filters)
    x = DATA.to(gpu.DEVICE)
    for _ in range(7):
        (loss := model(x).sum()).backward()
        line = inspect.currentframe().f_lineno + 1
        assert loss.item() == loss.item()
        optimizer.step()
    assert hyperacc.report().to_dict()["synchronisations"] == [{"line": f"{__file__}:{line}", "count": 2}]
    assert f"2 x {__file__}:{line}" in str(hyperacc.report()) and any(
        "waits for the device" in m for m in log
    )
    assert warnings.filters == filters
