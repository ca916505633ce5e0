"""Trains a reduced pi0.5 with openpi's own PyTorch trainer, on simulated episodes.

docs/upstream-models.md says what to install. Nothing here names hyperacc: start it with `hyperacc run --`.
"""

import argparse
import dataclasses
import importlib.util
import logging
import re
import runpy
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

VOCABULARY = 8192


class Episodes:
    """Samples as openpi's transforms make them from LIBERO: two cameras of three, and a short prompt.

    A bright square marks the goal, and the actions move towards it.
    """

    def __init__(self, _data: Any, horizon: int, model: Any) -> None:
        self.horizon, self.action_dim, self.prompt_length = horizon, model.action_dim, model.max_token_len

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> dict:
        rng = np.random.default_rng(index)
        goal = rng.integers(0, 192, 2)
        base, wrist = rng.integers(0, 64, (2, 224, 224, 3), dtype=np.uint8)
        base[goal[0] : goal[0] + 32, goal[1] : goal[1] + 32] = 255
        actions = np.zeros((self.horizon, self.action_dim), np.float32)
        actions[:, :2] = np.linspace(0, 1, self.horizon)[:, None] * (goal / 96 - 1)
        is_word = np.arange(self.prompt_length) < rng.integers(8, 24)
        cameras = {"base_0_rgb": base, "left_wrist_0_rgb": wrist, "right_wrist_0_rgb": np.zeros_like(base)}
        return {
            "image": cameras,
            "image_mask": {name: np.bool_(name != "right_wrist_0_rgb") for name in cameras},
            "state": np.zeros(self.action_dim, np.float32),
            "tokenized_prompt": rng.integers(1, VOCABULARY, self.prompt_length) * is_word,
            "tokenized_prompt_mask": is_word,
            "actions": actions,
        }


def reduce_the_model(narrower: int, shallower: int) -> None:
    """openpi takes Gemma's sizes from a table, and writes the image tower's and the vocabulary's inline."""
    from openpi.models import gemma
    from openpi.models_pytorch import gemma_pytorch

    full_gemma = gemma.get_config
    paligemma, expert = gemma_pytorch.PaliGemmaForConditionalGeneration, gemma_pytorch.GemmaForCausalLM

    def reduced_gemma(variant: str) -> Any:
        full = full_gemma(variant)
        widths = {name: getattr(full, name) // narrower for name in ("width", "mlp_dim", "head_dim")}
        return dataclasses.replace(full, depth=full.depth // shallower, **widths)

    def reduced_paligemma(config: Any) -> Any:
        tower = config.vision_config
        for name in ("hidden_size", "intermediate_size", "num_attention_heads", "projection_dim"):
            setattr(tower, name, getattr(tower, name) // narrower)
        tower.num_hidden_layers //= shallower
        config.text_config.vocab_size = VOCABULARY
        return paligemma(config)

    def reduced_expert(config: Any) -> Any:
        config.vocab_size = VOCABULARY
        return expert(config)

    gemma.get_config = reduced_gemma
    gemma_pytorch.PaliGemmaForConditionalGeneration = reduced_paligemma
    gemma_pytorch.GemmaForCausalLM = reduced_expert


class Steps(logging.Handler):
    """Collects each step's loss and time from the trainer's log."""

    def __init__(self) -> None:
        super().__init__()
        self.losses: list[float] = []
        self.times: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        if logged := re.match(r"step=\d+ loss=(\S+)", record.getMessage()):
            self.losses.append(float(logged[1]))
            self.times.append(record.created)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="a clone of Physical-Intelligence/openpi")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--narrower", type=int, choices=(1, 2, 4, 8), default=4, help="divides all widths")
    parser.add_argument(
        "--shallower", type=int, choices=(1, 2, 3, 6, 9), default=6, help="divides all depths"
    )
    parser.add_argument("--precision", choices=("bfloat16", "float32"), default="bfloat16")
    args = parser.parse_args()
    script = args.clone / "scripts/train_pytorch.py"
    if not script.is_file():
        parser.error(f"{args.clone} is not a clone of openpi: it has no scripts/train_pytorch.py")
    if args.steps < 4:
        parser.error("--steps must be at least 4")

    sys.path[:0] = [str(args.clone / "src"), str(args.clone / "packages/openpi-client/src")]
    if not importlib.util.find_spec("lerobot"):  # openpi imports it, but only to read real data sets
        for name in ("", ".common", ".common.datasets", ".common.datasets.lerobot_dataset"):
            sys.modules[f"lerobot{name}"] = mock.Mock()
    trainer = runpy.run_path(str(script))
    from openpi.training import config, data_loader

    reduce_the_model(args.narrower, args.shallower)
    data_loader.create_torch_dataset = Episodes
    trainer["init_logging"]()
    logging.getLogger().addHandler(steps := Steps())
    libero = config.get_config("pi05_libero")
    with tempfile.TemporaryDirectory() as folder:
        job = dataclasses.replace(
            libero,
            exp_name="simulated",
            checkpoint_base_dir=folder,
            data=config.FakeDataConfig(),
            pytorch_weight_path=None,
            pytorch_training_precision=args.precision,
            # The config's rate is for pretrained weights, and its warm-up takes 10,000 steps.
            lr_schedule=dataclasses.replace(libero.lr_schedule, warmup_steps=4, peak_lr=5e-4, decay_lr=5e-4),
            batch_size=args.batch_size,
            num_train_steps=args.steps,
            num_workers=0,
            log_interval=1,
            wandb_enabled=False,
        )
        trainer["train_loop"](job)

    fifth = max(1, args.steps // 5)
    first, last = statistics.mean(steps.losses[:fifth]), statistics.mean(steps.losses[-fifth:])
    seconds = statistics.median(np.diff(steps.times[args.steps // 2 :]))
    print(f"{args.steps} steps, loss {first:.3f} -> {last:.3f}, {seconds:.3f} s a step")


if __name__ == "__main__":
    main()
