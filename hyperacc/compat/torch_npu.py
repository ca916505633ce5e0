"""torch_npu's private names."""

from typing import Any

from hyperacc.compat import Private

_HCCL_OPTIONS = Private("torch_npu", "_C._distributed_c10d.ProcessGroupHCCL.Options")
_PROFILER_CONFIG = Private("torch_npu", "profiler._ExperimentalConfig")


def hccl_group_options() -> Any:
    return _HCCL_OPTIONS.require()()


def npu_utilisation_metrics(profiler: Any) -> Any:
    level, metrics = profiler.ProfilerLevel.Level1, profiler.AiCMetrics.ArithmeticUtilization
    return _PROFILER_CONFIG.require()(profiler_level=level, aic_metrics=metrics)
