"""The workers that auto gives a loader that had none, against a stock loader."""

import contextlib
import functools
import os
import random
import signal
import threading
import time

import lightning.pytorch as pl
import numpy as np
import psutil
import pytest
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader
from torchvision import datasets as vision
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import hyperacc
from hyperacc.hardware import limits
from hyperacc.passes.dataloader import known, read_ahead, recipes
from tests.helpers import feature
from tests.passes import loaders
from tests.passes.loaders import SIZE, Numbers, assert_as_stock, described, in_memory, on_auto, seeded_run


@pytest.fixture(autouse=True)
def one_spare_cpu(monkeypatch):
    loaders.spare_cpus(monkeypatch, 1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    written = loaders.write_images(tmp_path_factory.mktemp("images"))
    time.sleep(0.03)  # fresher files are read in the training process
    return written


def plain():
    return v1.Compose([v1.CenterCrop(4), v1.ToTensor(), v1.Normalize(torch.zeros(1), torch.ones(1))])


def augmenting():
    return v2.Compose([v2.ToImage(), v2.RandomCrop(4), v2.RandomHorizontalFlip()])


def served():
    return feature("dataloader")["calls"]


def children():
    return set(psutil.Process().children())


def with_edit(make, edit, batch_size=2, **arguments):
    """A job that edits its loader after the third batch."""

    def job(tune):
        loader, seen = tune(DataLoader(make(), batch_size, **arguments)), []
        for step, batch in enumerate(loader):
            seen.append(described(batch))
            if step == 2:
                edit(loader)
        return seen

    return job


# What auto takes on


class OwnFolder(vision.ImageFolder):
    pass


class OwnList(list):
    pass


def with_attribute(dataset, **attributes):
    vars(dataset).update(attributes)
    return dataset


def hooked():
    (transform := v1.CenterCrop(4)).register_forward_hook(lambda *_: None)
    return transform


@pytest.mark.parametrize(
    "make",
    [
        lambda root: {"dataset": Numbers()},
        lambda root: {"dataset": data.TensorDataset(torch.ones(SIZE))},
        lambda root: {"dataset": OwnFolder(root, plain())},
        lambda root: {"dataset": vision.ImageFolder(root, plain(), loader=lambda path: Image.open(path))},
        lambda root: {"dataset": in_memory(v1.Compose([v1.Lambda(np.array)]))},
        lambda root: {"dataset": in_memory(functools.partial(np.array))},
        lambda root: {"dataset": in_memory(v1.RandomChoice([v1.ToTensor()]))},
        lambda root: {"dataset": in_memory(hooked())},
        lambda root: {"dataset": with_attribute(in_memory(plain()), __getitems__=lambda indices: indices)},
        lambda root: {"dataset": with_attribute(in_memory(plain()), targets=OwnList(range(SIZE)))},
        lambda root: {"dataset": data.ConcatDataset([in_memory(plain()), data.Subset(Numbers(), [0])])},
        lambda root: {"collate_fn": lambda samples: samples},
        lambda root: {"sampler": OwnList(range(SIZE))},
        lambda root: {"batch_size": None},
    ],
)
def test_anything_unlisted_keeps_workers_away_and_the_reason_names_the_flag(make, root):
    loader = DataLoader(**{"dataset": in_memory(plain())} | make(root))
    assert on_auto(loader) is loader
    assert "dataloader=True" in feature("dataloader")["reason"]


def test_a_patched_class_and_an_extended_default_collate_count_as_the_users(monkeypatch):
    loader, call = DataLoader(in_memory(plain())), v1.ToTensor.__call__
    with monkeypatch.context() as patch:
        patch.setattr(v1.ToTensor, "__call__", functools.wraps(call)(lambda *args: call(*args)))
        assert on_auto(loader) is loader
    with monkeypatch.context() as patch:
        patch.setattr(v1.CenterCrop, "get_params", staticmethod(lambda: 0), raising=False)
        assert on_auto(loader) is loader
    with monkeypatch.context() as patch:
        patch.setitem(data._utils.collate.default_collate_fn_map, int, lambda batch, **_: batch)
        assert on_auto(loader) is loader
    assert on_auto(loader).num_workers == 1


ARGUMENTS = {
    **dict.fromkeys(("CenterCrop", "Pad", "RandomCrop", "RandomResizedCrop", "Resize"), (4,)),
    **dict.fromkeys(("RandomAffine", "RandomRotation", "RandomSolarize"), (30,)),
    **dict.fromkeys(("Compose", "RandomApply", "RandomChoice", "RandomOrder"), ([v2.RandomCrop(4)],)),
    "ColorJitter": (0.4, 0.4, 0.4, 0.1),
    "GaussianBlur": (3,),
    "Normalize": ([0.5], [0.2]),
    "ToDtype": ({tv_tensors.Image: torch.float32, "others": None},),
}


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_each_listed_transform_follows_from_its_recipe_and_torchs_generator(version):
    names = known.IN_RECIPES["torchvision.transforms"] - {"AutoAugmentPolicy", "InterpolationMode"}
    names = names | known.IN_RECIPES["torchvision.transforms.v2"] if version is v2 else names
    for name in sorted(names):
        if name == "ImageClassification":
            transform = v1._presets.ImageClassification(crop_size=4, resize_size=6)
        else:
            arguments = (torch.float64,) if name == "ConvertImageDtype" else ARGUMENTS.get(name, ())
            transform = getattr(version, name)(*arguments)
        takes_tensors = name in ("ConvertImageDtype", "Normalize", "RandomErasing")
        steps = [v1.ToTensor(), transform] if takes_tensors else [transform, v2.ToImage()]
        dataset, indices = in_memory(v1.Compose(steps)), [3, -1, 3]
        recipe = recipes.write(dataset, data.default_collate, indices)
        others = random.getstate(), np.random.get_state()[2]
        torch.manual_seed(0)
        stock = data.default_collate([dataset[index] for index in indices])
        assert others == (random.getstate(), np.random.get_state()[2]), name
        assert recipes.write(dataset, data.default_collate, indices) == recipe, name
        torch.manual_seed(0)
        assert described(recipes.follow(recipe)) == described(stock), name


# Edits


def leaves(dataset):
    parts = dataset.datasets if hasattr(dataset, "datasets") else [getattr(dataset, "dataset", None)]
    return [dataset] if parts[0] is None else [leaf for part in parts for leaf in leaves(part)]


def edit_rows(loader, leaf):
    if hasattr(leaf, "samples"):
        leaf.samples[:] = [(path, label + 1) for path, label in leaf.samples]
    else:
        np.asarray(leaf.data)[::2] += 1  # which raises no version counter


def edit_indices(loader, leaf):
    for holder in (loader.dataset, loader.sampler):
        getattr(holder, "indices", []).reverse()


def edit_transform(loader, leaf):
    if isinstance(leaf.transform, v1.Compose):
        leaf.transform.transforms[-1].mean.numpy()[:] += 1


EDITS = {
    "rows": edit_rows,
    "indices": edit_indices,
    "transform's tensor": edit_transform,
    "transform": lambda loader, leaf: setattr(leaf, "transform", plain()),
    "function": lambda loader, leaf: setattr(leaf, "target_transform", lambda _: random.random()),
    "no function": lambda loader, leaf: setattr(leaf, "target_transform", None),
    "augmentation": lambda loader, leaf: leaf.transform.transforms.insert(0, v1.RandomVerticalFlip()),
    "batch size": lambda loader, leaf: setattr(loader.batch_sampler, "batch_size", 3),
    "seed": lambda loader, leaf: torch.manual_seed(5),
}
SAMPLERS = {
    "sequential": lambda dataset, _: data.SequentialSampler(dataset),
    "shuffled": lambda dataset, generator: data.RandomSampler(dataset, generator=generator),
    "replacement": lambda dataset, generator: data.RandomSampler(dataset, True, 40, generator),
    "subset": lambda dataset, generator: data.SubsetRandomSampler(list(range(len(dataset))), generator),
    "weighted": lambda dataset, generator: data.WeightedRandomSampler([1, 2] * 6, 20, generator=generator),
    "distributed": lambda dataset, _: data.DistributedSampler(dataset, 2, 1),
    "list": lambda dataset, _: [-1, 0, 0, 5, 4, 3, 2, 1] * 2,
}


def random_loaders(root, examples):
    def folder():
        return vision.ImageFolder(root, plain())

    datasets = {
        "folder": folder,
        "MNIST": lambda: in_memory(plain(), vision.MNIST),
        "split": lambda: data.random_split(folder(), [20, 4])[0],
        "joined": lambda: data.ConcatDataset([data.Subset(in_memory(plain()), torch.arange(9)), folder()]),
    }
    epoch = st.tuples(
        st.sampled_from([0, 1, 3, 7, 99]), st.dictionaries(st.integers(0, 6), st.sampled_from(list(EDITS)))
    )

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(
        st.sampled_from(list(datasets)),
        st.sampled_from(list(SAMPLERS)),
        st.tuples(st.integers(1, 3), st.booleans(), st.booleans(), st.integers(1, 3)),
        st.lists(epoch, min_size=1, max_size=2),
    )
    def check(dataset_name, sampler_name, switches, epochs):
        batch_size, drop_last, has_generator, prefetch = switches

        def job(tune):
            dataset, seen = datasets[dataset_name](), []
            generator = torch.Generator().manual_seed(1) if has_generator else None
            sampler = SAMPLERS[sampler_name](dataset, generator)
            loader = tune(
                DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last, generator=generator)
            )
            for number, (length, edits) in enumerate(epochs):
                for leaf in leaves(dataset):
                    leaf.transform = plain()  # an epoch that begins with augmentation draws other numbers
                getattr(sampler, "set_epoch", abs)(number)
                batches = iter(loader)
                seen.append(torch.rand(()).item())
                for step, batch in zip(range(length), batches, strict=False):
                    seen += (
                        described(batch),
                        torch.rand(()).item(),
                        generator and generator.get_state().tolist(),
                    )
                    for leaf in leaves(dataset) if step in edits else ():
                        EDITS[edits[step]](loader, leaf)
            return seen

        assert_as_stock(job, lambda loader: on_auto(loader, dataloader_prefetch=prefetch))

    check()
    assert served() > examples / 2 and "stopped for an epoch (" not in feature("dataloader")["reason"]


