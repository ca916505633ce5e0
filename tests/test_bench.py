import json
from pathlib import Path

import pytest

from hyperacc.bench import operators, suite
from hyperacc.cli import main
from tests.helpers import run


def test_a_step_and_an_operator_as_a_table_and_as_json():
    options = "--turns", "2", "--contenders", "stock", "callback", "--json", "out.json"
    printed = run("hyperacc", "bench", "tiny", "softmax_focal_loss", *options).stdout
    results = json.loads(Path("out.json").read_text())
    assert [row["contender"] for row in results["steps"]] == ["stock", "callback", "floor"]
    assert results["steps"][0]["speedup"] == 1 and results["steps"][1]["loss_gap"] < 1e-4
    (row,) = results["operators"]
    assert 200_000 * 18 * 4 <= row["peak_bytes"] < row["eager_peak_bytes"]
    assert (
        f"| softmax_focal_loss | float32 | {row['seconds'] / 1e-3:.2f} | {row['against_eager']:.2f}x |"
        in printed
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lama"], "Did you mean 'llama'"),
        (["--json", "no/such/out.json"], "cannot write"),
        (["--set", "dropuot=1"], "'dropout'"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, cause, capsys):
    assert main(["bench", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_a_missing_library_skips_and_a_failure_fails_without_stopping_the_rest(monkeypatch):
    def measure(name, arguments):
        raise ImportError("no transformers") if name == "rope" else MemoryError("too large")

    monkeypatch.setattr(operators, "measure", measure)
    assert main(["bench", "rope"]) == 0
    assert main(["bench", "rmsnorm", "rope", "--json", "out.json"]) == 1
    results = json.loads(Path("out.json").read_text())
    assert (results["version"], [*results["skipped"]], [*results["failed"]]) == (
        suite.FORMAT_VERSION,
        ["rope"],
        ["rmsnorm"],
    )
