"""Runs the `tools/train.py` of a repository that is built on mmcv 1.x on a simulated drive, and predicts."""

import argparse
import json
import os
import runpy
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import simulated_scenes
import torch
from mmcv import Config, DictAction
from mmcv.parallel import MMDataParallel, collate
from mmcv.parallel._functions import Scatter
from mmcv.runner import load_checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def clone_with(name: str) -> Callable[[str], Path]:
    """An argument type for a folder that must hold this file."""

    def folder(text: str) -> Path:
        if not (Path(text) / name).is_file():
            raise argparse.ArgumentTypeError(f"{text} is not the right clone: it has no {name}")
        return Path(text).resolve()

    return folder


def _steps(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("a drive needs at least 2 frames, and so 2 steps")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser, steps: int) -> None:
    parser.add_argument("--steps", type=_steps, default=steps)
    parser.add_argument(
        "--cfg-options", nargs="+", action=DictAction, default={}, help="as in tools/train.py"
    )


def _to_device(data: Any) -> Any:
    return [_to_device(part) for part in data] if isinstance(data, list) else data.to(DEVICE)


def _scatter(_gpus: list[int], data: Any) -> tuple:
    return tuple(_to_device(data)) if isinstance(data, list) else (_to_device(data),)


def fit_this_host() -> None:
    # mmcv 1.x hands torch a GPU's number where torch 2.1 began to need a device, and on CPU 1.4 adds an axis.
    Scatter.forward = staticmethod(_scatter)
    if DEVICE == "cpu":
        torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self


def run(
    clone: Path, config: Config, args: argparse.Namespace, prepare: Callable[[], None] | None = None
) -> None:
    """`prepare` writes any further file that the config needs into the job's folder."""
    config.merge_from_dict(
        {
            "data.samples_per_gpu": 1,
            "data.workers_per_gpu": 0,
            "lr_config.warmup_iters": 3,
            "log_config": {"interval": 1, "hooks": [{"type": "TextLoggerHook"}]},
            "load_from": None,
        }
    )
    config.merge_from_dict(args.cfg_options)
    sys.path.insert(0, str(clone))
    fit_this_host()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # the configs look for data/nuscenes
        simulated_scenes.write_drive(Path(config.data.train.ann_file), "train", args.steps)
        simulated_scenes.write_drive(Path(config.data.test.ann_file), "val", 2)
        if prepare:
            prepare()
        config.dump("job.py")
        # nuScenes's metric needs the real data set's tables.
        sys.argv = ["train.py", "job.py", "--work-dir", "work", "--seed", "0", "--no-validate"]
        runpy.run_path(str(clone / "tools/train.py"), run_name="__main__")
        lines = map(json.loads, next(Path("work").glob("*.log.json")).read_text().splitlines())
        steps = [line for line in lines if line.get("mode") == "train"]
        boxes = predict(config, "work/latest.pth")

    fifth = max(1, len(steps) // 5)
    first, last = (statistics.mean(step["loss"] for step in part) for part in (steps[:fifth], steps[-fifth:]))
    seconds = statistics.median(step["time"] - step["data_time"] for step in steps[len(steps) // 2 :])
    print(f"{len(steps)} steps, loss {first:.3f} -> {last:.3f}, {seconds:.2f} s a step without loading")
    print(f"predicted {boxes} finite boxes in 2 frames")


def predict(config: Config, checkpoint: str) -> int:
    from mmdet.datasets import build_dataset
    from mmdet.models import build_detector

    model = build_detector(config.model)
    load_checkpoint(model, checkpoint, map_location="cpu", strict=True)
    model, count = MMDataParallel(model.to(DEVICE)).eval(), 0
    for frame in build_dataset(config.data.test, {"test_mode": True}):
        with torch.no_grad():
            (result,) = model(return_loss=False, rescale=True, **collate([frame]))
        (found,) = result.values()
        boxes = getattr(found["boxes_3d"], "tensor", found["boxes_3d"])
        count += int(boxes.isfinite().all(1).sum())
    return count
