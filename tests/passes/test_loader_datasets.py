"""Added workers against a stock loader, for datasets with state, generators and errors."""

import ctypes
import os
import random
import signal
import sys
import threading
import types

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from tests.helpers import feature, only

LEVEL = 0


class Calls(Dataset):
    """Each sample is `load(dataset, index)`."""

    def __init__(self, load, size=24, **attributes):
        self.load, self.size = load, size
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.load(self, index)


def with_workers(loader, workers=2):
    return only(loader, dataloader=True, dataloader_workers=workers, strict=False)


def assert_as_stock(job):
    """`job(tune)` gives the same result with and without workers."""
    results = []
    for tune in (lambda loader: loader, with_workers):
        torch.manual_seed(0)
        results.append(job(tune))
    assert results[1] == results[0]


def epochs(loader, count=2):
    return [batch.tolist() for _ in range(count) for batch in loader]


def in_worker():
    return get_worker_info() is not None


@pytest.fixture
def module(monkeypatch):
    """A module of the job's own."""
    monkeypatch.setitem(sys.modules, "augment", made := types.ModuleType("augment"))
    return made


def in_module(module):
    module.rng = np.random.default_rng(0)
    return lambda: module.rng.random()


def in_local_import(module):
    module.rng = random.Random(0)
    return lambda: __import__("augment").rng.random()


def in_class(module):
    class Settings:
        rng = torch.Generator().manual_seed(0)

    return lambda: torch.rand((), generator=Settings.rng).item()


def deep_in_library(module):
    module.__file__ = "/lib/python3/site-packages/augment.py"
    module.state = types.SimpleNamespace(rng=np.random.default_rng(0), legacy=random.Random(0))
    return lambda: module.state.rng.random()


def in_opencv(module):
    cv2 = pytest.importorskip("cv2")
    cv2.setRNGSeed(0)
    return lambda: cv2.randu(np.zeros(1), 0, 1).item()


def in_libc(module):
    module.__file__ = "/lib/python3/site-packages/augment.py"
    module.libc = ctypes.CDLL(None)
    module.libc.srand(3)
    return lambda: float(module.libc.rand())


def in_unknown_library(module):
    module.__file__ = "/lib/python3/site-packages/augment.py"
    module.libc = ctypes.CDLL(None)
    module.libc.srand48(3)
    return lambda: float(module.libc.lrand48())


@pytest.mark.parametrize("hide", [in_module, in_local_import, in_class, deep_in_library, in_opencv, in_libc])
def test_a_hidden_generator_that_one_sample_uses(hide, module):
    def job(tune):
        draw = hide(module)
        return epochs(tune(DataLoader(Calls(lambda _, index: draw() if index == 17 else 0.0), 2)))

    assert_as_stock(job)
    assert "generator" in feature("dataloader")["reason"]


@pytest.mark.parametrize("hide", [in_module, in_opencv, in_unknown_library])
def test_a_hidden_generator_in_the_collate_function(hide, module):
    def job(tune):
        draw = hide(module)
        return epochs(tune(DataLoader(range(8), 2, collate_fn=lambda batch: torch.tensor(batch) + draw())))

    assert_as_stock(job)
    assert "kept 0 workers" in feature("dataloader")["reason"]


@pytest.mark.parametrize(("hide", "after"), [(in_module, 0), (in_unknown_library, 12), (in_module, 17)])
def test_a_generator_attached_after_so_many_batches(hide, after, module):
    def job(tune):
        data, seen = Calls(lambda self, _: self.draw(), draw=float), []
        draw, loader = hide(module), tune(DataLoader(data, 2))
        if not after:
            data.draw = draw
        for _ in range(2):
            for batch in loader:
                seen.append(batch.tolist())
                if len(seen) == after:
                    data.draw = draw
        return seen

    assert_as_stock(job)


def test_state_that_one_sample_changes_stays_in_the_training_process():
    def load(self, index):
        if index == 15:
            self.skipped.append(index)
        return len(self.skipped)

    def job(tune):
        data = Calls(load, skipped=[])
        return epochs(tune(DataLoader(data, 2))), data.skipped

    assert_as_stock(job)
    assert "workers stopped, because it changes as it is read" in feature("dataloader")["reason"]


@pytest.mark.parametrize("fill", [lambda index: index + 1, lambda _: random.random()])
def test_no_workers_where_each_would_fill_in_another_value(fill):
    def load(self, index):
        self.offset = self.offset or fill(index)
        return index + self.offset

    assert with_workers(DataLoader(Calls(load, offset=None))).num_workers == 0


def test_lazy_files_entropy_and_tensor_subclasses_keep_their_workers():
    from torchvision import tv_tensors

    def opens(self, index):
        self.file = self.file or open(__file__, "rb")  # noqa: SIM115
        return os.pread(self.file.fileno(), 1, index)[0], in_worker()

    datasets = (
        Calls(opens, 8, file=None),
        Calls(lambda *_: (np.random.default_rng().random(), in_worker()), 8),
        Calls(lambda *_: (tv_tensors.Mask(torch.rand(2, 2)), in_worker()), 8),
    )
    for dataset in datasets:
        loader = with_workers(DataLoader(dataset, batch_size=None))
        assert [there for _, there in loader] == [True] * 8, feature("dataloader")


def test_augmentation_repeats_nothing_and_does_not_depend_on_the_worker_count():
    data = Calls(lambda *_: torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()]))
    results = []
    for workers in (1, 3):
        torch.manual_seed(0)
        results.append(epochs(with_workers(DataLoader(data, 4), workers)))
    assert results[0] == results[1]
    assert torch.tensor(results[0]).unique().numel() == 2 * 24 * 3


class Config:
    level = 0


