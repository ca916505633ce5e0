"""What users have written against release 0.1.0 keeps working. Additions are free.

The expected values are literals, or files that the release made: see data/release_1/README.md.
"""

import argparse
import importlib.metadata
import inspect
import json
import pickle
import pkgutil
import runpy
import sys
from pathlib import Path

import lightning
import pytest
import torch

import hyperacc
from hyperacc.cli import main
from hyperacc.options import resolve
from tests.helpers import ROOT, run
from tests.lightning_job import QUIET

DATA = ROOT / "tests/data/release_1"
RELEASE = json.loads((DATA / "interface.json").read_text())
#: Documented since the release.
LATER_OPTIONS = {"cache_dir": {"variable": "HA_CACHE_DIR", "default": None}}
LATER_OPTIONS["memory_budget_mb"] = {"variable": "HA_MEMORY_BUDGET_MB", "default": None}
LATER_OPTIONS["log_metrics"] = {"variable": "HA_LOG_METRICS", "default": False}
LATER_OPTIONS["async_checkpoint"] = {"variable": "HA_USE_ASYNC_CHECKPOINT", "default": "off"}
for added in ("sparse_conv", "bev_pool", "rotated_boxes", "deform_conv"):
    LATER_OPTIONS[added] = {"variable": f"HA_USE_{added.upper()}", "default": "auto"}
OPTIONS = RELEASE["options"] | LATER_OPTIONS


