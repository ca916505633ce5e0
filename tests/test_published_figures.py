"""The figures in the README and in docs/benchmarks.md are those of docs/benchmarks.json."""

import copy
import importlib
import json
import re
from pathlib import Path

import pytest

from hyperacc.tools.bench import suite
from tests.helpers import ROOT

RESULTS = json.loads((ROOT / "docs/benchmarks.json").read_text())


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("benchmarks")


@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md"])
def test_a_page_shows_the_json_and_no_speed_up_of_its_own(name, scripts):
    page = (ROOT / name).read_text()
    assert scripts.benchmark_tables.filled(page, RESULTS) == page, "run `scripts/benchmarks.py --write-only`"
    by_hand = re.sub(r"<!-- generated.*?<!-- end -->", "", page, flags=re.S)
    assert by_hand != page and not re.search(r"\d\.\d+[x\N{MULTIPLICATION SIGN}]", by_hand)


def test_the_chart_shows_the_json():
    labels = re.findall(r">(\d+\.\d\d)<", (ROOT / "docs/speed.svg").read_text())
    rows = [row for who in ("expert", "callback") for row in RESULTS["steps"] if row["contender"] == who]
    assert labels == [f"{row['speedup']:.2f}" for row in rows]


def test_the_json_has_default_settings_and_the_command_runs_every_benchmark(scripts):
    assert RESULTS["settings"] == {"turns": 12, "precision": "32-true", "set": [], "scale": 1}
    names = [run[: run.index("--contenders")] if "--contenders" in run else run for run in scripts.runs()]
    assert sorted(found for asked in names for found in suite._chosen(asked)) == sorted(suite._chosen([]))


def test_a_loss_is_listed_and_counts_in_the_headline(scripts):
    results = copy.deepcopy(RESULTS)
    for row in results["steps"]:
        if row["contender"] == "callback":
            row["against_expert"] = 0.5 if row["workload"] == "mlm" else 1.0
    tables = scripts.benchmark_tables
    assert "slower than with the expert | `mlm` 0.50\N{MULTIPLICATION SIGN} |" in tables.losses(results)
    assert "ahead in 1 of them" in " ".join(tables.headline(results).split())
    assert "**1.00" in tables.headline(results), "the median, which no single workload moves"


def test_runs_are_merged_and_one_that_fails_publishes_nothing(scripts, monkeypatch):
    def bench(command):
        name = command[command.index("bench") + 1]
        Path(command[-1]).write_text(json.dumps({"steps": [name], "machine": {}, "skipped": {}}))
        return scripts.subprocess.CompletedProcess(command, name == "broken")

    monkeypatch.setattr(scripts.subprocess, "run", bench)
    assert scripts.measure([["sft"], ["dpo"]])["steps"] == ["sft", "dpo"]
    with pytest.raises(SystemExit, match="broken` did not finish"):
        scripts.measure([["sft"], ["broken"]])
