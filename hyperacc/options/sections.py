"""The sections `comm`, `profiling` and `job`, whose keys are torchtitan's and torchtitan-npu's."""

from collections.abc import Mapping
from typing import Any

from hyperacc.errors import ConfigError
from hyperacc.options.kinds import BOOLEAN, FILE_NAME, PATH, RANKS, TEXT, Setting, choice, integer

SECTIONS = ("comm", "profiling", "job")
_SECONDS = integer(1, 2**31 // 1000)

SECTION_SETTINGS = (
    Setting("job.dump_folder", PATH, "./outputs", "The other folders are relative to this one."),
    Setting(
        "comm.preset",
        choice("training", "inference", "inference_split", "rl"),
        "training",
        "The scenario whose settings `collectives` applies.",
    ),
    Setting(
        "comm.init_timeout_seconds", _SECONDS, None, "Timeout of the default process group at its start."
    ),
    Setting(
        "comm.train_timeout_seconds",
        _SECONDS,
        None,
        "Timeout of collectives after the first step. A rank that ends no step for this long writes a dump.",
    ),
    Setting(
        "comm.trace_buf_size",
        integer(0, 2**31 - 1),
        None,
        "Collectives that the flight recorder keeps. 0: no dumps. Unset: 20000 if `train_timeout_seconds` "
        "is set, and otherwise 0.",
    ),
    Setting("comm.save_traces_folder", PATH, "comm_traces", "Where the flight recorder's dumps go."),
    Setting("comm.save_traces_file_prefix", FILE_NAME, "rank_", "A dump's name, before the rank."),
    Setting("comm.mode", TEXT, "default", "torchtitan's own. Accepted, and without effect here."),
    Setting("profiling.enable_profiling", BOOLEAN, False, "Record profiler traces."),
    Setting("profiling.save_traces_folder", PATH, "profile_traces", "Where the traces go."),
    Setting("profiling.profile_freq", integer(1), 10, "Steps between traces, and between memory snapshots."),
    Setting("profiling.profiler_warmup", integer(0), 3, "Unrecorded steps before each periodic trace."),
    Setting("profiling.profiler_active", integer(1), 1, "Steps in each trace."),
    Setting(
        "profiling.profile_step_start",
        integer(0),
        0,
        "The first step of a single trace, counted from 1. 0: trace periodically.",
    ),
    Setting(
        "profiling.profile_step_end",
        integer(0),
        0,
        "The first step after that trace. 0: `profile_step_start` plus `profiler_active`.",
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
    Setting("profiling.memory_max_entries", integer(1), 100_000, "Allocations and frees in a snapshot."),
    Setting("profiling.memory_snapshots_kept", integer(1), 5, "Each rank keeps this many, the latest ones."),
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
