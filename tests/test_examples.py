import re
import sys

from tests.helpers import ROOT, run


def test_the_demo_runs_and_follows_stock():
    printed = run(
        sys.executable, ROOT / "examples/lightning/train_llama.py", "--steps=4", "--length=32"
    ).stdout
    assert float(re.search(r"largest loss difference: (\S+)", printed)[1]) < 1e-3
    assert re.search(r"^optimizer +applied +4 ", printed, re.M)
