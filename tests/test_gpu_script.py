"""Every stage of scripts/gpu runs at a small size, and keeps its results."""

import importlib.util
import json
import runpy
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from tests.helpers import ROOT, needs, run

SCRIPT = runpy.run_path(ROOT / "scripts/gpu")
pytestmark = needs("torch", "2.11")


def results_of(stage):
    done = run(sys.executable, ROOT / "scripts/gpu", stage, "--small", "--out", "out", timeout=600)
    assert f"{stage}: passed" in done.stdout
    (results,) = set(Path("out").iterdir()) - {Path("out", f"{stage}.log")}
    return json.loads(results.read_text()) if results.suffix == ".json" else ElementTree.parse(results)


def test_each_stage_is_tested_here_and_fits_into_ten_minutes():
    assert list(SCRIPT["STAGES"]) == ["kernels", "values", "race", "jobs", "peers", "operators"]
    assert SCRIPT["SECONDS"] + SCRIPT["SECONDS_TO_STOP"] < 600


def test_the_full_stages_name_tests_that_exist():
    words = [word for stage in SCRIPT["STAGES"].values() for word in shlex.split(stage.on_a_gpu)]
    paths = [word.removeprefix("--ignore=") for word in words if "tests/" in word]
    assert paths and all((ROOT / path).exists() for path in paths)


@pytest.mark.parametrize("stage", ["kernels", "jobs"])
def test_a_stage_of_tests(stage):
    counts = results_of(stage).find("testsuite").attrib
    assert int(counts["tests"]) > 0 and counts["skipped"] == counts["failures"] == "0"


def test_values():
    (row,) = results_of("values")
    assert row["device"] != "cpu" and not row["problems"] and 0 < row["errors"]["gradient"] < 0.1
    assert row["features"]["compile"]["calls"] and row["features"]["rmsnorm"]["backend"] == "triton"


@pytest.mark.parametrize(
    ("stage", "contenders"), [("race", ["expert", "callback", "compile"]), ("peers", ["callback", "trl"])]
)
def test_a_race_in_which_all_train_alike(stage, contenders):
    if "trl" in contenders and not importlib.util.find_spec("trl"):
        pytest.skip("needs TRL")
    rows = {row["contender"]: row for row in results_of(stage)["steps"]}
    assert all(rows[name]["loss_gap"] < 1e-3 and rows[name]["speedup"] > 0 for name in contenders)
    assert "ignored_labels" in rows["callback"]["acted"]


def test_operators():
    assert [row["operator"] for row in results_of("operators")["operators"]] == ["softmax_focal_loss"]


def test_a_stage_that_runs_out_of_time_may_still_write_its_results():
    endless = "import time\ntry: time.sleep(600)\nfinally: print('so far')"
    ending = SCRIPT["run"]([sys.executable, "-S", "-c", endless], Path("stage.log").resolve(), 3)
    assert ending == "ran out of time" and "so far" in Path("stage.log").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["kernel", "--small"], "no stage is called 'kernel'"), ([], "finds no GPU")]
)
def test_a_mistake_is_named(arguments, cause):
    done = run(
        sys.executable, ROOT / "scripts/gpu", *arguments, check=False, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_one_wrong_gradient_shows_among_much_larger_ones(wrong):
    values = runpy.run_path(ROOT / "scripts/gpu_values.py")
    exact = {"large": torch.full((4,), 100.0), "small": torch.ones(4)}
    errors = values["errors"]((2.0, exact | {"small": wrong * exact["small"]}), (2.0, exact))
    assert errors["loss"] == 0 and errors["gradient"] > values["ROUNDING"]["gradient"]


@pytest.mark.slow
def test_the_checkout_is_installed_without_a_network():
    SCRIPT["install"](Path("environment").resolve())
    assert SCRIPT["holds"](Path("environment/bin/python").absolute(), SCRIPT["HAS_THIS_CHECKOUT"])
    assert list(Path("environment").glob("lib/*/site-packages/hyperacc/_native/*.so"))
