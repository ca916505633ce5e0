"""Trains BEVFormer with its own `tools/train.py` and config, on a simulated drive, and then predicts.

docs/upstream-models.md says what to install. Start it with `HA_USE_PERCEPTION=1 hyperacc run --`. Started
plainly, it runs as a user without the CUDA extensions could run it.
"""

import argparse
import importlib.util
import sys

import mmcv1_job
import numba.core.errors
import without_extensions
from mmcv import Config

#: mmdet3d 0.17.1's compiled modules, within `mmdet3d.ops`.
EXTENSIONS = """ball_query.ball_query_ext furthest_point_sample.furthest_point_sample_ext
gather_points.gather_points_ext group_points.group_points_ext interpolate.interpolate_ext iou3d.iou3d_cuda
knn.knn_ext paconv.assign_score_withk_ext roiaware_pool3d.roiaware_pool3d_ext spconv.sparse_conv_ext
voxel.voxel_layer"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=mmcv1_job.clone_with("projects/configs/bevformer/bevformer_tiny.py"))
    parser.add_argument("mmdet3d", type=mmcv1_job.clone_with("mmdet3d/ops/spconv/ops.py"), help="at v0.17.1")
    parser.add_argument("--size", choices=("tiny", "small", "base"), default="tiny")
    mmcv1_job.add_arguments(parser, steps=12)
    args = parser.parse_args()

    sys.path.insert(0, str(args.mmdet3d))
    sys.modules["numba.errors"] = numba.core.errors  # its name in numba 0.48
    if not importlib.util.find_spec("detectron2"):  # only BEVFormer v2 uses it, within `dd3d`
        plugin = "projects.mmdet3d_plugin"
        without_extensions.stand_in_for(f"{plugin}.dd3d", f"{plugin}.dd3d.datasets.nuscenes")
        without_extensions.stand_in_for(f"{plugin}.dd3d.datasets.transform_utils")
        without_extensions.stand_in_for(f"{plugin}.dd3d.structures.pose", f"{plugin}.dd3d.utils.tasks")
    if without_extensions.is_needed():
        without_extensions.stand_in_for("mmcv._ext")
        without_extensions.stand_in_for(*(f"mmdet3d.ops.{name}" for name in EXTENSIONS.split()))
        without_extensions.use_torchvisions_deformable_convolution()

    config = Config.fromfile(str(args.clone / f"projects/configs/bevformer/bevformer_{args.size}.py"))
    config.model.pretrained = None
    config.total_epochs = config.runner.max_epochs = 1
    mmcv1_job.run(args.clone, config, args)


if __name__ == "__main__":
    main()
