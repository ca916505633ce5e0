import copy
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator, DistributedType
from torch import nn

import hyperacc
from hyperacc import HyperAccPlugin
from tests.helpers import Mixed, close, feature, images, needs, ran, tiny_llama
from tests.lightning_job import ALL_ON, loader

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def train(accelerator, prepare=None):
    torch.manual_seed(0)
    model = Mixed()
    parts = model, torch.optim.AdamW(model.parameters(), eps=1e-5), loader()
    model, optimizer, batches = (prepare or accelerator.prepare)(*parts)
    losses = []
    for x, y in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := nn.functional.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return model, batches, losses


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-4), ("bf16", 3e-2)])
def test_mixed_precision_and_accumulation(precision, tolerance):
    settings = {"cpu": True, "mixed_precision": precision, "gradient_accumulation_steps": 2}
    stock = train(Accelerator(**settings))[2]
    plugin = HyperAccPlugin(**ALL_ON | {"matmul": "auto"})
    assert train(plugin.attach(Accelerator(**settings)))[2] == pytest.approx(stock, rel=tolerance)
    assert ran("rmsnorm")
    assert feature("optimizer")["calls"] == 2


def test_the_single_prepare_methods_and_real_workers():
    accelerator = HyperAccPlugin(**ALL_ON, dataloader_workers=1).attach(Accelerator(cpu=True))

    def prepare(model, optimizer, batches):
        return (
            accelerator.prepare_model(model=model),
            accelerator.prepare_optimizer(optimizer),
            accelerator.prepare_data_loader(batches),
        )

    _, batches, _ = train(accelerator, prepare)
    assert (batches.base_dataloader.num_workers, feature("optimizer")["calls"]) == (1, 4)
    assert ran("rmsnorm")


def test_attach_reaches_one_accelerator_and_undo_restores_the_class():
    before = dict(vars(Accelerator))
    HyperAccPlugin(rmsnorm=True).attach(Accelerator(cpu=True))
    train(Accelerator(cpu=True))
    assert feature("rmsnorm")["calls"] == 0
    hyperacc.undo()
    assert dict(vars(Accelerator)) == before
    with pytest.raises(TypeError, match="got Mixed"):
        HyperAccPlugin().attach(Mixed())


@needs("torch", "2.10")
def test_a_compiled_model_under_autocast_unwraps_copies_and_outlives_undo():
    plugin = HyperAccPlugin(compile=True, compile_backend="eager", strict=True)
    accelerator = plugin.attach(Accelerator(cpu=True, mixed_precision="bf16"))
    model, _, _ = train(accelerator)
    assert feature("compile")["graphs"] == 1
    assert accelerator.unwrap_model(model).state_dict().keys() == Mixed().state_dict().keys()
    expected, twin = model.eval()(images()[0]), copy.deepcopy(model)
    hyperacc.undo()
    close(model(images()[0]), expected, 3e-2)
    nn.init.zeros_(model.head[-1].weight)
    close(twin(images()[0]), expected, 3e-2)


def test_accelerates_own_compiler_wins():
    train(HyperAccPlugin(compile=True).attach(Accelerator(cpu=True, dynamo_backend="eager")))
    assert feature("compile")["status"] == "skipped"
    assert "Accelerate compiles" in feature("compile")["reason"]


def test_under_megatron_only_the_host_and_loaders_are_touched(monkeypatch):
    accelerator = HyperAccPlugin(rmsnorm=True).attach(Accelerator(cpu=True))
    monkeypatch.setattr(accelerator.state, "distributed_type", DistributedType.MEGATRON_LM)
    monkeypatch.setattr(Accelerator, "mixed_precision", "no")
    accelerator.prepare_model(Mixed(), evaluation_mode=True)
    assert feature("rmsnorm")["reason"] == "not known to be safe under Megatron-Lm"
    assert feature("gc")["status"] == "applied"


class Classifier(Mixed):
    def forward(self, pixels, labels):
        return {"loss": nn.functional.cross_entropy(super().forward(pixels), labels)}


JOBS = {
    "llama": (
        tiny_llama,
        lambda x, y: dict.fromkeys(("input_ids", "labels"), (x.flatten()[:12].abs() * 20).long()),
    ),
    "conv": (Classifier, lambda x, y: {"pixels": x, "labels": y}),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("saved_with_hyperacc", [True, False])
@needs("torch", "2.6")
def test_trainer_saves_and_resumes_on_the_other_side(job, saved_with_hyperacc):
    def leg(folder, accelerated, **arguments):
        if accelerated:
            HyperAccPlugin(rmsnorm=True).install()
        build, row = JOBS[job]
        torch.manual_seed(0)
        rows = [row(x, y) | {"unused": "text"} for x, y in zip(*images(32), strict=True)]
        common = {
            "max_steps": 4,
            "save_steps": 2,
            "learning_rate": 1e-3,
            "adam_epsilon": 1e-5,
            "use_cpu": True,
        }
        settings = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **common)
        trainer = transformers.Trainer(build(), settings, train_dataset=rows)
        trainer.train(**arguments)
        assert not accelerated or ran("rmsnorm")
        hyperacc.undo()
        return trainer.model

    stock = leg("stock", False)
    leg("first", saved_with_hyperacc)
    resumed = leg("second", not saved_with_hyperacc, resume_from_checkpoint=str(Path("first/checkpoint-2")))
    for got, want in zip(resumed.parameters(), stock.parameters(), strict=True):
        close(got, want, 1e-3)