@pytest.mark.parametrize("examples", [30, pytest.param(400, marks=pytest.mark.slow)])
def test_random_loaders_and_edits_give_stocks_batches_and_states(examples, root):
    random_loaders(root, examples)


def test_an_edit_costs_only_the_batches_that_were_loaded_ahead():
    def edit(loader):
        loader.dataset.transform.transforms[0].size = (6, 6)

    assert_as_stock(with_edit(lambda: in_memory(plain()), edit))
    assert served() == SIZE // 2 - 1 - 2


@pytest.mark.parametrize("kind", ["ImageFolder", "datasets"])
def test_a_rewritten_file_reaches_the_next_batch(kind, tmp_path):
    paths = []

    def make():
        folder = vision.ImageFolder(loaders.write_images(tmp_path), plain())
        paths[:] = (path for path, _ in folder.samples)
        time.sleep(0.03)
        return folder if kind == "ImageFolder" else loaders.arrow_images(paths)

    def edit(_):
        time.sleep(0.1)  # in which the worker reads the old file
        Image.fromarray(loaders.PIXELS[0]).save(paths[6])

    assert_as_stock(with_edit(make, edit))
    assert served() == SIZE // 2 - 1 - 1


@pytest.mark.parametrize("setting", ["dtype", "return type", "autocast", "inference", "hook", "folder"])
def test_a_changed_setting_of_the_process_reaches_the_next_batch(setting, root, tmp_path):
    def job(tune):
        os.chdir(root)
        last = v2.ToImage() if setting == "return type" else v1.ToTensor()
        steps = [last, v2.Normalize([0], [1])][: 1 + (setting == "hook")]
        with contextlib.ExitStack() as stack:

            def edit(_):
                if setting == "dtype":
                    stack.callback(torch.set_default_dtype, torch.float32)
                    torch.set_default_dtype(torch.float64)
                elif setting == "hook":
                    stack.enter_context(
                        torch.nn.modules.module.register_module_forward_hook(lambda *a: -a[2])
                    )
                elif setting == "folder":
                    os.chdir(loaders.write_images(tmp_path / "other"))
                    for path in tmp_path.glob("other/*/*.png"):
                        Image.new("RGB", (10, 10)).save(path)
                    time.sleep(0.03)
                elif setting == "return type":
                    stack.enter_context(tv_tensors.set_return_type("TVTensor"))
                else:
                    stack.enter_context(
                        torch.autocast("cpu") if setting == "autocast" else torch.inference_mode()
                    )

            return with_edit(lambda: vision.ImageFolder(".", v1.Compose(steps)), edit)(tune)

    assert_as_stock(job)
    assert served() >= 2


