"""Prints a table: one training step and one prediction with a config of each of mmdet3d's families.

The model and the optimizer are the config's, without pretrained weights, and the batch is random. Each config
runs in a process of its own, with hyperacc's perception operators and no compiled extension.
"""

import os
import re
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

os.environ.setdefault("HA_USE_PERCEPTION", "1")
import hyperacc.auto  # before mmcv.ops

# isort: split
import mmdet3d
import numpy as np
import torch
from mmdet.structures.mask import BitmapMasks
from mmdet3d.registry import MODELS
from mmdet3d.structures import Det3DDataSample, PointData, get_box_type
from mmengine import Config, init_default_scope
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData

from hyperacc.options.table import FEATURES

CONFIGS = Path(mmdet3d.__file__).parent / ".mim/configs"
#: A family's first config is tried, and these too, which have other operators.
VARIANTS = """benchmark/*second* centerpoint/*voxel01*secfpn_8x* centerpoint/*pillar02*dcn_8x*
dynamic_voxelization/second*cosine* imvotenet/*stage2* imvoxelnet/*kitti* minkunet/*spconv_8xb2-laser*"""
HEIGHT, WIDTH, POINTS = 384, 1280, 4096
INTRINSICS = np.array(
    [[700, 0, WIDTH / 2, 0], [0, 700, HEIGHT / 2, 0], [0, 0, 1, 0], [0, 0, 0, 1]], "float32"
)
LIDAR_TO_CAMERA = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]], "float32")


def settings(value: Any, key: str) -> list[Any]:
    """The values of this key, anywhere in a config."""
    if isinstance(value, dict):
        return [value[key]] if key in value else settings(list(value.values()), key)
    return [found for part in value for found in settings(part, key)] if isinstance(value, list) else []


def simplify(value: Any) -> None:
    """No pretrained weights, and no least score, so that suppression gets boxes from an untrained model."""
    if isinstance(value, dict):
        value.pop("pretrained", None)
        if "checkpoint" in (value.get("init_cfg") or {}):
            del value["init_cfg"]
        if "score_thr" in value:
            value["score_thr"] = 0.0
        for part in value.values():
            simplify(part)


def values_for_each_point(pipeline: list[Any]) -> int:
    count = 0
    for step in pipeline:
        if step["type"].startswith("LoadPoints"):
            used = step.get("use_dim", 4)
            count = (used if isinstance(used, int) else len(used)) + step.get("shift_height", False)
        count += 3 * step.get("use_normalized_coord", False)
    return count


def cameras(views: int) -> dict[str, Any]:
    """One camera that looks ahead, or a list of so many."""
    size, projection = (HEIGHT, WIDTH), INTRINSICS @ LIDAR_TO_CAMERA
    each = {"lidar2img": projection, "lidar2cam": LIDAR_TO_CAMERA, "ori_cam2img": INTRINSICS}
    each["scale_factor"] = (1.0, 1.0)
    return {
        **{name: [value] * views if views else value for name, value in each.items()},
        **dict.fromkeys(("img_shape", "ori_shape", "pad_shape", "input_shape"), size),
        "cam2img": INTRINSICS.tolist(),
        "depth2img": projection[:3, :3],
        "trans_mat": np.eye(3, dtype="float32"),
        "affine_aug": False,
        "num_views": views,
        "num_ref_frames": 0,
    }


