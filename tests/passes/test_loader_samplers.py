"""Added workers against a stock loader, for samplers, resumption and rebuilt or copied loaders."""

import copy
import gc
import multiprocessing
import pickle
import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import psutil
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from lightning.pytorch.tuner import Tuner
from torch.utils import data
from torch.utils.data import DataLoader

import hyperacc
from tests.helpers import feature, only
from tests.passes.test_loader_datasets import Calls, assert_as_stock, epochs, in_worker, with_workers

SIZE = 24


class Sampler:
    """Yields `choose(sampler, position)`, and counts what it has yielded, as one that can resume does."""

    def __init__(self, choose, **attributes):
        self.choose, self.position, self.starts = choose, 0, 0
        vars(self).update(attributes)

    def __len__(self):
        return SIZE

    def __iter__(self):
        self.starts += 1
        return self._indices()

    def _indices(self):
        while self.position < SIZE:
            self.position += 1
            yield self.choose(self, self.position - 1)
        self.position = 0


def located(_, index):
    return torch.tensor([index, in_worker()])


def seeded():
    return torch.Generator().manual_seed(1)


SAMPLERS = {
    "shuffled": lambda: data.RandomSampler(range(SIZE)),
    "own generator": lambda: data.RandomSampler(range(SIZE), replacement=True, generator=seeded()),
    "weighted": lambda: data.WeightedRandomSampler(torch.ones(SIZE), SIZE),
    "resumable": lambda: Sampler(lambda _, position: position),
    "numpy": lambda: Sampler(lambda self, _: self.rng.integers(SIZE), rng=np.random.default_rng(0)),
    "python": lambda: Sampler(lambda *_: random.randrange(SIZE)),
    "tensors": lambda: Sampler(lambda self, position: self.order[position], order=torch.randperm(SIZE)),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_order_state_and_random_stream_are_stocks_however_an_iterator_ends(kind):
    where = set()

    def job(tune):
        random.seed(0)
        sampler, seen = SAMPLERS[kind](), []
        loader = tune(DataLoader(Calls(located), 2, sampler=sampler))
        where.clear()
        for batches in (0, 10, None, 1):
            for _, batch in zip(range(99 if batches is None else batches), loader, strict=False):
                state = getattr(sampler, "position", None), getattr(sampler, "starts", None)
                seen.append((batch[:, 0].tolist(), state, torch.rand(()).item()))
                where.update(batch[:, 1].tolist())
            if kind == "weighted":
                sampler.weights[len(seen) % SIZE] += 9
        return seen, random.random()

    assert_as_stock(job)
    assert where == {1}, feature("dataloader")


@pytest.mark.parametrize(
    "choose", [lambda self, _: self.hardest, lambda *_: int(torch.randint(SIZE, ()))], ids=["loss", "draws"]
)
def test_a_sampler_that_follows_training(choose):
    def job(tune):
        sampler, seen = Sampler(choose, hardest=0), []
        for batch in tune(DataLoader(range(SIZE), sampler=sampler)):
            seen.append(int(batch))
            sampler.hardest = int(torch.randint(SIZE, ()))
        return seen

    assert_as_stock(job)
    assert "follows training" in feature("dataloader")["reason"]


def test_a_sampler_that_two_loaders_share():
    def job(tune):
        sampler = Sampler(lambda _, position: position)
        loaders = [tune(DataLoader(range(SIZE), 2, sampler=sampler)) for _ in range(2)]
        return [(first.tolist(), second.tolist()) for first, second in zip(*loaders, strict=False)]

    assert_as_stock(job)


@pytest.mark.parametrize("effect", ["open file", "new file", "shared memory"])
def test_what_a_sampler_does_outside_its_process_happens_once(effect):
    def choose(self, position):
        if effect == "shared memory":
            self.counter.value += 1
        elif effect == "open file":
            self.file.write(b".")
        else:
            with open("log", "ab") as file:
                file.write(b".")
        return position

    with open("log", "ab", buffering=0) as log:
        counter = multiprocessing.Value("i") if effect == "shared memory" else None
        loader = with_workers(DataLoader(range(SIZE), sampler=Sampler(choose, file=log, counter=counter)))
        assert [int(batch) for batch in loader] == list(range(SIZE))
    assert (counter.value if counter else len(Path("log").read_bytes())) == SIZE


def test_the_users_own_workers_read_no_further_ahead_in_a_sampler_with_state():
    loader = DataLoader(range(SIZE), sampler=SAMPLERS["resumable"](), num_workers=1)
    assert only(loader, dataloader=True, dataloader_workers=2, dataloader_prefetch=4, strict=False) is loader
    assert with_workers(DataLoader(range(SIZE), shuffle=True, num_workers=1)).num_workers == 2


def test_workers_end_with_their_iterator_and_at_undo():
    before = set(psutil.Process().children())
    loader = with_workers(DataLoader(Calls(located)))
    next(iter(loader))
    assert set(psutil.Process().children()) <= before
    batches = iter(loader)
    assert next(batches).tolist() == [[0, 1]]
    hyperacc.undo()
    assert set(psutil.Process().children()) <= before
    assert [batch.tolist() for batch in batches] == [[[index, 0]] for index in range(1, SIZE)]


def test_copies_work_and_pickles_are_stock():
    loader = with_workers(DataLoader(Calls(located, 2), 2))
    assert epochs(copy.copy(loader), 1) == [[[0, 1], [1, 1]]]
    assert b"hyperacc" not in pickle.dumps(loader)
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert (twin.num_workers, twin.prefetch_factor, epochs(twin, 1)) == (0, None, [[[0, 0], [1, 0]]])


def test_spawned_workers(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    loader = with_workers(DataLoader(range(8), 2, collate_fn=torch.tensor), workers=1)
    assert epochs(loader, 1) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert feature("dataloader")["reason"].endswith("(as set)")


def test_loaders_that_accelerate_builds_are_protected_and_taken_back():
    where, stock_factory = set(), DataLoader._get_iterator
    rebuilt = []

    def job(tune):
        sampler, seen = SAMPLERS["resumable"](), []
        loader = Accelerator(cpu=True).prepare(tune(DataLoader(Calls(located), 2, sampler=sampler)))
        gc.collect()
        only(torch.nn.Identity())  # the engine forgets targets that have died
        where.clear()
        for batches in (skip_first_batches(loader, 5), loader):
            for batch in batches:
                seen.append((batch[:, 0].tolist(), sampler.position, torch.rand(()).item()))
                where.update(batch[:, 1].tolist())
                assert not batch.is_shared()
        rebuilt[:] = loader, skip_first_batches(loader, 1)
        return seen

    assert_as_stock(job)
    assert where == {1}
    hyperacc.undo()
    assert [loader.num_workers for loader in rebuilt] == [0, 0]
    assert DataLoader._get_iterator is stock_factory


class Recording(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.batch_size, self.seen, self.where = torch.nn.Linear(1, 1), 2, [], set()

    def training_step(self, batch):
        self.seen.append(batch[:, 0].tolist())
        self.where.update(batch[:, 1].tolist())
        return self.layer(torch.rand(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(Calls(located), self.batch_size, shuffle=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("before", ["batch size finder", "interruption"])
def test_lightning_keeps_its_order_after(before):
    def trainer(on, **settings):
        callbacks = [hyperacc.HyperAccCallback(all=False, dataloader=on, dataloader_workers=1)]
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        return pl.Trainer(accelerator="cpu", max_epochs=2, callbacks=callbacks, **quiet, **settings)

    def fit(on):
        torch.manual_seed(0)
        module, runner, checkpoint = Recording(), trainer(on), None
        if before == "interruption":
            (first := trainer(on, max_steps=5)).fit(module)
            first.save_checkpoint(checkpoint := "middle.ckpt")
        else:
            Tuner(runner).scale_batch_size(module, max_trials=2)
        runner.fit(module, ckpt_path=checkpoint)
        return module

    stock, tuned = fit(False), fit(True)
    assert (tuned.seen, tuned.where) == (stock.seen, {1})
