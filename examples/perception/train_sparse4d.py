"""Trains Sparse4D v3 with its own `tools/train.py` and config, on a simulated drive, and then predicts.

docs/upstream-models.md says what to install. Start it with `HA_USE_PERCEPTION=1 hyperacc run --`. Started
plainly, it runs as a user without the CUDA extensions could run it.
"""

import argparse

import mmcv1_job
import numpy as np
import without_extensions
from mmcv import Config

CONFIG = "projects/configs/sparse4dv3_temporal_r50_1x8_bs6_256x704.py"


def write_anchors(path: str) -> None:
    """Cars on a grid. Sparse4D clusters the real data set's boxes instead."""
    anchors = np.zeros((900, 11))
    anchors[:, :2] = np.mgrid[-42:42:30j, -42:42:30j].reshape(2, -1).T
    anchors[:, 2:8] = -0.8, *np.log([4.6, 1.9, 1.7]), 0, 1  # z, the size, and the heading's sine and cosine
    np.save(path, anchors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=mmcv1_job.clone_with(CONFIG))
    # The loss rises at first, because a box counts only once its score has passed a threshold.
    mmcv1_job.add_arguments(parser, steps=40)
    args = parser.parse_args()

    config = Config.fromfile(str(args.clone / CONFIG))
    config.model.img_backbone.pretrained = None
    config.runner.max_iters = config.checkpoint_config.interval = args.steps
    if mmcv1_job.DEVICE == "cpu":
        config.fp16 = None  # mmcv's mixed precision is for CUDA
    if without_extensions.is_needed():
        without_extensions.stand_in_for("mmcv._ext")
        without_extensions.make_negative_labels_background()
        config.model.use_deformable_func = config.model.head.deformable_model.use_deformable_func = False
    mmcv1_job.run(args.clone, config, args, lambda: write_anchors(config.model.head.instance_bank.anchor))


if __name__ == "__main__":
    main()
