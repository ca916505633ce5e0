"""Reads a YAML or TOML config file into entries that remember their line."""

import json
import os
import re

from hyperacc.errors import ConfigError
from hyperacc.options import toml
from hyperacc.options.kinds import integer
from hyperacc.options.sections import SECTIONS
from hyperacc.options.sources import Entry
from hyperacc.options.table import OPTIONS

SECTION = "hyperacc"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 20


def is_toml(path: str) -> bool:
    return path.lower().endswith(".toml")


def read_options(path: str | os.PathLike[str]) -> list[Entry]:
    """The file's hyperacc options, weakest first.

    They are its top level, unless it has a `hyperacc` section or is a torchtitan job. Then they are that
    section and the sections that we share with torchtitan.
    """
    top = read_entries(os.fspath(path))
    if SECTION not in top and not _is_torchtitan_job(top):
        return _of_known_version(top)
    shared = [
        Entry(f"{name}.{entry.key}", entry.value, entry.source, shared=True)
        for name in SECTIONS
        if name in top and isinstance(top[name].value, dict)
        for entry in top[name].value.values()
    ]
    section = top.get(SECTION)
    if section is None or section.value is None:
        return shared
    if not isinstance(section.value, dict):
        raise ConfigError(f"{section.source}: `{SECTION}` must be a section of `name: value` options.")
    return shared + _of_known_version(section.value)


def read_entries(path: str) -> dict[str, Entry]:
    """The file's top level, whoever its keys are meant for."""
    text = read_text(path)
    try:
        if is_toml(path):
            return toml.read(path, text)
        from hyperacc.options import yaml11  # slow to import, and TOML does without it

        return yaml11.entries_of(path, yaml11.compose(path, text))
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply to be a config file.") from None


def _is_torchtitan_job(top: dict[str, Entry]) -> bool:
    # `job` is a section of ours too. A job file has nothing but sections at its top level.
    ours = any(key in OPTIONS and not isinstance(entry.value, dict) for key, entry in top.items())
    job = top["job"].value if "job" in top else None
    only_our_key = isinstance(job, dict) and [*job] == ["dump_folder"]
    return "training" in top or ("job" in top and not (ours and only_our_key))


def _of_known_version(entries: dict[str, Entry]) -> list[Entry]:
    entry = entries.get("version")
    if entry and entry.value is not None:
        try:
            version = integer(1).parse(entry.value)
        except ValueError:
            raise ConfigError(f"{entry.source}: version must be a whole number from 1.") from None
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"{entry.source}: this file has version {version}, so it was written by a newer hyperacc. "
                f"This one reads version {FORMAT_VERSION}. Upgrade hyperacc, or write the file anew."
            )
    return [entry for key, entry in entries.items() if key != "version"]


def read_text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than 1 MB, which no config file is.")
    # A comment saved in a legacy encoding is harmless. `add_entry` refuses such bytes in a value.
    text = tidy(data.decode(json.detect_encoding(data), errors="replace"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path}, line {line}: holds a NUL byte. Save the file as UTF-8 text.")
    return text


def tidy(text: str) -> str:
    """The same lines, without the invisible characters that editors leave and parsers reject."""
    text = re.sub(r"\r\n?", "\n", text)
    # Text pasted from a web page has no-break spaces where the syntax needs plain ones.
    gaps = r"(?:^|(?<=[:=]))[ \xa0]+|\xa0(?==)"
    text = re.sub(gaps, lambda gap: " " * len(gap[0]), text, flags=re.M) if "\xa0" in text else text
    return "".join(line.rstrip() + "\n" for line in text.replace("\ufeff", "").rstrip("\x1a\n").split("\n"))
