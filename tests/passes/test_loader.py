import multiprocessing
import random
import sqlite3
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info

import hyperacc
from hyperacc.hardware import limits
from hyperacc.hardware.devices import adapter
from hyperacc.passes import Job
from hyperacc.passes.dataloader import spare_cpus
from tests.helpers import feature, only

MB = 2**20
SHARED_GENERATOR = np.random.default_rng(0)


class Numbers(Dataset):
    def __init__(self, held=None, size=64):
        self.held, self.size = held, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class Slow(Numbers):
    def __getitem__(self, index):
        time.sleep(0.01)
        return index


class Large(Numbers):
    def __getitem__(self, index):
        return torch.zeros(10 * MB)


class Counting(Numbers):
    def __getitem__(self, index):
        self.held += 1
        return self.held


class Caching(Numbers):
    def __getitem__(self, index):
        return self.held.setdefault(index, random.random())


class UsesGlobalGenerator(Numbers):
    def __getitem__(self, index):
        return SHARED_GENERATOR.random()


class MakesGeneratorLate(Numbers):
    def __getitem__(self, index):
        self.held = self.held or random.Random(0)
        return self.held.random()


class OnDevice(Numbers):
    def __getitem__(self, index):
        return torch.ones(1, device="meta")


class NeedsMainProcess(Numbers):
    def __getitem__(self, index):
        assert multiprocessing.current_process().name == "MainProcess"
        return index


class Augmented(Numbers):
    def __getitem__(self, index):
        return torch.tensor(
            [np.random.rand(), random.random(), torch.rand(()), get_worker_info() is not None]
        )


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(10))


@pytest.fixture
def many_cpus(monkeypatch, host):
    host({})
    monkeypatch.setattr(limits, "allowed_cpus", lambda: set(range(5)))
    monkeypatch.setattr("hyperacc.api.likely_device", lambda: adapter("cpu"))


def tune(loader, **options):
    return only(loader, **{"dataloader": True, "strict": False} | options)


def test_a_copy_keeps_subclass_sampler_and_order():
    class Own(DataLoader):
        def __init__(self, dataset, label):
            sampler = WeightedRandomSampler(torch.arange(1.0, 65), 30)
            super().__init__(dataset, batch_size=4, sampler=sampler, drop_last=True)
            self.label = label

    loader = Own(Numbers(), "mine")
    tuned = tune(loader, dataloader_workers=2)
    assert (type(tuned), tuned.label, tuned.sampler, tuned.num_workers) == (Own, "mine", loader.sampler, 2)
    assert loader.num_workers == 0
    epochs = []
    for candidate in (loader, tuned):
        torch.manual_seed(3)
        epochs.append([[batch.tolist() for batch in candidate] for _ in range(2)])
    assert epochs[0] == epochs[1]
    assert epochs[0][0] != epochs[0][1]


@pytest.mark.parametrize("argument", ["sampler", "batch_sampler"])
def test_the_dry_run_does_not_run_the_users_sampler(argument, tmp_path):
    class Collective(Numbers):
        def __iter__(self):
            (tmp_path / "iterated").touch()
            return iter([])

    assert (
        tune(DataLoader(Numbers(), **{argument: Collective(size=8)}), dataloader_workers=1).num_workers == 1
    )
    assert not (tmp_path / "iterated").exists()


def test_an_iterable_dataset_yields_each_item_once():
    assert [int(item) for item in tune(DataLoader(Stream()), dataloader_workers=4)] == list(range(10))
    assert "iterable" in feature("dataloader")["reason"]


def test_a_stateful_loader_keeps_its_workers():
    from torchdata.stateful_dataloader import StatefulDataLoader

    assert tune(StatefulDataLoader(Numbers(), num_workers=1), dataloader_workers=3).num_workers == 1


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (lambda: Numbers({"transform": [np.random.default_rng(0)]}), "own random generator"),
        (lambda: Numbers(torch.Generator()), "own random generator"),
        (lambda: Numbers(lambda rng=np.random.RandomState(0): rng.rand()), "own random generator"),  # noqa: B008
        (UsesGlobalGenerator, "own random generator"),
        (MakesGeneratorLate, "own random generator"),
        (lambda: Numbers(torch.ones(1, device="meta")), "tensors on meta"),
        (OnDevice, "on a device"),
        (lambda: Numbers(nn.Linear(1, 1)), "trainable weights"),
        (lambda: Numbers(open(__file__)), "open TextIOWrapper"),  # noqa: SIM115
        (lambda: Numbers(sqlite3.connect(":memory:")), "open Connection"),
        (lambda: Numbers(iter(range(9))), "open range_iterator"),
        (lambda: Counting(0), "changes as it is read"),
        (lambda: Caching({}), "changes as it is read"),
        (NeedsMainProcess, "fails in a worker"),
    ],
)
def test_no_workers_for_a_dataset_that_would_change(dataset, reason):
    loader = DataLoader(dataset())
    assert tune(loader, dataloader_workers=2) is loader
    assert reason in feature("dataloader")["reason"]


