"""Each figure of `steps`, against the job's own count, in every kind of loop.

Time is a counter that the job advances: in its dataset, in its models' calls and in a gradient's hook.
"""

import collections
import itertools
import json
import sys
from pathlib import Path

import accelerate
import lightning.pytorch as pl
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import hyperacc
from hyperacc.diagnostics import steptimes, training_loop
from hyperacc.diagnostics.metrics import metrics
from hyperacc.runtime import gc_timer
from tests import lightning_job
from tests.helpers import python, run, tiny_llama

TIMED = {"all": False, "step_times": True}
LENGTH, BATCH, EPOCHS = 6, 4, 3


class Ledger:
    """The job's own clock, and its own account of each step."""

    def __init__(self):
        self.now, self.validation, self.checkpoints = 0.0, 0.0, 0.0
        self.steps = [collections.Counter()]

    def spend(self, part, seconds):
        self.now += seconds
        if part in ("validation", "checkpoints"):
            setattr(self, part, getattr(self, part) + seconds)
        else:
            self.steps[-1][part] += seconds

    def optimizer(self, model):
        def stepped(*_):
            self.spend("optimizer", 1)
            self.steps.append(collections.Counter())

        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3)
        optimizer.register_step_post_hook(stepped)
        return optimizer

    def check(self):
        found, measured = steps(), self.steps[2:-1]
        total = sum(measured, collections.Counter())
        seconds = sum(total[part] for part in found["shares"])
        assert (found["count"], found["outlier_seconds"]) == (len(measured), 0)
        assert found["seconds"] == pytest.approx(seconds / len(measured))
        assert found["shares"] == pytest.approx({part: total[part] / seconds for part in found["shares"]})
        assert found["bottleneck"] == max(found["shares"], key=total.__getitem__)
        assert found["samples_per_second"] == pytest.approx(total["samples"] / seconds)
        assert found["tokens_per_second"] == pytest.approx(total["tokens"] / seconds)
        assert (found["validation_seconds"], found["checkpoint_seconds"]) == (
            self.validation,
            self.checkpoints,
        )


@pytest.fixture
def ledger(monkeypatch):
    ledger = Ledger()
    monkeypatch.setattr(training_loop, "monotonic", lambda: ledger.now)
    monkeypatch.setattr(steptimes, "perf_counter", lambda: ledger.now)
    monkeypatch.setattr(gc_timer, "perf_counter", lambda: ledger.now)
    return ledger


def steps():
    return hyperacc.report().to_dict()["steps"]


class Rows(Dataset):
    def __init__(self, ledger, count, part="data"):
        self.ledger, self.count, self.part = ledger, count, part

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.ledger.spend(self.part, 0.5)
        return {"input_ids": torch.arange(LENGTH), "held_out": torch.tensor(self.part != "data")}


class Student(nn.Module):
    """It learns from a frozen teacher that is no part of it, and that runs in eval mode without gradients."""

    def __init__(self, ledger):
        super().__init__()
        self.model, self.outside = tiny_llama(), (ledger, tiny_llama().requires_grad_(False).eval())

    def forward(self, input_ids, held_out):
        ledger, teacher = self.outside
        ledger.spend("validation" if held_out.all() else "forward", 3)
        with torch.no_grad():
            wanted = teacher(input_ids).logits
        loss = (self.model(input_ids).logits - wanted).square().mean()
        if not held_out.all():
            ledger.steps[-1].update(samples=len(input_ids), tokens=input_ids.numel())
            loss.register_hook(lambda _: ledger.spend("backward", 2))
        return {"loss": loss}


def own_loop(ledger, model, optimizer, training, validation, accumulation, save):
    for _ in range(EPOCHS):
        for index, batch in enumerate(training, 1):
            model.train()  # after the fetch, so an epoch's first batch is fetched in eval mode
            model(**batch)["loss"].backward()
            if index % accumulation == 0:
                optimizer.step()
        model.eval()
        for batch in validation or ():
            model(**batch)
        save()


def plain(ledger, model, training, validation, accumulation):
    class Slow:
        def __reduce__(self):
            ledger.spend("checkpoints", 7)
            return int, ()

    hyperacc.optimize(model.outside[1], **TIMED)
    hyperacc.optimize(model, **TIMED)
    parts = model, ledger.optimizer(model), training, validation
    own_loop(ledger, *parts, accumulation, lambda: torch.save(Slow(), "model.pt"))


def with_accelerate(ledger, model, training, validation, accumulation):
    accelerator = hyperacc.HyperAccPlugin(**TIMED).attach(accelerate.Accelerator(cpu=True))
    accelerator.register_save_state_pre_hook(lambda *_: ledger.spend("checkpoints", 7))
    parts = accelerator.prepare(model, ledger.optimizer(model), training, validation)
    own_loop(ledger, *parts, accumulation, lambda: accelerator.save_state("state"))


