import gc
import json
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

import hyperacc
from hyperacc import HyperAccCallback
from tests.helpers import Mixed, close, feature, needs, python, ran, tiny_llama
from tests.lightning_job import ALL_ON, LegacyModule, Module, fit, loader, trainer


def same_run(ours, stock, tolerance=1e-4):
    assert ours.losses == pytest.approx(stock.losses, rel=tolerance)
    assert len(ours.losses) > 0


@pytest.mark.parametrize(("package", "cls"), [(pl, Module), (pytorch_lightning, LegacyModule)])
def test_fit_validate_test_and_predict(package, cls):
    stock = fit(cls(), package=package)
    ours = fit(cls(), HyperAccCallback(**ALL_ON), package=package)
    same_run(ours, stock)
    assert ran("rmsnorm")
    assert feature("optimizer")["calls"] == 8
    for stage in ("validate", "test"):
        expected = getattr(trainer(package=package), stage)(stock, loader(), verbose=False)
        found = getattr(trainer(HyperAccCallback(**ALL_ON), package=package), stage)(
            ours, loader(), verbose=False
        )
        assert found[0] == pytest.approx(expected[0], rel=1e-4)
        assert feature("rmsnorm")["calls"] == 4
    predicted = trainer(HyperAccCallback(), package=package).predict(ours, loader())
    close(predicted[0].view(4, -1), trainer(package=package).predict(stock, loader())[0].view(4, -1), 1e-4)
    assert feature("channels_last")["calls"] == 8


class Language(Module):
    def loss(self, batch):
        tokens = (batch[0].flatten(1)[:, :24].abs() * 20).long()
        return self.model(tokens, labels=tokens if self.model.can_generate() else batch[1] % 2).loss


def tiny_bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    return BertForSequenceClassification(BertConfig(vocab_size=96, **sizes))


@pytest.mark.parametrize("build", [tiny_llama, tiny_bert])
def test_transformers_follow_stock_over_16_steps(build):
    stock = fit(Language(build), max_epochs=4)
    same_run(fit(Language(build), HyperAccCallback(matmul=True, rmsnorm=True), max_epochs=4), stock)
    assert ran("matmul")
    assert build is tiny_bert or ran("rmsnorm")


def test_a_model_built_in_configure_model():
    class Late(Module):
        def configure_model(self):
            self.model = self.model or Mixed()

    stock = fit(Late(None))
    same_run(fit(Late(None), HyperAccCallback(**ALL_ON)), stock)
    assert ran("rmsnorm")


def test_parameter_groups_chosen_by_exact_type():
    class Grouped(Module):
        def configure_optimizers(self):
            return torch.optim.AdamW([m.weight for m in self.modules() if type(m) is nn.Linear])

    same_run(fit(Grouped(), HyperAccCallback(**ALL_ON)), fit(Grouped()))


