import json
import sys

import pytest

from hyperacc.ops.core.operator import OPERATORS
from tests.helpers import run, slow

pytest.importorskip("triton", minversion="3.6", reason="compile_kernels needs the interface of Triton 3.6")


@pytest.mark.parametrize("target", ["sm_90", "gfx90a", slow("sm_80"), slow("gfx942")])
def test_every_kernel_compiles(target):
    done = run(
        sys.executable, "-m", "tests.ops.compile_kernels", target, env={"TRITON_INTERPRET": None}, timeout=600
    )
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert {row["operator"] for row in rows} == {name for name, op in OPERATORS.items() if not op.library}
    assert all(row["bytes"] > 0 for row in rows)
    if target == "sm_90":
        assert [row for row in rows if row["spilled"]] == []
        # Each operator's first sample has sizes that are usual in training.
        usual = {
            (name, op.module("samples").SAMPLES[0].name) for name, op in OPERATORS.items() if not op.gathers
        }
        assert [
            row for row in rows if (row["operator"], row["sample"]) in usual and not row["wide_loads"]
        ] == []
