"""mmdet3d's own configs, under its own runner, with no compiled mmcv."""

import importlib.util
import re
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, run, slow

PIPELINE = "train_dataloader.dataset.dataset.pipeline"
#: SECOND on a grid with a sixteenth of the cells. Eight steps on one scene show learning only if the scene
#: stays the same and the rate suits a batch of one. With the config's own settings, rounding decides.
SMALL = f"""second --scenes=1 --epochs=4 --cfg-options model.test_cfg.score_thr=0.01
model.data_preprocessor.voxel_layer.voxel_size=[0.2,0.2,0.1] model.middle_encoder.sparse_shape=[41,400,352]
{PIPELINE}.3.translation_std=[0,0,0] {PIPELINE}.3.rot_range=[0,0] {PIPELINE}.4.flip_ratio_bev_horizontal=0.0
{PIPELINE}.5.rot_range=[0,0] {PIPELINE}.5.scale_ratio_range=[1,1]
param_scheduler=None optim_wrapper.optimizer.lr=0.0005"""


@pytest.mark.skipif(not importlib.util.find_spec("mmdet3d"), reason="needs mmdet3d")
@pytest.mark.skipif("long" not in vars(np), reason="mmdet3d uses np.long, which this NumPy lacks")
@pytest.mark.parametrize(
    ("arguments", "features"),
    [
        pytest.param(SMALL, ["sparse_conv"], id="small"),
        slow("pointpillars --scenes=1 --epochs=5 --cfg-options model.test_cfg.score_thr=0.01", []),
        slow("centerpoint-pillars --scenes=1", []),
        slow("centerpoint-voxels --scenes=1", ["sparse_conv"]),
    ],
)
def test_the_loss_falls_and_the_model_predicts(arguments, features):
    script = ROOT / "examples/perception/train_mmdet3d.py"
    # numba would take longer to compile the augmentations than they run.
    printed = run(
        sys.executable, script, *arguments.split(), env={"NUMBA_DISABLE_JIT": "1"}, timeout=900
    ).stdout
    first, last = map(float, re.search(r"steps, loss (\S+) -> (\S+)", printed).groups())
    assert last < 0.9 * first
    assert int(re.search(r"(\d+) boxes find", printed)[1]) > 0
    for name in ("voxel", "rotated_boxes", *features):
        assert re.search(rf"^{name} +applied +cpu ", printed, re.M)


def test_these_tests_install_what_the_docs_say():
    lines = re.findall(r"^pip install (.*mmdet.*)$", (ROOT / "docs/perception.md").read_text(), re.M)
    assert len(lines) == 2 and all(f" {line}\n" in (ROOT / "Makefile").read_text() for line in lines)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("mmdet3d"), reason="needs mmdet3d")
def test_cylinder3d_learns():
    arguments = "cylinder3d", "--scenes=1", "--epochs=6", "--cfg-options", "param_scheduler=None"
    printed = run(sys.executable, ROOT / "examples/perception/train_mmdet3d.py", *arguments).stdout
    first, last = map(float, re.search(r"steps, loss (\S+) -> (\S+)", printed).groups())
    assert last < 0.9 * first and re.search(r"^sparse_conv +applied +cpu ", printed, re.M)
