"""What Lightning needs to train on the device."""

from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from .library import KIND


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        """The CPU's accelerator would refuse any other device."""


def trainer_settings(precision=None):
    """The keywords of `Trainer` that replace `accelerator`, `devices` and `precision`."""
    plugins = [MixedPrecision(precision, KIND)] if precision else []
    return {"strategy": SingleDeviceStrategy(f"{KIND}:0", accelerator=_Accelerator()), "plugins": plugins}