def test_no_workers_for_a_dataset_that_spawn_cannot_pickle(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert tune(DataLoader(Numbers(lambda: 0)), dataloader_workers=2).num_workers == 0
    assert "cannot be sent to a worker" in feature("dataloader")["reason"]


def test_usual_datasets_get_workers(tmp_path):
    from PIL import Image
    from torchvision import datasets, transforms
    from torchvision.transforms import v2

    (tmp_path / "cat").mkdir()
    for index in range(4):
        Image.new("RGB", (9, 9)).save(tmp_path / f"cat/{index}.png")
    pipelines = (
        transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()]),
        v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32)]),
    )
    folders = [datasets.ImageFolder(tmp_path, pipeline) for pipeline in pipelines]
    split = torch.utils.data.random_split(torch.utils.data.TensorDataset(torch.ones(8, 2)), [4, 4])[0]
    for dataset in (*folders, split, Numbers({"path": tmp_path, "array": np.ones(3), "dtype": torch.int8})):
        assert tune(DataLoader(dataset), dataloader_workers=1).num_workers == 1, feature("dataloader")


def test_augmentation_neither_freezes_nor_loses_its_seed():
    loader = DataLoader(Augmented(size=4), batch_size=4, worker_init_fn=np.random.seed)
    state = torch.get_rng_state()
    tuned = tune(loader, dataloader_workers=1)
    assert torch.equal(torch.get_rng_state(), state)
    first, second = next(iter(tuned)), next(iter(tuned))
    assert first[:, 3].all()
    assert (first[:, :3] != second[:, :3]).all()
    torch.set_rng_state(state)
    assert torch.equal(next(iter(tuned)), first)
    assert "may differ from stock" in feature("dataloader")["reason"]


def test_the_default_is_a_ceiling_lowered_to_spare_cpus(many_cpus):
    assert tune(DataLoader(Slow(), batch_size=4), dataloader="auto").num_workers == 4


def test_on_cpu_the_model_keeps_its_cores(many_cpus, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert tune(DataLoader(Slow())).num_workers == 0
    assert spare_cpus(Job(adapter("cuda"))) == 4


def test_a_containers_cpu_quota(many_cpus, host):
    host({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "300000 100000"})
    assert tune(DataLoader(Slow())).num_workers == 2


def test_auto_adds_no_workers_where_they_cannot_pay(many_cpus):
    assert tune(DataLoader(Numbers()), dataloader="auto").num_workers == 0


def test_under_deterministic_algorithms_auto_adds_workers_only_where_nothing_is_drawn(many_cpus):
    class ReadsSeed(Slow):
        def __getitem__(self, index):
            return super().__getitem__(index) + torch.initial_seed()

    torch.use_deterministic_algorithms(True)
    assert tune(DataLoader(Slow()), dataloader="auto").num_workers == 4
    assert "may differ" not in feature("dataloader")["reason"]
    assert tune(DataLoader(Augmented()), dataloader="auto").num_workers == 0
    assert "deterministic" in feature("dataloader")["reason"]
    assert tune(DataLoader(ReadsSeed()), dataloader="auto").num_workers == 0
    assert tune(DataLoader(Slow(), num_workers=1), dataloader="auto").num_workers == 1


def test_under_deterministic_algorithms_a_rare_draw_is_stocks(many_cpus):
    class Rare(Slow):
        def __getitem__(self, index):
            return super().__getitem__(index) + (torch.rand(()).item() if index % 10 == 9 else 0)

    torch.use_deterministic_algorithms(True)
    stock = DataLoader(Rare(size=20))
    tuned, results = tune(stock, dataloader="auto"), []
    assert tuned.num_workers
    for loader in (stock, tuned):
        torch.manual_seed(0)
        results.append([(batch.item(), torch.rand(()).item()) for batch in loader])
    assert results[0] == results[1]


@pytest.mark.parametrize(("free", "workers"), [(64, 0), (500, 2)])
def test_shared_memory_cuts_workers(free, workers, many_cpus, monkeypatch):
    monkeypatch.setattr(limits, "shared_memory", lambda: free * MB)
    assert tune(DataLoader(Large())).num_workers == workers
    assert "limited by shared memory" in feature("dataloader")["reason"]


def test_a_tight_memory_limit_cuts_workers(many_cpus, host):
    host({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": str(300 * MB)})
    assert tune(DataLoader(Large())).num_workers == 0
    assert "limited by memory" in feature("dataloader")["reason"]


def test_the_users_own_settings_are_not_lowered_by_defaults(many_cpus):
    loader = DataLoader(Numbers(), num_workers=6, prefetch_factor=5, persistent_workers=True)
    assert tune(loader) is loader
    assert tune(loader, dataloader_prefetch=3).prefetch_factor == 3
    assert tune(DataLoader(Slow()), dataloader_workers=-1).num_workers == 0
    assert len(list(tune(loader, dataloader_workers=0))) == 64


def test_memory_is_pinned_for_an_accelerator_only(monkeypatch):
    loader = DataLoader(Numbers(), num_workers=1)
    monkeypatch.setattr("hyperacc.api.likely_device", lambda: adapter("cpu"))
    assert not tune(loader, dataloader_workers=-1).pin_memory
    monkeypatch.setattr("hyperacc.api.likely_device", lambda: adapter("cuda"))
    pinned = tune(loader, dataloader_workers=-1)
    assert pinned.pin_memory
    assert not tune(loader, dataloader_workers=-1, dataloader_no_pin_memory=True).pin_memory
    hyperacc.undo()
    assert not pinned.pin_memory
