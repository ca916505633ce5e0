"""torch_npu as far as hyperacc calls it, with the signatures and the side effects of its published source."""

import enum
import multiprocessing
from pathlib import Path
from types import SimpleNamespace

import torch

Action = torch.profiler.ProfilerAction
Activity = enum.Enum("ProfilerActivity", "CPU NPU")


class Options:
    """As with pybind11, reading `hccl_config` gives a copy."""

    __slots__ = ("_config",)
    hccl_config = property(
        lambda self: dict(getattr(self, "_config", {})), lambda self, value: setattr(self, "_config", value)
    )


def build(soc):
    state = SimpleNamespace(device=0, history=None, observers=[], recorded=[], target=None, empty=False)

    def schedule(wait, active, warmup=0, repeat=0, skip_first=0):
        assert min(wait, warmup, repeat, skip_first) >= 0 and active > 0
        times = {"wait": wait, "warmup": warmup, "active": active}
        return torch.profiler.schedule(**times, repeat=repeat, skip_first=skip_first)

    def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
        assert type(dir_name) is str and type(analyse_flag) is bool
        state.target = Path(dir_name, f"{worker_name}_1_2_ascend_pt")

        def handler(profile):
            if analyse_flag:
                multiprocessing.set_start_method("fork", force=True)
                write("ASCEND_PROFILER_OUTPUT/trace_view.json")

        return handler

    def write(name):
        if not state.empty:
            (state.target / name).parent.mkdir(parents=True, exist_ok=True)
            (state.target / name).write_text("[{}]")

    def experimental_config(profiler_level="Level0", aic_metrics="PipeUtilization"):
        return profiler_level, aic_metrics

    class Profile:
        __slots__ = ("_device", "_ready", "current_action", "schedule", "step_num")

        def __init__(
            self, *, activities, schedule, on_trace_ready, record_shapes, profile_memory, with_stack, **rest
        ):
            assert set(activities) == set(Activity)
            assert rest == {"experimental_config": ("Level1", "ArithmeticUtilization")}
            self.schedule, self._ready = schedule, on_trace_ready
            self.step_num, self.current_action = 0, schedule(0)

        def start(self):
            self._device = state.device

        def step(self):
            if self.current_action in (Action.RECORD, Action.RECORD_AND_SAVE):
                state.recorded.append((self._device, self.step_num))
            if self.current_action is Action.RECORD_AND_SAVE:
                write("PROF_1_2_a/device_0/data")
                self._ready(self)
            self.step_num += 1
            self.current_action = self.schedule(self.step_num)

        def stop(self):
            assert self.current_action is Action.NONE

    def record_memory_history(enabled="all", context="all", stacks="all", max_entries=2**63, device=None):
        assert enabled in (None, "state", "all") and stacks in ("python", "all")
        state.history = enabled and max_entries

    npu = SimpleNamespace(
        device_count=lambda: 8,
        get_device_name=lambda device_name=None: soc,
        current_device=lambda: state.device,
        set_device=lambda device: setattr(state, "device", device),
        memory=SimpleNamespace(
            _record_memory_history=record_memory_history,
            _snapshot=lambda: {"segments": [], "device_traces": [[state.history]]},
        ),
    )
    profiler = SimpleNamespace(
        profile=Profile,
        schedule=schedule,
        tensorboard_trace_handler=tensorboard_trace_handler,
        ProfilerActivity=Activity,
        ProfilerLevel=SimpleNamespace(Level1="Level1"),
        AiCMetrics=SimpleNamespace(ArithmeticUtilization="ArithmeticUtilization"),
        _ExperimentalConfig=experimental_config,
    )
    extension = SimpleNamespace(
        _npu_attach_out_of_memory_observer=state.observers.append,
        _distributed_c10d=SimpleNamespace(ProcessGroupHCCL=SimpleNamespace(Options=Options)),
    )
    return SimpleNamespace(npu=npu, profiler=profiler, _C=extension, state=state)