def test_clipping_and_accumulation_under_mixed_precision():
    settings = {"precision": "bf16-mixed", "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    ours = fit(Module(), HyperAccCallback(optimizer=True, rmsnorm=True, strict=True), **settings)
    same_run(ours, fit(Module(), **settings), 3e-2)
    assert feature("optimizer")["calls"] == 4


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("saved_with_hyperacc", [True, False])
def test_a_checkpoint_resumes_on_the_other_side(saved_with_hyperacc, fused):
    def resumed(first, second):
        saver = trainer(*first, max_epochs=1)
        saver.fit(Module(fused=fused), loader())
        saver.save_checkpoint("run.ckpt")
        assert b"hyperacc" not in Path("run.ckpt").read_bytes().lower()
        assert torch.load("run.ckpt")["optimizer_states"][0]["param_groups"][0]["fused"] is fused
        return fit(Module(fused=fused), *second, ckpt_path="run.ckpt", max_epochs=3)

    callback = HyperAccCallback(**ALL_ON | {"optimizer": "auto"})
    ours, stock = resumed(*([[callback], []] if saved_with_hyperacc else [[], [callback]])), resumed([], [])
    same_run(ours, stock)
    for got, want in zip(ours.parameters(), stock.parameters(), strict=True):
        close(got, want, 1e-3)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(192, 8), nn.Linear(8, 5)

    def forward(self, x):
        return self.encode(x)

    def encode(self, x):
        return self.second(self.first(x.flatten(1)).relu())


class Reaching(Module):
    def __init__(self, reach):
        super().__init__(Coder)
        self.reach = reach

    def forward(self, x):
        return self.model(x)

    def loss(self, batch):
        return nn.functional.cross_entropy(self.reach(self, batch[0]), batch[1])


@pytest.mark.parametrize(
    "reach",
    [lambda m, x: m(x), lambda m, x: m.forward(x), lambda m, x: m.model(x), lambda m, x: m.model.encode(x)],
    ids=["call", "forward", "child", "method"],
)
@needs("torch", "2.10")
def test_compile_captures_however_the_step_reaches_the_model(reach, fresh_compiler):
    stock = fit(Reaching(reach), max_epochs=5)
    callback = HyperAccCallback(
        compile=True, compile_backend="aot_eager", compile_fullgraph=True, strict=True
    )
    ours = fit(Reaching(reach), callback, max_epochs=5)
    same_run(ours, stock)
    torch.testing.assert_close(ours.trainer.callback_metrics, stock.trainer.callback_metrics)
    assert feature("compile")["graphs"] == 2  # training and validation, however much is logged
    assert feature("compile")["calls"] >= 40


@needs("torch", "2.10")
def test_logging_inside_a_compiled_forward(fresh_compiler):
    class Logging(Reaching):
        def forward(self, x):
            y = self.model(x)
            self.log("size", y.abs().mean())
            return y

    ours = fit(
        Logging(lambda m, x: m(x)), HyperAccCallback(compile=True, compile_backend="eager"), max_epochs=5
    )
    stock = fit(Logging(lambda m, x: m(x)), max_epochs=5)
    torch.testing.assert_close(ours.trainer.callback_metrics, stock.trainer.callback_metrics)
    assert 0 < feature("compile")["graphs"] <= 4


class Where(Dataset):
    epoch = -1

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor([self.epoch, get_worker_info() is not None])


class Watching(Module):
    def __init__(self):
        super().__init__()
        self.data, self.seen = Where(), []

    def on_train_epoch_start(self):
        self.data.epoch = self.current_epoch

    def training_step(self, batch):
        self.seen.append((batch["a"] if isinstance(batch, dict) else batch)[0].tolist())

    def validation_step(self, batch):
        assert batch[0, 1]


@pytest.mark.parametrize("way", ["argument", "hook", "datamodule", "dict", "combined", "reloaded"])
def test_every_way_to_pass_a_loader_is_tuned_from_the_first_epoch(way):
    module = Watching()
    make = lambda data=module.data: DataLoader(data, batch_size=2)  # noqa: E731
    arguments = {
        "argument": {"train_dataloaders": make(), "val_dataloaders": make()},
        "datamodule": {
            "datamodule": pl.LightningDataModule.from_datasets(module.data, module.data, batch_size=2)
        },
        "dict": {"train_dataloaders": {"a": make(), "b": make()}},
        "combined": {"train_dataloaders": CombinedLoader({"a": make()}, "max_size_cycle")},
    }.get(way, {})
    if not arguments:
        module.train_dataloader = make
    callback = HyperAccCallback(all=False, dataloader=True, dataloader_workers=1, strict=True)
    validates = way in ("argument", "datamodule")
    settings = {"reload_dataloaders_every_n_epochs": way == "reloaded", "limit_val_batches": int(validates)}
    trainer(callback, **settings).fit(module, **arguments)
    assert module.seen == [[0, 1], [1, 1]]  # the epoch that the hook set, and in a worker


def process_state(module):
    classes = [id(type(m)) for m in module.modules()]
    return gc.get_threshold(), "view" in vars(torch.Tensor), classes


class Failing(Module):
    def on_train_epoch_end(self):
        raise KeyError("the user's own")


@pytest.mark.parametrize("cls", [Module, Failing])
def test_nothing_is_left_behind(cls):
    module = cls()
    before, runner = process_state(module), trainer(HyperAccCallback(**ALL_ON, report="out/report.json"))
    if cls is Failing:
        with pytest.raises(KeyError, match="the user's own"):
            runner.fit(module, loader())
    else:
        runner.fit(module, loader())
    assert process_state(module) == before
    assert not {"setup", "process_dataloader"} & vars(runner.strategy).keys()
    assert "step" not in vars(runner.optimizers[0])
    assert json.loads(Path("out/report.json").read_text()) == hyperacc.report().to_dict()
    assert feature("gc")["status"] == "applied"


def test_the_report_is_logged_once_and_continues_into_test(capsys):
    runner, module = trainer(HyperAccCallback(**ALL_ON)), Module()
    runner.fit(module, loader())
    runner.test(module, loader(), verbose=False)
    assert (feature("rmsnorm")["calls"], feature("optimizer")["calls"]) == (12, 8)
    line = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d - RANK 0\|1 - hyperacc - INFO - HyperAcc report"
    assert len(re.findall(line, capsys.readouterr().err, re.M)) == 1
    assert all(entry["reason"] for entry in hyperacc.report().to_dict()["features"].values())


def test_an_unwritable_report_costs_a_warning(log):
    Path("file").touch()
    assert fit(Module(), HyperAccCallback(report="file/report.json")).losses
    assert any(line.startswith("WARNING Could not write the report") for line in log)


def test_a_pass_that_raises_is_taken_back(monkeypatch):
    from hyperacc.passes.model.channels_last import ChannelsLast

    apply = ChannelsLast.apply
    monkeypatch.setattr(ChannelsLast, "apply", lambda self, model: (apply(self, model), 1 / 0))
    same_run(fit(Module(), HyperAccCallback()), fit(Module()))
    assert (feature("channels_last")["status"], feature("channels_last")["calls"]) == ("reverted", 0)


def test_strict_raises_when_a_feature_that_is_on_does_nothing():
    with pytest.raises(hyperacc.StrictError, match="rmsnorm is on but did nothing: the model has no RMSNorm"):
        fit(Module(Coder), HyperAccCallback(rmsnorm=True, strict=True))


def test_disable_leaves_the_run_bit_for_bit(monkeypatch):
    monkeypatch.setenv("HA_DISABLE", "1")
    assert fit(Module(), HyperAccCallback(**ALL_ON)).losses == fit(Module()).losses
    assert {entry["status"] for entry in hyperacc.report().to_dict()["features"].values()} == {"off"}


@pytest.mark.parametrize(("package", "cls"), [(pl, Module), (pytorch_lightning, LegacyModule)])
@pytest.mark.parametrize(
    ("flags", "gc_status", "optimizer_status"),
    [
        ({"HA_USE_LIGHTNING": "1"}, "applied", "applied"),
        ({"HA_USE_LIGHTNING": "1", "HA_USE_ALL": "0"}, "off", "off"),
        ({"HA_USE_ALL_HOOKS": "1"}, "off", "applied"),
        ({"HA_USE_ALL": "1", "HA_USE_LIGHTNING": "0"}, "off", "off"),
    ],
)
def test_flags_reach_an_unchanged_trainer(package, cls, flags, gc_status, optimizer_status, monkeypatch):
    for name, value in flags.items():
        monkeypatch.setenv(name, value)
    fit(cls(), package=package, max_epochs=1)
    assert (feature("gc")["status"], feature("optimizer")["status"]) == (gc_status, optimizer_status)


def test_the_users_own_callback_beats_the_flag(monkeypatch):
    monkeypatch.setenv("HA_USE_LIGHTNING", "1")
    fit(Module(), HyperAccCallback(optimizer=False, rmsnorm=True), max_epochs=1, limit_val_batches=0)
    assert (feature("optimizer")["status"], feature("rmsnorm")["calls"]) == ("off", 4)


def test_the_flag_needs_no_import():
    code = """
        import lightning, logging
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        from lightning.pytorch.demos.boring_classes import BoringModel
        lightning.Trainer(accelerator="cpu", max_steps=2, logger=False).fit(BoringModel())
    """
    done = python(code, env={"HA_USE_LIGHTNING": "1", "HA_REPORT": "report.json"})
    assert "GPU available" not in done.stderr  # loading the other package must not undo the silencing
    assert json.loads(Path("report.json").read_text())["features"]["optimizer"]["calls"] == 2
