"""The sections `comm`, `profiling` and `job`, whose keys are torchtitan's and torchtitan-npu's."""

from collections.abc import Mapping
from typing import Any

from hyperacc.errors import ConfigError
from hyperacc.options.kinds import BOOLEAN, FILE_NAME, PATH, RANKS, TEXT, Setting, choice, integer

SECTIONS = ("comm", "profiling", "job")
_SECONDS = integer(1, 2**31 // 1000)

SECTION_SETTINGS = (
    Setting(
        "job.dump_folder", PATH, "./outputs", "The parent folder of the traces, dumps and snapshots below."
    ),
    Setting(
        "comm.preset",
        choice("training", "inference", "inference_split", "rl"),
        "training",
        "The kind of job for which the feature `collectives` chooses its settings.",
    ),
    Setting(
        "comm.init_timeout_seconds", _SECONDS, None, "The default process group's timeout during start-up."
    ),
    Setting(
        "comm.train_timeout_seconds",
        _SECONDS,
        None,
        "The timeout of collectives after the first step. A rank that finishes no step for this long writes "
        "a flight recorder dump.",
    ),
    Setting(
        "comm.trace_buf_size",
        integer(0, 2**31 - 1),
        None,
        "How many recent collectives the flight recorder keeps. 0: no dumps. Unset: 20000 if "
        "`train_timeout_seconds` is set, and otherwise 0.",
    ),
    Setting("comm.save_traces_folder", PATH, "comm_traces", "Where the flight recorder's dumps go."),
    Setting(
        "comm.save_traces_file_prefix",
        FILE_NAME,
        "rank_",
        "The start of a dump's file name, which the rank follows.",
    ),
    Setting(
        "comm.mode", TEXT, "default", "Has no effect. It is accepted because torchtitan's files have it."
    ),
    Setting("profiling.enable_profiling", BOOLEAN, False, "Record traces with `torch.profiler`."),
    Setting("profiling.save_traces_folder", PATH, "profile_traces", "Where the traces go."),
    Setting("profiling.profile_freq", integer(1), 10, "Steps between traces, and between memory snapshots."),
    Setting(
        "profiling.profiler_warmup", integer(0), 3, "The profiler's warm-up steps before each periodic trace."
    ),
    Setting("profiling.profiler_active", integer(1), 1, "Steps in each trace."),
    Setting(
        "profiling.profile_step_start",
        integer(0),
        0,
        "Record a single trace that starts at this step, counted from 1. 0: record one every `profile_freq` "
        "steps.",
    ),
    Setting(
        "profiling.profile_step_end",
        integer(0),
        0,
        "The first step that the single trace leaves out. 0: `profile_step_start` plus `profiler_active`.",
    ),
    Setting("profiling.profile_ranks", RANKS, [-1], "The ranks that record traces."),
    Setting("profiling.profile_record_shapes", BOOLEAN, True, "Record the shapes of inputs."),
    Setting("profiling.profile_with_memory", BOOLEAN, False, "Record allocations in the trace."),
    Setting("profiling.profile_with_stack", BOOLEAN, False, "Record Python stacks in the trace."),
    Setting("profiling.enable_online_parse", BOOLEAN, True, "Ascend: parse each trace during the run."),
    Setting(
        "profiling.enable_memory_snapshot",
        BOOLEAN,
        False,
        "Write a memory snapshot every `profile_freq` steps, and on out-of-memory.",
    ),
    Setting("profiling.save_memory_snapshot_folder", PATH, "memory_snapshot", "Where the snapshots go."),
    Setting(
        "profiling.memory_max_entries",
        integer(1),
        100_000,
        "The most allocations and frees that a snapshot records.",
    ),
    Setting(
        "profiling.memory_snapshots_kept", integer(1), 5, "How many of its latest snapshots each rank keeps."
    ),
)


def recorder_entries(values: Mapping[str, Any]) -> int:
    """The size of the flight recorder's ring, or 0 when no dumps are asked for."""
    if values["comm.trace_buf_size"] is not None:
        return values["comm.trace_buf_size"]
    return 20_000 if values["comm.train_timeout_seconds"] else 0


def check_window(values: Mapping[str, Any], sources: Mapping[str, str]) -> None:
    """Refuse a profile that could never be recorded."""

    def shown(key: str) -> str:
        return f"{key} = {values[f'profiling.{key}']} ({sources[f'profiling.{key}']})"

    if not values["profiling.enable_profiling"]:
        return
    start, end = values["profiling.profile_step_start"], values["profiling.profile_step_end"]
    if end and not start:
        raise ConfigError(f"profiling: {shown('profile_step_end')} needs a profile_step_start of 1 or more.")
    if end and end <= start:
        raise ConfigError(
            f"profiling: {shown('profile_step_end')} must be above {shown('profile_step_start')}, "
            "because the end step is not recorded."
        )
    cycle = values["profiling.profiler_warmup"] + values["profiling.profiler_active"]
    if not start and values["profiling.profile_freq"] < cycle:
        raise ConfigError(
            f"profiling: {shown('profile_freq')} must be at least {shown('profiler_warmup')} "
            f"plus {shown('profiler_active')}."
        )
