"""Reads flight recorder dumps, ours and those of NCCL, RCCL and HCCL, as plain data."""

import collections
import math
import pickle
import re
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hyperacc.errors import ConfigError, summary

_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib/python3|^<frozen|/torch(_npu)?/"
    r"|/hyperacc/(diagnostics/|callbacks/|passes/|ops/|runtime/)"
)
_FRAMEWORK = re.compile(r"/(torch(_npu)?|hyperacc)/|^<frozen")


@dataclass(frozen=True)
class Call:
    operation: str
    #: Such as "Float[4, 8]".
    inputs: str
    site: str
    state: str


@dataclass
class Dump:
    #: By (group name, library), and then by sequence number.
    calls: dict[tuple[str, str], dict[int, Call]] = field(default_factory=dict)
    members: dict[str, set[int]] = field(default_factory=dict)
    #: The ring has dropped its oldest entries.
    wrapped: bool = False
    # Only in hyperacc's own dumps:
    world_size: int = 0
    reason: str = ""
    site: str = ""
    time: float = math.inf
    started: float = 0.0


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it is not plain data, but refers to {module}.{name}")


def _text(value: Any) -> str:
    return value[:300] if isinstance(value, str) else reprlib.repr(value)


def _site(frames: Any) -> str:
    """The innermost frame of the user's own code, or else of anything but torch."""
    for skipped in (_LIBRARY, _FRAMEWORK):
        for frame in frames or ():
            if not skipped.search(name := _text(frame["filename"])):
                return f"{name}:{_text(frame['line'])} in {_text(frame['name'])}"
    return ""


def _inputs(entry: dict[str, Any]) -> str:
    sizes, dtypes = entry.get("input_sizes") or [], entry.get("input_dtypes") or []
    shapes = [f"[{', '.join(map(_text, size[:16]))}]" for size in sizes[:64]]
    return ", ".join(_text(dtypes[i] if i < len(dtypes) else "") + shape for i, shape in enumerate(shapes))


def _parse(record: Any) -> Dump:
    dump = Dump()
    for name, group in record.get("pg_config", {}).items():
        listed = group["ranks"] if isinstance(group["ranks"], str) else ""
        dump.members[_text(name)] = set(map(int, re.findall(r"\d+", listed)))
    entries = record["entries"] if "pg_config" not in record else record.get("entries", [])
    dump.wrapped = bool(entries) and entries[0].get("record_id", 0) > 0
    for entry in (entry for entry in entries if not entry.get("is_p2p")):
        library, _, operation = _text(entry.get("profiling_name", "")).rpartition(":")
        frames = entry.get("frames")
        # HCCL leaves the name empty. The innermost frame is then the collective's own function.
        operation = operation or (_text(frames[0]["name"]) if frames else "collective")
        call = Call(operation, _inputs(entry), _site(frames), _text(entry.get("state", "")))
        group = _text(entry["process_group"][0]), "gloo" if library == "gloo" else "device"
        dump.calls.setdefault(group, {})[int(entry["collective_seq_id"])] = call
    if ours := record.get("hyperacc"):
        dump.world_size = min(int(ours["world_size"]), 1 << 20)
        dump.reason = f"{_text(ours['reason'])}, in step {int(ours['step'])}"
        dump.site = _site(next(iter(ours["stacks"].values()), None))
        dump.time, dump.started = float(ours["time"]), float(ours["started"])
    return dump


def _files(folder: Path, prefix: str | None) -> dict[int, Path]:
    by_prefix: dict[str, dict[int, Path]] = collections.defaultdict(dict)
    pattern = re.compile(rf"({re.escape(prefix) if prefix else '.*?'})([0-9]{{1,7}})")
    for path in folder.iterdir():
        if (match := pattern.fullmatch(path.name)) and path.is_file():
            by_prefix[match[1]][int(match[2])] = path
    likely = [name for name in by_prefix if name.endswith("rank_")] or list(by_prefix)
    if len(likely) > 1:
        raise ConfigError(f"{folder} has files of several prefixes: {sorted(likely)}. Choose with --prefix.")
    return by_prefix[likely[0]] if likely else {}


def read(folder: Path, prefix: str | None = None) -> tuple[dict[int, Dump], dict[int, str]]:
    """Each rank's dump, and for each file that cannot be used, what is wrong with it."""
    try:
        files = _files(folder / "comm_traces" if (folder / "comm_traces").is_dir() else folder, prefix)
    except OSError as error:
        raise ConfigError(f"{folder}: cannot read the folder: {error.strerror}.") from None
    if not files:
        raise ConfigError(f"{folder} holds no dumps, which have names such as {prefix or 'rank_'}0.")
    dumps, unusable = {}, {}
    for rank, path in sorted(files.items()):
        try:
            with path.open("rb") as file:
                dumps[rank] = _parse(_PlainData(file).load())
        except Exception as error:  # damaged pickles raise nearly anything
            unusable[rank] = f"{path.name} is truncated or is not a dump ({summary(error)})"
    # A rank that was killed wrote nothing, so its file may be left from a run that ended before this began.
    latest = max((dump.started for dump in dumps.values()), default=0.0)
    for rank in [rank for rank, dump in dumps.items() if dump.time < latest]:
        del dumps[rank]
        unusable[rank] = f"{files[rank].name} is from an earlier run"
    return dumps, unusable