def with_lightning(ledger, model, training, validation, accumulation):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)

        validation_step = training_step

        def configure_optimizers(self):
            return ledger.optimizer(self)

        def on_save_checkpoint(self, checkpoint):
            ledger.spend("checkpoints", 7)

    module = Module()
    module.model = model
    trainer = lightning_job.trainer(
        hyperacc.HyperAccCallback(**TIMED),
        max_epochs=EPOCHS,
        accumulate_grad_batches=accumulation,
        enable_checkpointing=True,
        num_sanity_val_steps=0,
        limit_val_batches=None if validation else 0,
    )
    trainer.fit(module, training, validation)


def with_trainer(ledger, model, training, validation, accumulation):
    class Trainer(transformers.Trainer):
        def save_model(self, folder, **_):
            Path(folder).mkdir()
            ledger.spend("checkpoints", 7)

    hyperacc.HyperAccPlugin(**TIMED).install()
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=accumulation,
        eval_strategy="epoch" if validation else "no",
        save_strategy="epoch",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = {"train_dataset": training.dataset, "eval_dataset": validation and validation.dataset}
    Trainer(model, arguments, optimizers=(ledger.optimizer(model), None), **data).train()


@pytest.mark.parametrize("loop", [plain, with_accelerate, with_lightning, with_trainer])
@pytest.mark.parametrize(("accumulation", "validates"), [(1, False), (2, True)])
def test_every_figure_agrees_with_the_job_s_own_account(loop, accumulation, validates, ledger):
    training = DataLoader(Rows(ledger, 3 * BATCH + 1), BATCH)  # the last batch is short
    validation = DataLoader(Rows(ledger, BATCH + 2, "validation"), BATCH) if validates else None
    loop(ledger, Student(ledger).eval(), training, validation, accumulation)  # as `from_pretrained` gives it
    ledger.check()
    assert bool(ledger.validation) == validates and ledger.checkpoints
    logged, found = metrics(hyperacc.report()), steps()
    assert logged["hyperacc/step_seconds"] == found["seconds"]
    assert all(logged[f"hyperacc/share_{part}"] == share for part, share in found["shares"].items())
    assert all(logged[f"hyperacc/{key}"] == found[key] for key in found if key.endswith("_per_second"))


def test_batches_that_are_fetched_without_gradients_and_then_trained_on_are_no_validation(ledger):
    model = hyperacc.optimize(Student(ledger), **TIMED)
    optimizer, loader = ledger.optimizer(model), DataLoader(Rows(ledger, 4 * BATCH), BATCH)
    with torch.no_grad():
        list(loader)  # as a job does that caches its encoder's outputs
    for _ in range(EPOCHS):
        batches = iter(loader)
        for _ in range(2):
            with torch.no_grad():
                pair = next(batches), next(batches)
            sum(model(**batch)["loss"] for batch in pair).backward()
            optimizer.step()
    ledger.check()


def test_a_validation_that_is_broken_off(ledger):
    model = hyperacc.optimize(Student(ledger), **TIMED)
    training, validation = (DataLoader(Rows(ledger, 16, part), BATCH) for part in ("data", "validation"))

    class FirstTwo:
        def __iter__(self):
            return itertools.islice(validation, 2)

    own_loop(ledger, model, ledger.optimizer(model), training, FirstTwo(), 1, lambda: torch.save(0, "0.pt"))
    ledger.check()


def test_a_loader_with_persistent_workers_that_serves_training_and_validation(ledger):
    model = hyperacc.optimize(nn.Linear(2, 2), **TIMED)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    loader = DataLoader(torch.ones(3, 2), num_workers=1, persistent_workers=True)
    for _ in range(EPOCHS):
        for x in loader:
            model.train()(x).sum().backward()
            optimizer.step()
        model.eval()
        for _ in loader:
            ledger.spend("validation", 1)
    assert steps()["validation_seconds"] == ledger.validation == 3 * EPOCHS


@pytest.mark.parametrize("period", [4, 12])
def test_steps_that_generate_stay_in_the_mean(period, ledger, monkeypatch):
    monkeypatch.setattr("hyperacc.diagnostics.costs._LEAST_SECONDS", 600)
    model = hyperacc.optimize(Student(ledger), **TIMED)
    optimizer = ledger.optimizer(model)
    for index, batch in enumerate(DataLoader(Rows(ledger, 26 * BATCH), BATCH)):
        if index % period == 0:
            model.model.eval().generate(batch["input_ids"], max_new_tokens=2)
            ledger.spend("forward", 100)
        model.train()(**batch)["loss"].backward()
        optimizer.step()
    ledger.check()
    assert steps()["operators"] and steps()["untouched_share"] is None
    assert any("was not recorded" in line for line in steps()["advice"])


def test_a_step_that_is_long_once_is_reported_apart(ledger):
    model = hyperacc.optimize(Student(ledger), **TIMED)
    optimizer = ledger.optimizer(model)
    for index, batch in enumerate(DataLoader(Rows(ledger, 12 * BATCH), BATCH)):
        ledger.spend("forward", 100 * (index == 5))
        model(**batch)["loss"].backward()
        optimizer.step()
    assert (steps()["count"], steps()["seconds"], steps()["outlier_seconds"]) == (9, 8, 108)
    assert "108.0 s in unusually long steps" in str(hyperacc.report())


