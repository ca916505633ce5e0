"""Jobs whose checkpoint takes 1 GB: 84 million weights, and AdamW's moments."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperacc.compat.checkpoints import CALL_CALLBACKS
from hyperacc.compat.transformers import SAVE_CHECKPOINT
from hyperacc.hardware.devices import adapter

WIDTH, _LAYERS = 2048, 20
#: Saves once into the job's folder, as the framework's loop does after a step.
Save = Callable[[], object]


class _Model(nn.Sequential):
    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:  # type: ignore[override]
        return {"loss": super().forward(x).square().mean()}


def _model() -> _Model:
    return _Model(*(nn.Linear(WIDTH, WIDTH) for _ in range(_LAYERS)))


def _lightning(folder: Path, device: str) -> Save:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = _model()

        def training_step(self, batch: torch.Tensor) -> Any:
            return self.model(batch)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = lightning.Trainer(accelerator=device, devices=1, max_steps=1, barebones=True)
    trainer.fit(module := Module(), iter([torch.ones(1, WIDTH)]))
    module.to(device)  # the end of `fit` has moved it to the host

    def save() -> None:
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=1)
        trainer.callbacks = [saver]  # type: ignore[attr-defined]
        CALL_CALLBACKS.require()(trainer, "on_train_batch_end", None, None, 0)

    return save


def _trainer(folder: Path, device: str) -> Save:
    import transformers

    settings = transformers.TrainingArguments(
        str(folder), max_steps=1, save_strategy="no", use_cpu=adapter(device).is_host, disable_tqdm=True
    )
    trainer = transformers.Trainer(_model(), settings, train_dataset=[{"x": torch.ones(WIDTH)}])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.is_in_train = trainer.control.should_save = True
    return lambda: SAVE_CHECKPOINT.of(trainer)(trainer.model, None)


JOBS = {"Lightning": _lightning, "Trainer": _trainer}