def set_row(table):
    return lambda data, _: getattr(data, table).__setitem__(13, 1)


CURRICULA = {
    "attribute": (lambda data, _: data.level, lambda data, _: setattr(data, "level", 1)),
    "global": (lambda *_: LEVEL, lambda _, patch: patch.setitem(globals(), "LEVEL", 1)),
    "class": (lambda *_: Config.level, lambda _, patch: patch.setattr(Config, "level", 1)),
    "variable": (lambda *_: int(os.environ.get("LEVEL", 0)), lambda _, patch: patch.setenv("LEVEL", "1")),
    "tensor": (lambda data, i: int(data.tensor[i]), lambda data, _: data.tensor.data.add_(1)),
    "long list": (lambda data, i: data.items[i], set_row("items")),
    "large array": (lambda data, i: data.array[i], set_row("array")),
    "record": (lambda data, i: data.records[i]["y"], lambda data, _: data.records[83].update(y=1)),
}


@pytest.mark.parametrize("kind", CURRICULA)
def test_a_change_in_the_middle_of_an_epoch_takes_effect_at_the_next_batch(kind):
    load, change = CURRICULA[kind]

    def job(tune):
        tables = {"tensor": torch.zeros(24), "items": [0] * 50_000, "array": np.zeros(10**6)}
        data = Calls(load, level=0, records=[{"y": 0} for _ in range(99)], **tables)
        loader, seen = tune(DataLoader(Subset(data, range(70, 94)) if kind == "record" else data, 2)), []
        with pytest.MonkeyPatch.context() as patch:
            for batch in loader:
                seen.append(batch.tolist())
                if len(seen) == 5:
                    change(data, patch)
        assert 1 in seen[6]
        return seen

    assert_as_stock(job)
    assert "changed in the middle of an epoch" in feature("dataloader")["reason"]


def test_workers_return_after_a_change_and_ignore_an_equal_value():
    data, where = Calls(lambda *_: in_worker(), level=0.0), []
    for step, batch in enumerate(with_workers(DataLoader(data))):
        where.append(bool(batch))
        data.level = float(step >= 10)
    assert where == [True] * 11 + [False] * 2 + [True] * 11


class RecordError(Exception):
    def __init__(self, index, *, lock):
        super().__init__("damaged record", index)
        self.lock = lock


def test_an_exception_that_cannot_be_pickled_arrives_as_in_stock():
    def load(_, index):
        if index in (9, 23):
            raise RecordError(index, lock=threading.Lock())
        return index

    def job(tune):
        batches, seen = iter(tune(DataLoader(Calls(load), 2))), []
        for _ in range(12):
            try:
                seen.append(next(batches).tolist())
            except RecordError as error:
                seen.append((error.args, error.lock.locked(), error.__context__))
        return seen, next(batches, None), torch.rand(()).item()

    assert_as_stock(job)
    assert "num_workers 0 -> 2" in feature("dataloader")["reason"]


def test_an_exception_that_depends_on_a_draw_is_not_lost():
    def load(_, index):
        if index > 2 and torch.rand(()) < 0.5:
            raise KeyError(index)
        return in_worker()

    batches, seen = iter(with_workers(DataLoader(Calls(load)))), []
    for _ in range(24):
        try:
            seen.append(bool(next(batches)))
        except KeyError:
            seen.append(None)
    assert set(seen) == {True, None}


def test_a_later_batch_that_cannot_be_pickled():
    data = Calls(lambda _, index: (lambda: 7) if index == 7 else index)
    batches = with_workers(DataLoader(data, batch_size=None))
    assert [batch() if callable(batch) else batch for batch in batches] == list(range(24))
    assert "fails in a worker" in feature("dataloader")["reason"]


@pytest.mark.parametrize(("sent", "reason"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "stuck")])
def test_a_worker_that_dies_or_hangs_costs_no_batch(sent, reason, monkeypatch):
    def load(_, index):
        if index == 7 and in_worker():
            os.kill(os.getpid(), sent)
        return index

    monkeypatch.setattr("hyperacc.passes.dataloader.workers._GRACE", 0.1)
    loader = with_workers(DataLoader(Calls(load)))
    if sent == signal.SIGSTOP:
        loader.num_workers.link.added.timeout = 0.5
    assert [int(batch) for batch in loader] == list(range(24))
    assert reason in feature("dataloader")["reason"]


def test_kept_batches_hold_no_descriptor_and_no_shared_memory():
    loader = with_workers(DataLoader(Calls(lambda _, index: (torch.full((4,), index), in_worker()), 300)))
    before, kept = psutil.Process().num_fds(), list(loader)
    assert psutil.Process().num_fds() < before + 10
    assert [int(values[0, 0]) for values, there in kept if there] == list(range(300))
    assert not any(part.is_shared() for batch in kept for part in batch)
    assert kept[0][0].resize_(99).shape == (99,)


def test_a_batch_keeps_its_strides_aliases_and_dtypes():
    def load(self, index):
        whole = torch.arange(6.0).view(2, 3) + index
        odd = (whole.bfloat16(), whole.to_sparse(), torch.empty(0, 2), whole.to(torch.uint16))
        return {"transposed": whole.T, "row": whole[1], "odd": odd, "own": self.table[index]}

    loader = DataLoader(Calls(load, 4, table=torch.rand(999, 99)), batch_size=None)
    for batch, stock in zip(with_workers(loader), loader, strict=True):
        torch.testing.assert_close(batch, stock, rtol=0, atol=0)
        assert (batch["transposed"].stride(), batch["own"].untyped_storage().nbytes()) == ((1, 3), 4 * 99)
        batch["row"].zero_()
        assert not batch["transposed"][:, 1].any()
