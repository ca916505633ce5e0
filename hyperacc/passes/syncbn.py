"""`syncbn`: torch's SyncBatchNorm layers through our kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from hyperacc import compat
from hyperacc.hardware.devices import has_triton
from hyperacc.ops.batchnorm import targets
from hyperacc.ops.operator import REFERENCE
from hyperacc.ops.replacement import Site
from hyperacc.passes.fuse import Fuse
from hyperacc.patching import Shared
from hyperacc.runtime import interception

_NO_KERNEL = "there is no kernel for this device"


def _refuse_only_stock_layers(refuse: Callable[..., None], ddp: Any, model: nn.Module) -> None:
    layers = [m for m in model.modules() if isinstance(m, nn.SyncBatchNorm)]
    if not all(interception.is_intercepted(layer, SyncBatchNorm.name) for layer in layers):
        refuse(ddp, model)


_ddp_on_cpu = Shared(lambda edits: compat.wrap_sync_batchnorm_check(edits.wrap, _refuse_only_stock_layers))


class SyncBatchNorm(Fuse):
    name = "syncbn"
    sought = "torch.nn.SyncBatchNorm"

    def sites(self, model: nn.Module) -> Iterable[Site]:
        return targets.find_synchronized(model, self._count_reference)

    def _count_reference(self) -> None:
        self.outcome.calls += 1
        self.outcome.backend = self.outcome.backend or REFERENCE

    def declines(self, target: nn.Module) -> str | None:
        served = self.job.device == "cpu" or (self.job.device == "cuda" and has_triton())
        return None if served or not any(map(targets.is_torchs, target.modules())) else _NO_KERNEL

    def apply(self, target: nn.Module) -> None:
        if others := targets.other_variants(target):
            self.outcome.note(f"left alone, because they compute in their own way: {', '.join(others)}")
        super().apply(target)
        _ddp_on_cpu.acquire(self.edits)
