"""One optimisation per file, and the order in which they apply."""

from __future__ import annotations

import functools
import pkgutil

from hyperacc.passes.base import Declined, Job, Pass, Phase, host_only

__all__ = ["Declined", "Job", "Pass", "Phase", "host_only", "passes_of"]

# By name, because the process passes must load without torch.
_ORDER = {
    Phase.PROCESS: (
        "numabind:NumaBind",
        "collector:Collector",
        "thp:HugePages",
        "malloc:KeepMapped",
        "collectives:Collectives",
        "perception:Voxel",
        "perception:DeformAttn",
        "perception:DeformAgg",
        "perception:FocalLoss",
        "perception:Rasterizer",
    ),
    Phase.MODEL: (
        "fuse:RMSNorm",
        "fuse:Rope",
        "fuse:GatedMlp",
        "fuse:FastGelu",
        "fuse:Dropout",
        "fuse:DeformAttn",
        "fuse:FocalLoss",
        "model.routes:Matmul",
        "model.routes:Conv",
        "model.routes:Attention",
        "model.routes:Bernoulli",
        "fuse:CrossEntropy",
        "fuse:LinearCrossEntropy",
        "model.routes:BatchNorm",
        "syncbn:SyncBatchNorm",
        "model.channels_last:ChannelsLast",
        "compiling:Compile",
    ),
    Phase.OPTIMIZER: ("optimizer:FusedStep",),
    Phase.LOADER: ("loader:Loader",),
}


@functools.cache
def passes_of(phase: Phase) -> tuple[type[Pass], ...]:
    return tuple(pkgutil.resolve_name(f"{__name__}.{name}") for name in _ORDER[phase])