@pytest.mark.parametrize("name", RELEASE["signatures"])
def test_a_call_that_was_valid_means_the_same(name):
    old = inspect.signature(eval(f"lambda {RELEASE['signatures'][name]}: None")).parameters
    new = inspect.signature(pkgutil.resolve_name(name)).parameters
    assert {key: new[key].replace(annotation=new[key].empty) for key in old} == old
    positional = [key for key, parameter in old.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert list(new)[: len(positional)] == positional
    assert all(new[key].default is not new[key].empty for key in new.keys() - old.keys())


def test_the_exports():
    for name in [*RELEASE["signatures"], "hyperacc.ConfigError", "hyperacc.StrictError"]:
        module, _, export = name.removesuffix(".__init__").rpartition(".")
        if module in ("hyperacc", "hyperacc.callbacks", "hyperacc.ops"):
            assert export in pkgutil.resolve_name(module).__all__
    assert issubclass(hyperacc.ConfigError, ValueError) and issubclass(hyperacc.StrictError, RuntimeError)
    assert hyperacc.__version__ == importlib.metadata.version("hyperacc")
    assert importlib.util.find_spec("hyperacc.auto")


def other_values(option):
    """Values that show that the option was read."""
    if option["variable"].startswith("HA_USE_"):
        return ["on", "off"]
    if isinstance(option["default"], bool) or option["variable"] == "HA_COMPILE_DYNAMIC":
        return [True, False]
    return option.get("choices") or [[3] if isinstance(option["default"], list) else 77]


def test_each_option_has_its_default_keyword_variable_and_file_key():
    defaults = resolve(environ={})
    for name, option in OPTIONS.items():
        if name in ("all", "all_hooks"):
            continue
        assert defaults[name] == option["default"], name
        section, _, key = name.rpartition(".")
        for value in other_values(option):
            keywords = {section: {key: str(value)}} if section else {key: str(value)}
            Path("a.yaml").write_text(json.dumps({"hyperacc": keywords}))
            for options in (
                resolve(keywords, environ={}),
                resolve(environ={option["variable"]: str(value)}),
                resolve(environ={"HA_CONFIG": "a.yaml"}),
            ):
                assert str(options[name]) == str(value), name


@pytest.mark.parametrize(
    ("keywords", "environ", "gc"),
    [
        ({"all": False}, {}, "off"),
        ({}, {"HA_USE_ALL": "0"}, "off"),
        ({"all_hooks": False}, {}, "auto"),
        ({}, {"HA_USE_ALL_HOOKS": "0"}, "auto"),
        ({"gc": True}, {"HA_DISABLE": "1"}, "off"),
    ],
)
def test_the_master_switches(keywords, environ, gc):
    options = resolve(keywords, environ=environ)
    assert (options["rmsnorm"], options["gc"]) == ("off", gc)


def test_each_command_has_its_arguments(monkeypatch):
    parsers = {}
    add_parser = argparse._SubParsersAction.add_parser

    def record(self, name, **kwargs):
        return parsers.setdefault(name, add_parser(self, name, **kwargs))

    monkeypatch.setattr(argparse._SubParsersAction, "add_parser", record)
    with pytest.raises(SystemExit):
        main(["--help"])
    for name, old in RELEASE["arguments"].items():
        command, flag = name.split()
        [new] = [
            action for action in parsers[command]._actions if flag in (action.option_strings or [action.dest])
        ]
        default = new.default
        if isinstance(default, tuple):  # it may have gained entries
            default = [entry for entry in default if entry in old["default"]]
        assert (new.nargs, default) == (old["nargs"], old["default"]), name
        assert new.choices is None or set(old["choices"]) <= set(new.choices), name


@pytest.mark.parametrize("command", [["hyperacc"], [sys.executable, "-m", "hyperacc.cli"]])
def test_both_ways_to_start_the_command(command):
    assert run(*command, "--version").stdout == f"hyperacc {hyperacc.__version__}\n"


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_finds_the_callback_through_an_entry_point(package, monkeypatch):
    [point] = importlib.metadata.entry_points(group=f"{package}.callbacks_factory", name="hyperacc")
    assert not point.load()()
    monkeypatch.setenv("HA_USE_LIGHTNING", "1")
    assert [isinstance(callback, hyperacc.HyperAccCallback) for callback in point.load()()] == [True]


def test_the_strategy_has_its_name():
    trainer = lightning.Trainer(strategy="hyperacc", accelerator="cpu", **QUIET)
    assert isinstance(trainer.strategy, hyperacc.HyperAccStrategy)


def assert_covers(new, old):
    """Every key is still there, with a value of the same type."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_covers(new[key], value)
    else:
        assert old is None or type(new) is type(old)


def test_the_report_has_its_attributes_and_the_keys_of_a_stored_one():
    options = {"all": False, "rmsnorm": True, "step_times": True, "report": "report.json"}
    model = hyperacc.optimize(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8)), **options)
    optimizer = hyperacc.optimize(torch.optim.SGD(model.parameters(), 0.1), **options)
    for _ in range(12):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
    hyperacc.undo()
    report, stored = hyperacc.report(), json.loads((DATA / "report.json").read_text())
    for written in (report.to_dict(), json.loads(Path("report.json").read_text())):
        assert_covers(written, stored)
        assert written["version"] == 1
    norm, rope = report.features["rmsnorm"], report.features["rope"]
    assert (norm.status, norm.backend, norm.calls) == ("applied", "cpu", 12)
    assert (rope.status, rope.reason) == ("off", "turned off by all (keyword)")
    assert report.irreversible == [] and report.steps.to_dict()["count"] > 0
    assert str(report).split()[:5] == ["feature", "status", "backend", "calls", "reason"]


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("config.yaml", {"compile": "on", "compile_mode": "reduce-overhead", "profiling.profile_freq": 100}),
        ("plan.yaml", {"malloc": "auto", "dataloader": "auto", "dataloader_workers": 2, "rope": "off"}),
    ],
)
def test_a_stored_config_opens(file, expected):
    options = hyperacc.HyperAccPlugin(config=DATA / file).options
    assert {name: options[name] for name in expected} == expected


def test_stored_benchmark_results_open(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["chart.py", str(DATA / "bench.json"), "speed.svg"])
    runpy.run_path(str(ROOT / "scripts/chart.py"), run_name="__main__")
    assert ">1.25<" in Path("speed.svg").read_text()


class Norm(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(8)

    def training_step(self, batch):
        return self.norm(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_pickled_callback_loads_and_trains():
    callback = pickle.loads((DATA / "callback.pickle").read_bytes())
    options = callback.options
    assert (options["gc_gen0"], options.was_set("gc_gen0"), options.was_set("gc_gen1")) == (7, True, False)
    assert options.values == resolve({"all": False, "rmsnorm": True, "gc_gen0": 7}).values
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **QUIET)
    trainer.fit(Norm(), torch.utils.data.DataLoader(torch.randn(4, 8), 2))
    features = hyperacc.report().features
    assert (features["rmsnorm"].calls, features["gc"].reason) == (2, "turned off by all (keyword)")
