"""Real datasets of torchvision and `datasets`, and ways to compare a tuned loader with a stock one."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, get_worker_info
from torchvision import datasets as vision

from hyperacc.hardware import limits
from hyperacc.hardware.devices import adapter
from hyperacc.passes.dataloader import read_ahead
from tests.helpers import only

SIZE = 24
PIXELS = np.random.default_rng(0).integers(0, 256, (SIZE, 10, 10, 3), dtype=np.uint8)


class Numbers(Dataset):
    """A dataset of the user's. A sample is its index, and whether a worker loaded it."""

    def __init__(self, held=None, size=SIZE):
        self.held, self.size = held, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, get_worker_info() is not None])


def write_images(root):
    for index, pixels in enumerate(PIXELS):
        (folder := root / f"class{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return root


def in_memory(transform, cls=vision.CIFAR10):
    """The real class, without its download."""
    dataset = cls.__new__(cls)
    vision.VisionDataset.__init__(dataset, "unused", transform=transform)
    if cls is vision.CIFAR10:
        dataset.data, dataset.targets = PIXELS.copy(), list(range(SIZE))
    else:
        dataset.data, dataset.targets = torch.tensor(PIXELS[..., 0]), torch.arange(SIZE)
    return dataset


def arrow_images(paths=None):
    datasets = pytest.importorskip("datasets")

    def encoded(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return file.getvalue()

    images = paths or list(map(encoded, PIXELS))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(num_classes=SIZE))
    return datasets.Dataset.from_dict({"image": images, "label": range(SIZE)}, features).with_format("torch")


def spare_cpus(monkeypatch, count, eager=True):
    """With `eager`, workers start although the tiny datasets here would not repay them."""
    monkeypatch.setattr(limits, "allowed_cpus", lambda: set(range(count + torch.get_num_threads())))
    monkeypatch.setattr(limits, "cpu_quota", lambda: None)
    monkeypatch.setattr(limits, "memory", lambda: (2**40, 2**40))
    monkeypatch.setattr(limits, "shared_memory", lambda: None)
    monkeypatch.setattr("hyperacc.api.likely_device", lambda: adapter("cpu"))
    if eager:
        monkeypatch.setattr(read_ahead, "_HANDOVER", -100.0)


def on_auto(loader, **options):
    return only(loader, **{"dataloader": "auto", "strict": False} | options)


def asked(loader, **options):
    return only(loader, **{"dataloader": True, "strict": False} | options)


def described(batch):
    """All that a loop can tell about a batch, as plain values."""
    if isinstance(batch, torch.Tensor):
        return (
            type(batch),
            batch.dtype,
            batch.stride(),
            batch.is_shared(),
            batch.is_inference(),
            batch.tolist(),
        )
    if hasattr(batch, "items"):
        return type(batch), {key: described(value) for key, value in batch.items()}
    return (type(batch), list(map(described, batch))) if isinstance(batch, list | tuple) else batch


def seeded_run(job, tune, seed=0):
    """What `job(tune)` returns, and the next number of each global generator."""
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)
    return job(tune), torch.rand(()).item(), random.random(), np.random.rand()


def assert_as_stock(job, tune=on_auto):
    stock = seeded_run(job, lambda loader: loader)
    assert seeded_run(job, tune) == stock