# `datasets` and transformers


@pytest.mark.parametrize(
    "edit",
    [
        lambda dataset: dataset.set_format("numpy", ["label"]),
        lambda dataset: dataset.set_transform(v2.Compose([v2.ToImage(), v2.CenterCrop(2)])),
        lambda dataset: dataset.set_transform(lambda rows: {"drawn": torch.rand(len(rows["label"]))}),
        lambda dataset: setattr(dataset.info.features["image"], "mode", "L"),
    ],
    ids=["set_format", "listed transform", "function", "feature"],
)
def test_an_edit_to_an_arrow_dataset_reaches_the_next_batch(edit):
    assert_as_stock(
        with_edit(
            lambda: loaders.arrow_images().shuffle(0), lambda loader: edit(loader.dataset), shuffle=True
        )
    )
    assert served() >= 2, feature("dataloader")


def test_a_write_into_the_array_that_an_arrow_dataset_shares():
    datasets, arrays = pytest.importorskip("datasets"), []

    def make():
        arrays.append(np.arange(SIZE))
        return datasets.Dataset.from_dict({"x": arrays[-1]})

    assert_as_stock(with_edit(make, lambda _: arrays[-1].fill(7)))
    assert served() >= 2, feature("dataloader")


@pytest.mark.parametrize("form", [None, "torch"])
def test_a_collator_of_transformers_keeps_stocks_draws_and_takes_edits(form):
    datasets, tokenizers = pytest.importorskip("datasets"), pytest.importorskip("tokenizers")

    def job(tune):
        words = tokenizers.models.WordLevel({word: number for number, word in enumerate("pmabcdefg")}, "p")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="p", mask_token="m"
        )

        def edit(loader):
            loader.collate_fn.mlm_probability, tokenizer.padding_side = 0.9, "left"

        rows = {"input_ids": [list(range(2, 4 + index % 5)) for index in range(SIZE)]}
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
        make = lambda: datasets.Dataset.from_dict(rows).with_format(form)  # noqa: E731
        return with_edit(make, edit, shuffle=True, collate_fn=collator)(tune)

    assert_as_stock(job)
    assert served() == SIZE // 2 - 1, feature("dataloader")


