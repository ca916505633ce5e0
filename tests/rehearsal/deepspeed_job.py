"""Trains under Accelerate's DeepSpeed plugin, stock and accelerated. Its arguments are ZeRO's stages."""

import json
import sys
from pathlib import Path

import accelerate
import deepspeed
import torch

import hyperacc
from hyperacc.guard import timing
from tests import clean_exit  # noqa: F401
from tests.skipping.jobs import batch_of, model_of

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take a minute to build
timing.time_share = lambda *_: 0.5


def train(stage):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=stage == 3)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    model = model_of("llama")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01, eps=0.01))
    for step in range(4):
        loss = model(**batch_of(2 * step + accelerator.process_index)).loss
        accelerator.backward(loss)
        optimizer.step()
        yield loss.item()
    accelerate.state.AcceleratorState._reset_state()


for stage in map(int, sys.argv[1:]):
    expected = list(train(stage))
    hyperacc.HyperAccPlugin(strict=True).install()
    found = {"losses": list(train(stage)), "expected": expected} | hyperacc.report().to_dict()["features"]
    Path(f"stage{stage}-{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    hyperacc.undo()
