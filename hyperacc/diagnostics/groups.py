"""What must be in place before a process group is made: the flight recorder's variables and the timeout."""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from hyperacc.hardware import hccl
from hyperacc.options import Options
from hyperacc.options.sections import recorder_entries
from hyperacc.passes.host.collectives import set_before_group
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported
from hyperacc.runtime.log import logger

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_FORMER_NAMES = {
    "TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_DUMP_TEMP_FILE": "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
}
#: The timeouts that a group has been given in time.
_timed: set[int | None] = set()


def _torch_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("torch"))[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _variables(entries: str, prefix: str) -> dict[str, str]:
    wanted = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "1", "TORCH_NCCL_ENABLE_MONITORING": "1", _ERROR_HANDLING: "3"}
    for (name, former), value in zip(_FORMER_NAMES.items(), (entries, prefix), strict=True):
        # Either spelling of the user's wins. A torch that knows both warns when both are set.
        if not (os.environ.get(name) or os.environ.get(former)):
            wanted |= {name: value} | ({former: value} if _torch_version() < (2, 9) else {})
    if hccl.is_present():
        handling = os.environ.get("HCCL_ASYNC_ERROR_HANDLING") or "1"
        wanted |= {
            "TORCH_HCCL_TRACE_BUFFER_SIZE": entries,
            "TORCH_HCCL_DEBUG_INFO_TEMP_FILE": prefix,
            "TORCH_HCCL_DUMP_ON_TIMEOUT": "1",
            "TORCH_HCCL_ENABLE_MONITORING": "1",
            "HCCL_ASYNC_ERROR_HANDLING": handling,
            "TORCH_HCCL_ASYNC_ERROR_HANDLING": handling,
        }
    return wanted


def set_recorder_variables(options: Options, folder: Path, edits: Edits) -> None:
    # torchrun sets 1 where the user has set nothing, and with 1 NCCL aborts before it has dumped.
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get(_ERROR_HANDLING) == "1":
        edits.set_variable(_ERROR_HANDLING, "3")
    prefix = str(folder / options["comm.save_traces_file_prefix"])
    late = set_before_group(_variables(str(recorder_entries(options.values)), prefix), edits)
    if late and ranks.current().rank == 0:
        logger.warning(
            "[flight recorder] Too late for the library's own dumps and for trace_buf_size, because the "
            "process group exists. hyperacc still dumps what torch records by default. Create its callback "
            "or plugin before the group, or start the job with `hyperacc run`."
        )


def explain_hccl_timeout() -> None:
    given = os.environ.get(hccl.EXEC, "")
    default = 1091 if os.environ.get(hccl.MODE) == "AIV" else 1836
    seconds = int(given) if given.isdecimal() else default
    logger.info(
        "[flight recorder] HCCL dumps by itself %s: 60 s before %s (%s), and at least after 60 s. Lower "
        "that variable to dump sooner. Its monitor may then end the process.",
        f"when a collective has waited for {max(60, seconds - 60)} s" if seconds else "late or never",
        hccl.EXEC,
        seconds if given else f"{default} by default",
    )


def watch_creation(options: Options, created: Callable[[], None], edits: Edits) -> None:
    """Give the default group its timeout, and call `created` once it exists."""
    seconds = options["comm.init_timeout_seconds"]

    def init_process_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if seconds and len(args) > 2:
            args = (*args[:2], timedelta(seconds=seconds), *args[3:])
        elif seconds:
            kwargs["timeout"] = timedelta(seconds=seconds)
        result = original(*args, **kwargs)
        _timed.add(seconds)
        created()
        return result

    def hook(torch: Any) -> None:
        if torch.distributed.is_available():
            edits.wrap(torch.distributed, "init_process_group", init_process_group)

    if not ranks.has_group():
        edits.on_undo(when_imported("torch", hook))
    elif seconds and seconds not in _timed and ranks.current().rank == 0:
        logger.warning("Too late for comm.init_timeout_seconds, because the process group exists.")
