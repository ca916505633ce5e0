"""A small Lightning job, under either of Lightning's package names."""

import lightning.pytorch
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import Mixed, images

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
#: Every feature that `Mixed` has a use for, so that timing decides nothing.
ALL_ON = {"rmsnorm": True, "matmul": True, "channels_last": True, "optimizer": True, "strict": True}


class Steps:
    def __init__(self, build=Mixed, **optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.model = build() if build else None
        self.optimizer_settings, self.losses = optimizer, []

    def loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index, loader=0):
        self.log("held_out", self.loss(batch))

    def test_step(self, batch):
        self.log("held_out", self.loss(batch))

    def predict_step(self, batch):
        return self.model.features(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **{"lr": 1e-3, "eps": 1e-5} | self.optimizer_settings)


class Module(Steps, lightning.pytorch.LightningModule):
    pass


class LegacyModule(Steps, pytorch_lightning.LightningModule):
    pass


def loader(**settings):
    return DataLoader(TensorDataset(*images(16)), batch_size=4, **settings)


def trainer(*callbacks, package=lightning.pytorch, **settings):
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 2} | QUIET
    return package.Trainer(callbacks=list(callbacks), **defaults | settings)


def fit(module, *callbacks, ckpt_path=None, **settings):
    trainer(*callbacks, **settings).fit(module, loader(shuffle=True), loader(), ckpt_path=ckpt_path)
    return module
