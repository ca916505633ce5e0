"""torch's own workers: those that the user asks for, and more for a loader that had some."""

import copy
import gc
import logging
import multiprocessing
import pickle
import random
import weakref

import numpy as np
import psutil
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, _utils

import hyperacc
from hyperacc.hardware import limits
from hyperacc.hardware.devices import adapter
from hyperacc.passes import Job
from hyperacc.passes.dataloader import budget
from tests.helpers import feature, only
from tests.passes.loaders import (
    SIZE,
    Numbers,
    arrow_images,
    asked,
    assert_as_stock,
    in_memory,
    on_auto,
    spare_cpus,
)

MB = 2**20
SHARED_GENERATOR = np.random.default_rng(0)


class UsesGlobalGenerator(Numbers):
    def __getitem__(self, index):
        return SHARED_GENERATOR.random()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(10))


class Listed:
    def __iter__(self):
        return iter(torch.randperm(SIZE).tolist())


class FollowsTraining:
    hardest = 0

    def __iter__(self):
        for _ in range(SIZE):
            yield self.hardest


class Resumable(Listed):
    def state_dict(self):
        return {}


@pytest.fixture(autouse=True)
def four_spare_cpus(monkeypatch):
    spare_cpus(monkeypatch, 4)


def test_a_copy_keeps_subclass_and_sampler():
    class Own(DataLoader):
        def __init__(self, dataset, label):
            super().__init__(dataset, 4, sampler=data.WeightedRandomSampler(torch.ones(SIZE), 9))
            self.label = label

    loader = Own(Numbers(), "mine")
    tuned = asked(loader, dataloader_workers=2)
    assert (type(tuned), tuned.label, tuned.sampler, tuned.num_workers) == (Own, "mine", loader.sampler, 2)
    assert loader.num_workers == 0


@pytest.mark.parametrize("how", ["keyword", "variable", "count"])
def test_asking_adds_torchs_workers_even_without_a_spare_cpu(how, monkeypatch):
    spare_cpus(monkeypatch, 0)
    if how == "variable":
        monkeypatch.setenv("HA_USE_DATALOADER", "1")
    options = {"keyword": {"dataloader": True}, "count": {"dataloader": "auto", "dataloader_workers": 1}}
    tuned = hyperacc.optimize(DataLoader(Numbers(size=2), 2), **options.get(how, {}))
    assert [batch.tolist() for batch in tuned] == [[[0, 1], [1, 1]]]
    assert (
        feature("dataloader")["workers"] == 1 and "may differ from stock" in feature("dataloader")["reason"]
    )


def test_tuning_loads_no_sample_and_runs_no_sampler():
    class Untouchable(Numbers):
        def __getitem__(self, index):
            open("touched", "w").close()

        def __iter__(self):
            return self[0]

    for tune, workers in ((on_auto, 0), (asked, 4)):
        assert tune(DataLoader(Untouchable(), sampler=Untouchable())).num_workers == workers
    with pytest.raises(FileNotFoundError):
        open("touched")  # noqa: SIM115


@pytest.mark.parametrize(
    "sampler",
    [Listed, lambda: data.RandomSampler(range(SIZE), generator=torch.Generator().manual_seed(1))],
    ids=["the user's", "own generator"],
)
def test_asked_for_workers_keep_the_order(sampler):
    def job(tune):
        loader = tune(DataLoader(Numbers(), 6, sampler=sampler()))
        other = tune(DataLoader(Numbers(), None, sampler=Listed()))
        pairs = [pair for _ in range(2) for pair in zip(loader, other, strict=False)]
        return [batch[..., 0].tolist() for pair in pairs for batch in pair]

    assert_as_stock(job, lambda loader: asked(loader, dataloader_workers=1, strict=True))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (lambda: {"sampler": FollowsTraining()}, "sampler"),
        (lambda: {"sampler": Resumable()}, "sampler"),
        (lambda: {"dataset": Stream()}, "iterable"),
        (lambda: {"dataset": Numbers({"transform": [np.random.default_rng(0)]})}, "own random generator"),
        (lambda: {"dataset": Numbers(torch.Generator())}, "own random generator"),
        (lambda: {"dataset": UsesGlobalGenerator()}, "own random generator"),
        (lambda: {"collate_fn": random.Random(0).choice}, "own random generator"),
        (lambda: {"dataset": Numbers(torch.ones(1, device="meta"))}, "tensors on meta"),
        (lambda: {"dataset": Numbers(open(__file__))}, "open TextIOWrapper"),  # noqa: SIM115
        (lambda: {"dataset": Numbers(iter(range(9)))}, "open range_iterator"),
    ],
)
def test_no_workers_where_they_would_repeat_or_reorder_samples(settings, reason):
    loader = DataLoader(**{"dataset": Numbers()} | settings())
    assert asked(loader, dataloader_workers=2) is loader
    assert reason in feature("dataloader")["reason"]


def test_the_count_stays_where_the_order_or_the_saved_state_depends_on_it():
    from torchdata.stateful_dataloader import StatefulDataLoader

    unordered = DataLoader(Numbers(), num_workers=1)
    unordered.in_order = False
    for loader in (unordered, StatefulDataLoader(Numbers(), num_workers=1)):
        assert asked(loader, dataloader_workers=3).num_workers == 1


def test_harmless_members_keep_no_workers_away():
    import pandas

    held = [
        weakref.ref(Numbers),
        pandas.DataFrame({"a": [1]}),
        logging.getLogger(),
        random.random,
        np.random.rand,
    ]
    assert asked(DataLoader(Numbers(held))).num_workers == 4, feature("dataloader")


