"""Trains one of mmdet3d's own configs under its own runner, on simulated scenes, and then predicts.

docs/perception.md says what to install. The model, the data pipeline and the optimizer are the config's.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

os.environ.setdefault("HA_USE_PERCEPTION", "1")
import hyperacc.auto  # before mmcv.ops

# isort: split
import mmdet3d
import simulated_scenes
import torch
from mmdet3d.registry import METRICS
from mmengine.config import Config, DictAction
from mmengine.evaluator import BaseMetric
from mmengine.runner import Runner

CONFIGS = {
    "pointpillars": "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class.py",
    "second": "second/second_hv_secfpn_8xb6-80e_kitti-3d-3class.py",
    "centerpoint-pillars": "centerpoint/centerpoint_pillar02_second_secfpn_8xb4-cyclic-20e_nus-3d.py",
    "centerpoint-voxels": "centerpoint/centerpoint_voxel01_second_secfpn_8xb4-cyclic-20e_nus-3d.py",
    "cylinder3d": "cylinder3d/cylinder3d_4xb4-3x_semantickitti.py",
}


@METRICS.register_module()
class Recall(BaseMetric):
    """Counts objects found at a 3-D IoU of 0.25. KITTI's metric needs CUDA, and nuScenes's its tables."""

    default_prefix = "objects"

    def process(self, data_batch: dict, data_samples: list[dict]) -> None:
        for sample in data_samples:
            truth, predicted = sample["eval_ann_info"], sample["pred_instances_3d"]
            objects, boxes = truth["gt_bboxes_3d"], predicted["bboxes_3d"].to("cpu")
            same_class = torch.as_tensor(truth["gt_labels_3d"])[:, None] == predicted["labels_3d"].cpu()
            found = (same_class & (objects.overlaps(objects, boxes) > 0.25)).any(1)
            self.results.append((int(found.sum()), len(objects), len(boxes)))

    def compute_metrics(self, results: list) -> dict:
        return dict(zip(("found", "all", "boxes"), map(sum, zip(*results, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help=f"a config's path, or one of {', '.join(CONFIGS)}")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument(
        "--scenes", type=int, default=8, help="for training, and a quarter as many to validate"
    )
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument(
        "--cfg-options", nargs="+", action=DictAction, default={}, help="as mmdet3d's train.py"
    )
    args = parser.parse_args()

    shipped = Path(mmdet3d.__file__).parent / ".mim/configs"
    config = Config.fromfile(shipped / CONFIGS[args.config] if args.config in CONFIGS else args.config)
    config.merge_from_dict(
        {
            "work_dir": "work",
            "randomness.seed": 0,
            "train_cfg.max_epochs": args.epochs,
            "train_cfg.val_interval": args.epochs,
            "train_dataloader.batch_size": args.batch_size,
            # Each worker would spend half a minute compiling the augmentations.
            "train_dataloader.num_workers": 0,
            "train_dataloader.persistent_workers": False,
            "default_hooks.logger.interval": 1,
            "default_hooks.checkpoint.interval": -1,
        }
        | args.cfg_options
    )
    root = Path(config.data_root)
    labels_points = root.name == "semantickitti"
    if not labels_points:
        config.val_evaluator = {"type": "Recall"}

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # the configs look for a folder such as data/kitti
        counts = args.scenes, max(1, args.scenes // 4)
        if labels_points:
            simulated_scenes.write_labelled_points(root, *counts)
        else:
            simulated_scenes.write(root, root.name, *counts)
        runner = Runner.from_cfg(config)
        # At the configs' momentum, the statistics that prediction uses would need hundreds of steps.
        for layer in runner.model.modules():
            if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                layer.momentum = 0.2
        runner.train()

    losses, _ = runner.message_hub.get_scalar("train/loss").data
    part = max(1, len(losses) // 5)
    first, last = statistics.mean(losses[:part]), statistics.mean(losses[-part:])
    print(hyperacc.report())
    print(f"{len(losses)} steps, loss {first:.3f} -> {last:.3f}")
    results = {name: history.current() for name, history in runner.message_hub.log_scalars.items()}
    if labels_points:
        print(f"{results['val/acc']:.1%} of the points get their label")
    else:
        found, objects, boxes = (results[f"val/objects/{key}"] for key in ("found", "all", "boxes"))
        print(f"{boxes} boxes find {found} of {objects} objects")


if __name__ == "__main__":
    main()