@pytest.mark.parametrize("under_lightning", [False, True])
def test_two_optimizers_that_take_turns_on_batches_of_two_loaders(under_lightning, ledger):
    pair = nn.ModuleList([Student(ledger), Student(ledger)])
    optimizers = [ledger.optimizer(model) for model in pair]
    loaders = [DataLoader(Rows(ledger, 5 * size + 1), size) for size in (BATCH, 2)]

    def take_turns(batches):
        for model, optimizer, batch in zip(pair, optimizers, batches, strict=True):
            model(**batch)["loss"].backward()
            optimizer.step()

    class Module(pl.LightningModule):
        def training_step(self, batch):
            take_turns(batch)

        def configure_optimizers(self):
            return optimizers

    if under_lightning:
        module = Module()
        module.pair, module.automatic_optimization = pair, False
        lightning_job.trainer(hyperacc.HyperAccCallback(**TIMED), max_epochs=1).fit(module, loaders)
    else:
        hyperacc.optimize(pair, **TIMED)
        for batches in zip(*loaders, strict=True):
            take_turns(batches)
    ledger.check()


def packed(rows):
    return dict.fromkeys(("input_ids", "position_ids"), torch.cat([row["input_ids"] for row in rows])[None])


COLLATORS = [
    default_collate,
    list,
    packed,
    lambda rows: ["a prompt" for _ in rows],
    lambda rows: [row["input_ids"].float() for row in rows],
    lambda rows: default_collate(rows + rows),  # chosen and rejected
    lambda rows: default_collate(rows)["input_ids"].t(),  # time first
    lambda rows: object(),
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(COLLATORS), st.integers(1, 7), st.integers(20, 30), st.booleans())
def test_samples_are_the_dataset_s_items_however_they_are_collated(ledger, collate, size, count, drop_last):
    hyperacc.undo()
    model, drawn = hyperacc.optimize(nn.Linear(2, 2), **TIMED), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    rows = [{"input_ids": torch.arange(LENGTH)}] * count
    loader = DataLoader(
        rows, size, collate_fn=lambda x: drawn.append(len(x)) or collate(x), drop_last=drop_last
    )
    for _ in itertools.chain(loader, loader):
        ledger.spend("forward", 1)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert steps()["samples_per_second"] == pytest.approx(sum(drawn[2:]) / len(drawn[2:]))


@pytest.mark.parametrize(("collate", "expected"), [(default_collate, 3.25), (packed, None)])
def test_a_stream_s_samples_are_known_only_if_its_batches_show_them(collate, expected, ledger):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([{"input_ids": torch.arange(LENGTH)}] * 21)

    model = hyperacc.optimize(nn.Linear(2, 2), **TIMED)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in DataLoader(Stream(), BATCH, collate_fn=collate):
        ledger.spend("forward", 1)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert (steps()["samples_per_second"], steps()["tokens_per_second"]) == (expected, 3.25 * LENGTH)


TWO_RANKS = """
import itertools, json, pathlib, time, accelerate, hyperacc, torch

found = []
for split, dispatch in itertools.product((False, True), repeat=2):
    settings = accelerate.DataLoaderConfiguration(split_batches=split, dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    hyperacc.HyperAccPlugin(all=False, step_times=True).attach(accelerator)
    model, loader = torch.nn.Linear(8, 2), torch.utils.data.DataLoader(torch.ones(64, 8), 8)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    for batch in loader:
        accelerator.backward(model(batch).sum())
        optimizer.step()
    steps = hyperacc.report().to_dict()["steps"]
    found.append([len(batch), steps["samples_per_second"] * steps["seconds"]])
    hyperacc.undo()
pathlib.Path(f"{accelerator.process_index}.json").write_text(json.dumps(found))
time.sleep(0.5)
"""


@pytest.mark.slow
def test_each_rank_counts_its_own_part_of_what_accelerate_splits():
    Path("job.py").write_text(TWO_RANKS)
    run(sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "job.py")
    for rank in range(2):
        counted, reported = zip(*json.loads(Path(f"{rank}.json").read_text()), strict=True)
        assert counted == (8, 8, 4, 4) and reported == pytest.approx(counted)


def test_peak_memory_holds_a_tensor_that_was_freed_again():
    code = """
    import hyperacc, psutil, torch
    from tests.helpers import Mixed, images
    model = hyperacc.optimize(Mixed(), all=False, step_times=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(6):
        model(images()[0]).sum().backward(), optimizer.step()
        if step == 4:
            large = torch.ones(300 << 20, dtype=torch.uint8)
            print(psutil.Process().memory_info().rss / 2**20)
            del large
    print(hyperacc.report().to_dict()["steps"]["peak_memory_mb"])
    """
    counted, reported = map(float, python(code).stdout.split())
    assert reported == pytest.approx(counted, abs=20)
