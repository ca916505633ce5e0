"""However a batch spells its move to the device, it is copied ahead, and arrives as it would in stock."""

import contextlib
import dataclasses
import time

import accelerate
import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import BatchEncoding, BatchFeature

import hyperacc
from tests.helpers import feature
from tests.lightning_job import QUIET
from tests.rehearsal import gpu
from tests.second_device import watch

OPTIONS = {"all": False, "device_prefetch": True, "strict": True}
#: It is not contiguous, so that a wrong memory format shows.
VALUES = (torch.arange(24.0) / 7).view(1, 2, 3, 4).mT


class Movable:
    """A batch with a `to` of its own, which the frameworks call."""

    def __init__(self, move, tensor=VALUES):
        self.move, self.tensor = move, tensor

    def to(self, device, non_blocking=False):
        return self.move(self.tensor, device)


def moved_by_accelerate(batch):
    accelerator = hyperacc.HyperAccPlugin(**OPTIONS).attach(accelerate.Accelerator())
    _, loader = accelerator.prepare(nn.Linear(4, 1), DataLoader([batch], None))
    (moved,) = loader
    return moved


@pytest.fixture(autouse=True)
def accelerate_on_the_device(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", gpu.DEVICE)


def half_on(device):
    return torch.empty(0, dtype=torch.float16, device=device)


SPELLINGS = {
    "positional": lambda x, device: x.to(device),
    "keyword": lambda x, device: x.to(device=device, non_blocking=False),
    "string": lambda x, device: x.to(f"{device.type}:0"),
    "number": lambda x, device: x.to(0),
    "dtype": lambda x, device: x.to(device, torch.bfloat16),
    "dtype keyword": lambda x, device: x.to(dtype=torch.int32, device=device),
    "copy": lambda x, device: x.to(device, torch.float32, False, True),
    "contiguous": lambda x, device: x.to(device, memory_format=torch.contiguous_format),
    "channels last": lambda x, device: x.to(device, memory_format=torch.channels_last),
    "like a tensor": lambda x, device: x.to(half_on(device)),
    "type_as": lambda x, device: x.type_as(half_on(device)),
    "as_tensor": lambda x, device: torch.as_tensor(x, dtype=torch.float64, device=device),
    "method": lambda x, device: getattr(x, device.type)(),
    "method with a number": lambda x, device: getattr(x, device.type)(0, False),
    "method with keywords": lambda x, device: getattr(x, device.type)(device=device, non_blocking=False),
}


@gpu.on_device
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_served_with_stocks_result(spelling):
    expected = SPELLINGS[spelling](VALUES, torch.device(gpu.DEVICE))
    actual = moved_by_accelerate(Movable(SPELLINGS[spelling]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    assert feature("device_prefetch")["calls"] == 1


@pytest.mark.second_device
@pytest.mark.parametrize(
    "move",
    [
        lambda x, device: x.to(torch.float16),
        lambda x, device: x.to(torch.float16, True),
        lambda x, device: x.to(non_blocking=True),
        lambda x, device: x.to("cpu", copy=True),
        lambda x, device: x.to(f"{device.type}:1"),
        lambda x, device: x.sim(1),
        lambda x, device: torch.sim.device(1)(x.to)(device.type),
        lambda x, device: torch.as_tensor(x),
    ],
)
def test_a_move_to_anywhere_else_is_left_alone(move):
    expected = move(VALUES, torch.device(gpu.DEVICE))
    torch.testing.assert_close(moved_by_accelerate(Movable(move)), expected, rtol=0, atol=0)
    assert feature("device_prefetch")["calls"] == 0


@gpu.on_device
def test_a_wrong_argument_raises_stocks_error():
    with pytest.raises(RuntimeError, match="required rank 4 tensor"):
        moved_by_accelerate(Movable(SPELLINGS["channels last"], torch.ones(2)))


@pytest.mark.second_device
@pytest.mark.parametrize(
    ("move", "is_blocking"),
    [
        (lambda x, device: x.to(device, torch.float32, False, True), True),
        (lambda x, device: x.sim(0), True),
        (lambda x, device: x.to(device, torch.float32, True), False),
        (lambda x, device: x.to(device=device, non_blocking=True), False),
        (lambda x, device: x.sim(0, True), False),
    ],
)
def test_only_a_blocking_move_waits_and_only_for_its_own_copy(move, is_blocking, monkeypatch):
    awaited = []
    monkeypatch.setattr(torch.sim.Stream, "synchronize", lambda stream: awaited.append(stream))
    moved_by_accelerate(Movable(move))
    assert len(awaited) == is_blocking and torch.sim.default_stream() not in awaited


@dataclasses.dataclass
class Pair:
    tokens: torch.Tensor
    pixels: torch.Tensor

    def __getitem__(self, name):
        return getattr(self, name)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = nn.Linear(3, 1), []

    def on_train_start(self):
        self.watching = contextlib.ExitStack()
        self.activity = self.watching.enter_context(watch())

    def on_train_end(self):
        self.watching.close()

    def training_step(self, batch):
        self.seen.append((batch["tokens"], batch["pixels"]))
        time.sleep(0.05)  # The worker gets ahead meanwhile.
        return self.linear(batch["pixels"]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


@pytest.mark.second_device
@pytest.mark.parametrize("container", [dict, BatchEncoding, BatchFeature, lambda fields: Pair(**fields)])
def test_each_container_is_copied_early_and_without_a_wait(container):
    def collate(step):
        return container({"tokens": torch.tensor([step]), "pixels": VALUES + step})

    module, callback = Module(), hyperacc.HyperAccCallback(**OPTIONS)
    trainer = lightning.Trainer(max_epochs=1, callbacks=callback, **gpu.trainer_settings() | QUIET)
    trainer.fit(module, DataLoader(range(6), None, collate_fn=collate, num_workers=1, pin_memory=True))
    assert all(int(t) == step and p.cpu().equal(VALUES + step) for step, (t, p) in enumerate(module.seen))
    assert feature("device_prefetch")["calls"] == 6 and feature("device_prefetch")["copied_early"] > 0
    assert len(module.activity.uploads) == 2 * 6 and not module.activity.waits
