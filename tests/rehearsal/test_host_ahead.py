"""Batches are copied early, we wait for the device only if that pays, and the job's own waits are named."""

import inspect
import time
import warnings

import accelerate
import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hyperacc
from tests.helpers import feature, only
from tests.rehearsal import gpu
from tests.skipping.jobs import causal_loss, model_of, needs_lazy_logits

pytestmark = gpu.on_device
OPTIONS = {"all": False, "device_prefetch": True, "strict": True}
DATA = torch.arange(48.0).view(12, 4)


@pytest.fixture
def loader():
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
    lightning.Trainer(**gpu.trainer_settings(), max_epochs=1, callbacks=callback, **quiet).fit(module, loader)
    return torch.cat(module.seen)


def test_lightnings_next_batch_is_copied_while_this_one_runs(loader):
    stock = lightning.pytorch.strategies.Strategy.batch_to_device
    assert torch.equal(fit(Module(), loader), DATA)
    assert feature("device_prefetch")["calls"] == 6 and feature("device_prefetch")["copied_early"] > 0
    assert lightning.pytorch.strategies.Strategy.batch_to_device is stock


def test_a_transfer_hook_sees_its_batch_first_and_at_the_usual_time(loader):
    assert torch.equal(fit(WithHooks(), loader), DATA + 1)
    assert feature("device_prefetch")["calls"] == 6 and "copied_early" not in feature("device_prefetch")


def test_accelerates_next_batch(loader, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", gpu.DEVICE)
    accelerator = hyperacc.HyperAccPlugin(**OPTIONS).attach(accelerate.Accelerator())
    _, loader = accelerator.prepare(nn.Linear(4, 1), loader)
    assert torch.equal(torch.cat([time.sleep(0.05) or batch.cpu() for batch in loader]), DATA)
    assert feature("device_prefetch")["calls"] == 6 and feature("device_prefetch")["copied_early"] > 0


def test_a_plain_loop_is_told_why_not():
    hyperacc.optimize(nn.Linear(4, 1).to(gpu.DEVICE))
    assert feature("device_prefetch")["reason"] == "a plain loop copies its batches itself"


@needs_lazy_logits
@pytest.mark.parametrize("has_own_loss", [False, True])
def test_a_plain_loop_with_nothing_to_skip_soon_stops_waiting(has_own_loss):
    model = hyperacc.optimize(model_of("llama", num_hidden_layers=1).to(gpu.DEVICE), compile=False)
    tokens = torch.arange(3, 67, device=gpu.DEVICE).view(2, 32)

    def waits_in(steps):
        with gpu.own_waits() as waits:
            for _ in range(steps):
                labels = None if has_own_loss else tokens
                output = model(tokens, attention_mask=torch.ones_like(tokens), labels=labels)
                (causal_loss(output.logits, tokens) if has_own_loss else output.loss).backward()
        return waits

    assert gpu.COUNTING_LABELS in waits_in(40)
    assert waits_in(20) in ([], [gpu.COUNTING_LABELS]) and feature("ignored_labels")["calls"] == 60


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