# Random numbers


def two_epochs(tune):
    loader = tune(DataLoader(in_memory(augmenting()), 4, generator=torch.Generator()))
    return [[described(batch) for batch in loader] for _ in map(loader.generator.manual_seed, (0, 0))]


def test_a_seed_reproduces_augmentation_with_any_number_of_workers(monkeypatch):
    first = seeded_run(two_epochs, on_auto)
    assert served() == 10 and "may differ from stock" in feature("dataloader")["reason"]
    assert all(one != other for one, other in zip(*first[0], strict=True))
    loaders.spare_cpus(monkeypatch, 3)
    assert seeded_run(two_epochs, on_auto) == first and feature("dataloader")["workers"] == 3
    monkeypatch.setattr(limits, "shared_memory", lambda: 0)
    assert seeded_run(two_epochs, on_auto) == first and served() == 20
    assert "limited by shared memory" in feature("dataloader")["reason"]
    assert seeded_run(two_epochs, on_auto, seed=1)[0][0][1:] != first[0][0][1:]


def test_a_loop_that_seeds_each_batch_gets_stocks_numbers():
    def job(tune):
        batches = iter(tune(DataLoader(in_memory(augmenting()), 4)))
        return [described(next(batches)) for _ in map(torch.manual_seed, range(6))]

    assert_as_stock(job)