def test_usual_datasets_and_a_data_modules_method_get_workers():
    from lightning.pytorch import LightningDataModule, Trainer
    from torchvision.transforms import v2

    module = LightningDataModule()
    module.trainer = Trainer(accelerator="cpu", logger=False)
    module.trainer.batches = iter(())
    for dataset in (in_memory(v2.Compose([v2.RandAugment(), v2.ToImage()])), arrow_images()):
        assert asked(DataLoader(dataset, collate_fn=module.setup)).num_workers == 4, feature("dataloader")


def test_without_fork_a_dataset_must_pickle(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert asked(DataLoader(Numbers()), dataloader_workers=2).num_workers == 2
    assert asked(DataLoader(Numbers(lambda: 0)), dataloader_workers=2).num_workers == 0
    assert "cannot be sent to a worker" in feature("dataloader")["reason"]


def test_auto_gives_more_workers_to_a_loader_that_had_some():
    assert on_auto(DataLoader(Numbers(), shuffle=True, num_workers=1)).num_workers == 4
    assert on_auto(DataLoader(Numbers(size=3), num_workers=1)).num_workers == 3
    for loader in (
        DataLoader(Stream(), num_workers=1),
        DataLoader(Numbers(), sampler=Listed(), num_workers=1),
    ):
        assert on_auto(loader) is loader
    torch.use_deterministic_algorithms(True)
    assert on_auto(DataLoader(Numbers(), num_workers=1)).num_workers == 1


def test_the_model_keeps_its_cores_on_cpu_and_a_quota_counts(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(limits, "allowed_cpus", lambda: set(range(8)))
    assert budget.spare_cpus(Job(adapter("cpu"))) == 0
    monkeypatch.setattr(limits, "cpu_quota", lambda: 3)
    assert budget.spare_cpus(Job(adapter("cuda"))) == 2


@pytest.mark.parametrize(
    ("limit", "value", "workers"),
    [("shared_memory", 64 * MB, 1), ("shared_memory", 3072 * MB, 2), ("memory", (0, 300 * MB), 1)],
)
def test_memory_cuts_workers(limit, value, workers, monkeypatch):
    monkeypatch.setattr(limits, limit, lambda: value)
    assert on_auto(DataLoader(Numbers(), num_workers=1)).num_workers == workers
    assert f"limited by {limit.replace('_', ' ')}" in feature("dataloader")["reason"]


def test_the_users_own_settings_are_not_lowered_by_defaults():
    loader = DataLoader(Numbers(), num_workers=6, prefetch_factor=5, persistent_workers=True)
    assert asked(loader) is loader
    assert asked(loader, dataloader_prefetch=3).prefetch_factor == 3
    assert asked(DataLoader(Numbers()), dataloader_workers=-1).num_workers == 0
    assert len(list(asked(loader, dataloader_workers=0))) == SIZE
    loader = DataLoader(Numbers(), sampler=FollowsTraining(), num_workers=1)
    assert asked(loader, dataloader_prefetch=4) is loader


def test_memory_is_pinned_for_an_accelerator_only_and_only_where_it_can_be(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda *_: "pinned")
    loader = DataLoader(Numbers(), num_workers=1)
    assert not asked(loader, dataloader_workers=-1).pin_memory
    monkeypatch.setattr("hyperacc.api.likely_device", lambda: adapter("cuda"))
    pinned = asked(loader, dataloader_workers=-1)
    assert pinned.pin_memory
    assert not asked(loader, dataloader_workers=-1, dataloader_no_pin_memory=True).pin_memory
    batch = [torch.ones(2), torch.ones(1).expand(2), torch.ones(2).to_sparse(), torch.ones(2, device="meta")]
    assert [isinstance(part, str) for part in _utils.pin_memory.pin_memory(batch)] == [True, *[False] * 3]
    hyperacc.undo()
    assert not pinned.pin_memory


def test_copies_work_and_pickles_are_stock():
    loader = asked(DataLoader(Numbers(size=1)), dataloader_workers=1)
    assert next(iter(copy.copy(loader))).tolist() == [[0, 1]]
    assert b"hyperacc" not in pickle.dumps(loader)
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert (twin.num_workers, twin.prefetch_factor, next(iter(twin)).tolist()) == (0, None, [[0, 0]])


def test_a_count_that_a_script_passes_on_repeats_no_stream():
    count = asked(DataLoader(Numbers()), dataloader_workers=2).num_workers
    assert [int(item) for item in DataLoader(Stream(), num_workers=count)] == list(range(10))


def test_persistent_workers_end_with_their_loader():
    before = set(psutil.Process().children())
    loader = asked(DataLoader(Numbers(), num_workers=1, persistent_workers=True), dataloader_workers=2)
    next(iter(loader))
    assert len(set(psutil.Process().children()) - before) == 2
    del loader
    assert set(psutil.Process().children()) <= before


def test_loaders_that_accelerate_builds_are_taken_back():
    stock_factory = DataLoader._get_iterator
    loader = Accelerator(cpu=True).prepare(asked(DataLoader(Numbers(), 2), dataloader_workers=1))
    gc.collect()
    only(torch.nn.Identity())  # the engine forgets targets that have died
    rebuilt = loader, skip_first_batches(loader, 1)
    assert [each.num_workers for each in rebuilt] == [1, 1]
    hyperacc.undo()
    assert [each.num_workers for each in rebuilt] == [0, 0]
    assert DataLoader._get_iterator is stock_factory