def example(config: Config, name: str) -> tuple[dict[str, torch.Tensor], Det3DDataSample]:
    """Three objects 10 m ahead, with every kind of input and label that some family reads."""
    dataset = config.train_dataloader if "train_dataloader" in config else config.data.train
    box_type, box_mode = get_box_type([*settings(dataset, "box_type_3d"), "LiDAR"][0])
    centres = torch.tensor([[10.0, -3, -1], [12, 0, -1], [14, 3, -1]])
    in_camera = centres @ torch.from_numpy(LIDAR_TO_CAMERA[:3, :3]).T
    pixels = in_camera[:, :2] / in_camera[:, 2:] * 700 + torch.tensor([WIDTH, HEIGHT]) / 2
    velocity = [0, 0] if "nus" in name else []
    rest = torch.tensor([3.9, 1.6, 1.5, 0.3, *velocity]).expand(3, -1)
    boxes = torch.cat([in_camera if "mono3d" in name else centres, rest], 1)
    labels, owners = torch.zeros(3, dtype=torch.int64), torch.randint(3, (POINTS,))
    views = 5 if "multiview" in name else 0

    sample = Det3DDataSample(metainfo=cameras(views) | {"box_type_3d": box_type, "box_mode_3d": box_mode})
    sample.gt_instances_3d = InstanceData(
        bboxes_3d=box_type(boxes, box_dim=boxes.shape[1]),
        labels_3d=labels,
        attr_labels=labels,
        centers_2d=pixels,
        depths=in_camera[:, 2],
    )
    sample.gt_instances = InstanceData(
        bboxes=torch.cat([pixels - 40, pixels + 40], 1),
        labels=labels,
        masks=BitmapMasks(np.ones((3, HEIGHT, WIDTH), np.uint8), HEIGHT, WIDTH),
    )
    sample.gt_pts_seg = PointData(pts_semantic_mask=owners, pts_instance_mask=owners)

    inputs, pipeline = {}, settings(dataset, "pipeline")[0]
    if values := values_for_each_point(pipeline):
        xyz = centres[owners] + torch.randn(POINTS, 3) * torch.tensor([1.5, 1, 0.4])
        inputs["points"] = torch.cat([xyz, torch.rand(POINTS, values - 3)], 1)
    if any("Image" in step["type"] for step in pipeline):
        shape = (views, 3, HEIGHT, WIDTH) if views else (3, HEIGHT, WIDTH)
        inputs["img"] = torch.randint(256, shape, dtype=torch.uint8)
    return inputs, sample


def batch(config: Config, name: str, size: int) -> dict[str, Any]:
    inputs, samples = zip(*(example(config, name) for _ in range(size)), strict=True)
    collated = {key: [one[key] for one in inputs] for key in inputs[0]}
    is_2d = "nuim" in name
    return {"inputs": collated["img"] if is_2d else collated, "data_samples": list(samples)}


def reason(error: Exception) -> str:
    if lacking := re.match(r"mmcv\._ext\.(\w+?)(_forward)? is not available", str(error)):
        return f"Stops at `{lacking[1]}`"
    if package := re.search(r"to install (\w+)", str(error)):
        return f"Needs {package[1]}"
    frames = traceback.extract_tb(error.__traceback__)
    inside = [frame for frame in frames if "mmcv/ops/" in frame.filename]
    if inside and "cuda" in str(inside[-1].line):
        return f"Stops at `{Path(inside[-1].filename).stem}`, where mmcv's Python asks for CUDA"
    return f"{type(error).__name__} in {Path(frames[-1].filename).name}: {str(error).splitlines()[0][:150]}"


def attempt(path: Path) -> str:
    torch.manual_seed(0)
    config, stage = Config.fromfile(path), "Building"
    init_default_scope(config.get("default_scope", "mmdet3d"))
    simplify(config.model)
    if "nuim" in path.name:  # these configs predate mmdet 3
        config.model.data_preprocessor = {"type": "mmdet.DetDataPreprocessor"}
    torch.Tensor.cuda = lambda self: self  # mmdet3d calls it in places, and the model stays on the CPU
    try:
        model = MODELS.build(config.model)
        model.init_weights()
        stage = "Training"
        config.optim_wrapper.type = "OptimWrapper"  # the configs' mixed precision is for CUDA
        config.optim_wrapper.pop("loss_scale", None)
        losses = model.train_step(
            batch(config, path.name, 2), build_optim_wrapper(model, config.optim_wrapper)
        )
        if not all(p.isfinite().all() for p in (losses["loss"], *model.parameters())):
            return "Training: not finite"
        stage = "Predicting"
        with torch.no_grad():
            model.eval().test_step(batch(config, path.name, 1))
    except Exception as error:
        traceback.print_exc()
        return f"{stage}: {reason(error)}"
    report = hyperacc.report().features
    ran = [f"`{f.name}`" for f in FEATURES if f.supplies and f.name in report and report[f.name].calls]
    return "Trains and predicts" + (f", with {', '.join(ran)}" if ran else "")


def main() -> None:
    if len(sys.argv) > 1:
        print(attempt(CONFIGS / sys.argv[1]))
        return
    paths = {min(family.glob("*.py"), default=None) for family in CONFIGS.glob("[!_]*/")}
    paths |= {min(CONFIGS.glob(pattern)) for pattern in VARIANTS.split()}
    print("| Config | Result |\n|---|---|")
    for path in sorted(filter(None, paths)):
        done = subprocess.run([sys.executable, __file__, path], capture_output=True, text=True, check=False)
        result = f"Ended with status {done.returncode}" if done.returncode else done.stdout.splitlines()[-1]
        print(f"| `{path.parent.name}/{path.stem}` | {result} |", flush=True)


if __name__ == "__main__":
    main()
