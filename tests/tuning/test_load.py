"""The warning about a busy host, and the label of a feature that was never tried alone."""

from pathlib import Path

import pytest

from hyperacc.tools.harness import load
from hyperacc.tools.tune import config, page, summary
from tests.tuning.simulation import World, verdicts


@pytest.mark.parametrize(
    ("idle", "busy", "own", "warns"),
    [(0, 20, 10, True), (0, 20, 19.5, False), (9, 11, 10, False), (400, 240, 40, False)],
    ids=["shared", "all ours", "spare", "a large host"],
)
def test_only_others_who_leave_no_cpu_spare_are_warned_of(idle, busy, own, warns, monkeypatch):
    assert load._read().own > 0
    readings, said = iter([load._Reading(0, 0, 0, 0), load._Reading(10, idle, busy, own)]), []
    monkeypatch.setattr(load, "_read", lambda: next(readings))
    host = load.HostLoad(said.append)
    with host.watching():
        pass
    assert len(said) == len(host.warnings(0.02)) == warns


def test_stock_that_changes_its_speed_is_warned_of_in_every_output():
    host, findings = load.HostLoad(print), World({"rmsnorm": 1.3}).tune()
    for seconds in (1.0, 0.1):
        host.stock_took(seconds)
    findings.warnings = host.warnings(0.3)
    config.write("plan.yaml", findings)
    for text in (
        summary.text(findings),
        page.render(findings, "plan.yaml").decode(),
        Path("plan.yaml").read_text(),
    ):
        assert "step varied from 100.0 to 1000.0 ms" in " ".join(text.split()) and "30%" in text


def test_only_a_feature_that_won_its_own_comparison_is_called_kept():
    labels = set()
    for budget in (40, 600):
        findings = World({"rmsnorm": 1.3, "rope": 1.2, "matmul": 1.2, "conv": 1.2, "gc": 1.0}).tune(budget)
        assert all(row.speedup for row in findings.rows if row.verdict == "kept")
        labels.add(verdicts(findings).get("conv"))
    assert labels >= {"kept", "kept together"}