def test_under_deterministic_algorithms_the_run_is_stocks():
    def late(loader):
        torch.use_deterministic_algorithms(False)
        tuned = on_auto(loader)
        torch.use_deterministic_algorithms(True)
        return tuned

    for tune in (late, on_auto):
        assert_as_stock(two_epochs, tune)
    assert "deterministic" in feature("dataloader")["reason"] and "workers" not in feature("dataloader")


# Failures and lifetime


def test_no_workers_start_where_they_save_no_time(monkeypatch):
    monkeypatch.setattr(read_ahead, "_HANDOVER", 100.0)
    assert_as_stock(with_edit(lambda: in_memory(plain()), id))
    assert feature("dataloader")["status"] == "skipped" and "would save" in feature("dataloader")["reason"]


def test_a_bad_sample_raises_stocks_error_and_the_loop_can_go_on(root):
    def job(tune):
        dataset, seen = vision.ImageFolder(root, plain()), []
        dataset.samples[5], dataset.samples[9] = (__file__, 0), ("absent.png", 0)
        batches = iter(tune(DataLoader(dataset, 2)))
        for _ in range(SIZE // 2):
            try:
                seen.append(described(next(batches)))
            except OSError as error:
                seen.append((type(error), str(error)))
        return seen

    assert_as_stock(job)
    assert served() == SIZE // 2 - 1 - 2


def test_a_worker_that_dies_costs_no_batch(monkeypatch):
    monkeypatch.setattr(read_ahead, "_TIMEOUT", 0.3)
    before = children()

    def kill(_):
        for worker in children() - before:
            worker.send_signal(signal.SIGKILL)

    assert_as_stock(with_edit(lambda: in_memory(plain()), kill))
    assert "workers stopped" in feature("dataloader")["reason"]


def test_workers_end_with_their_iterator_and_at_undo_and_batches_hold_no_descriptor():
    before, loader = children(), on_auto(DataLoader(in_memory(plain())))
    next(iter(loader))
    assert children() <= before
    descriptors, kept = psutil.Process().num_fds(), list(loader)
    assert psutil.Process().num_fds() < descriptors + len(kept) / 2
    next(batches := iter(loader))
    assert len(children() - before) == 1
    hyperacc.undo()
    assert children() <= before
    assert [int(label) for _, label in batches] == list(range(1, SIZE))


def test_another_thread_loads_as_stock():
    def job(tune):
        seen = []
        (thread := threading.Thread(target=lambda: seen.extend(two_epochs(tune)))).start()
        thread.join()
        return seen

    assert_as_stock(job)


# Frameworks


@pytest.mark.parametrize("seedable", [False, True])
def test_accelerate_resumes_in_stocks_order(seedable):
    from accelerate import DataLoaderConfiguration

    def job(tune):
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=seedable)
        )
        loader = accelerator.prepare(tune(DataLoader(in_memory(plain()), 2, shuffle=True)))
        return [described(batch) for batches in (skip_first_batches(loader, 5), loader) for batch in batches]

    assert_as_stock(job)
    assert served() == SIZE - 5 - 2, feature("dataloader")


class Recording(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(described(batch))
        self.trainer.train_dataloader.dataset.targets[self.global_step] += 100
        return self.layer(torch.rand(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(in_memory(plain()), 2, shuffle=True)


def test_lightning_leaves_epochs_early_in_stocks_order():
    def job(tune):
        callback = hyperacc.HyperAccCallback(all=False, dataloader="auto" if tune is on_auto else False)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=2, limit_train_batches=7, callbacks=callback, **quiet
        )
        trainer.fit(module := Recording())
        return module.seen

    assert_as_stock(job)
    assert served() > 6, feature("dataloader")
