import json
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, run


def test_the_demo_runs_and_follows_stock():
    script = ROOT / "examples/lightning/train_llama.py"
    sizes = "--steps=4", "--length=64", "--batch-size=8"  # more rows than the model is wide
    printed = run(sys.executable, script, *sizes, env={"PYTHONPATH": None}).stdout
    assert float(re.search(r"largest loss difference: (\S+)", printed)[1]) < 1e-3
    assert re.search(r"^optimizer +applied +4 ", printed, re.M)
    assert re.search(r"^padding +applied ", printed, re.M)
    assert bool(re.search(r"^ignored_labels +applied ", printed, re.M)) == (torch.__version__ >= "2.6")


@pytest.mark.slow
def test_the_accelerate_example():
    folder = ROOT / "examples/accelerate"
    done = run("accelerate", "launch", "--config", folder / "hyperacc.yaml", folder / "train.py", "--steps=3")
    first, *_, last = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert last < first
    assert json.loads(Path("outputs/report.json").read_text())["features"]["optimizer"]["calls"] == 3


def test_the_trainer_example():
    done = run(sys.executable, ROOT / "examples/accelerate/train_with_trainer.py", "--steps=2")
    assert re.search(r"^  Acted: .*accelerate", done.stderr, re.M)


@pytest.mark.slow
def test_the_pillar_example_learns_through_the_supplied_operators():
    printed = run(sys.executable, ROOT / "examples/perception/train_pillars.py", "--steps=200").stdout
    assert float(re.findall(r"IoU (\S+)", printed)[-1]) > 0.6
    assert all(re.search(rf"^{name} +applied +cpu ", printed, re.M) for name in ("voxel", "focal_loss"))
