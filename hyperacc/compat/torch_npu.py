"""torch_npu's private names."""

from __future__ import annotations

import sys
from typing import Any


def hccl_group_options() -> Any:
    return sys.modules["torch_npu"]._C._distributed_c10d.ProcessGroupHCCL.Options()


def npu_utilisation_metrics(profiler: Any) -> Any:
    level, metrics = profiler.ProfilerLevel.Level1, profiler.AiCMetrics.ArithmeticUtilization
    return profiler._ExperimentalConfig(profiler_level=level, aic_metrics=metrics)
