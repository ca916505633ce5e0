"""Two ranks, under DDP and FSDP2 with a simulated device each, and under the real DeepSpeed.

DeepSpeed knows only its own list of accelerators, so its ranks train on the CPU.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import PYTHONPATH, ROOT, needs, run, slow

TORCHRUN = "torchrun", "--standalone", "--nproc-per-node=2"
#: `make setup` installs it there.
DEEPSPEED = Path(sys.prefix, "deepspeed")


@needs("torch", "2.10")
@pytest.mark.second_device
def test_ddp_and_fsdp2_compile_every_block_and_fuse_the_head_and_the_optimizer():
    # FSDP2 keeps the subclass that it makes of a layer. The later ways find that of the first.
    # With the job's own checkpoints, only the first of three steps runs each graph twice.
    runs = {"fsdp2": 9, "ddp": 9, "fsdp2_first": 12, "fsdp2_eager": 0}
    runs |= {"ddp_recomputed": 0, "fsdp2_recomputed": 18}
    run(*TORCHRUN, ROOT / "tests/rehearsal/ranks.py", *runs)
    for way, rank in ((way, rank) for way in runs for rank in range(2)):
        report = json.loads(Path(f"{way}{rank}.json").read_text())
        assert (report["ignored_labels"]["calls"], report["optimizer"]["calls"]) == (3, 3), way
        assert (report["runs"].get("training", 0), report["compile"].get("graphs", 1)) == (runs[way], 1), way
        assert report["recompute"]["calls"] == (9 if "recomputed" in way else 0), way


@pytest.mark.skipif(not DEEPSPEED.exists(), reason="DeepSpeed is not installed")
@pytest.mark.parametrize("stage", [3, slow(2), slow(1)])
def test_deepspeed_gets_the_fusions_that_leave_parameters_alone(stage):
    variables = {"DS_ACCELERATOR": "cpu", "ACCELERATE_USE_DEEPSPEED": "true", "CUDA_VISIBLE_DEVICES": ""}
    variables["PYTHONPATH"] = f"{PYTHONPATH}{os.pathsep}{DEEPSPEED}"
    run(*TORCHRUN, ROOT / "tests/rehearsal/deepspeed_job.py", stage, env=variables)
    for rank in range(2):
        found = json.loads(Path(f"stage{stage}-{rank}.json").read_text())
        assert found["losses"] == pytest.approx(found["expected"], rel=1e-5)
        calls = {name: found[name]["calls"] for name in ("rmsnorm", "rope", "gated_mlp", "cross_entropy")}
        assert calls == {"rmsnorm": 20, "rope": 8, "gated_mlp": 8, "cross_entropy": 4}
        assert found["compile"]["reason"] == "not known to be safe under Deepspeed"
