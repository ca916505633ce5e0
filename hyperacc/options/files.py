"""Reads a YAML or TOML config file into entries that remember their line."""

from __future__ import annotations

import codecs
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

import yaml

from hyperacc.errors import ConfigError
from hyperacc.options.kinds import integer
from hyperacc.options.sections import SECTIONS
from hyperacc.options.table import OPTIONS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SECTION = "hyperacc"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
MAX_NODES = 100_000
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Entry:
    key: str
    #: A scalar, a list, or a dict of entries.
    value: Any
    #: "file, line N"
    place: str
    #: From a section that another program reads too, where keys that we do not know are no error.
    shared: bool = False


def plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def is_toml(path: str) -> bool:
    return path.lower().endswith(".toml")


def read_options(path: str | os.PathLike[str]) -> list[Entry]:
    """The file's hyperacc options, weakest first.

    They are its top level, unless it has a `hyperacc` section or is a torchtitan job. Then they are that
    section and the sections that we share with torchtitan.
    """
    path = os.fspath(path)
    text = read_text(path)
    try:
        top = _read_toml(path, text) if is_toml(path) else _read_yaml(path, text)
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply to be a config file.") from None
    if SECTION not in top and not _is_torchtitan_job(top):
        return _of_known_version(top)
    shared = [
        Entry(f"{name}.{entry.key}", entry.value, entry.place, shared=True)
        for name in SECTIONS
        if name in top and isinstance(top[name].value, dict)
        for entry in top[name].value.values()
    ]
    section = top.get(SECTION)
    if section is None or section.value is None:
        return shared
    if not isinstance(section.value, dict):
        raise ConfigError(f"{section.place}: `{SECTION}` must be a section of `name: value` options.")
    return shared + _of_known_version(section.value)


def _is_torchtitan_job(top: dict[str, Entry]) -> bool:
    # `job` is a section of ours too. A job file has nothing but sections at its top level.
    ours = any(key in OPTIONS and not isinstance(entry.value, dict) for key, entry in top.items())
    only_our_key = (
        "job" in top and isinstance(top["job"].value, dict) and [*top["job"].value] == ["dump_folder"]
    )
    return "training" in top or ("job" in top and not (ours and only_our_key))


def _of_known_version(entries: dict[str, Entry]) -> list[Entry]:
    entry = entries.get("version")
    if entry and entry.value is not None:
        try:
            version = integer(1).parse(entry.value)
        except ValueError:
            raise ConfigError(f"{entry.place}: version must be a whole number from 1.") from None
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"{entry.place}: this file has version {version}, so it was written by a newer hyperacc. "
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
    encoding = next((name for mark, name in _BOMS if data.startswith(mark)), "utf-8-sig")
    # A comment saved in a legacy encoding is harmless. `_add` refuses such bytes in a value.
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, errors="replace"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path}, line {line}: holds a NUL byte. Save the file as UTF-8 text.")
    # Text pasted from a web page has no-break spaces where the syntax needs plain ones.
    gaps = r"(?:^|(?<=[:=]))[ \xa0]+|\xa0(?==)"
    text = re.sub(gaps, lambda gap: " " * len(gap[0]), text, flags=re.M) if "\xa0" in text else text
    return "".join(line.rstrip() + "\n" for line in text.replace("\ufeff", "").rstrip("\x1a\n").split("\n"))


def compose_yaml(path: str, text: str) -> yaml.MappingNode | None:
    """Parse without constructing objects or expanding aliases. None for a file without content."""
    try:
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: {error.reason}.") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply to be a config file.") from None
    if not documents:
        return None
    if len(documents) > 1:
        raise ConfigError(f"{_place(path, documents[1])}: a second YAML document starts here.")
    if not isinstance(documents[0], yaml.MappingNode):
        raise ConfigError(f"{_place(path, documents[0])}: expected `name: value` lines.")
    _expanded_size(path, documents[0], {})
    return documents[0]


def _place(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _expanded_size(path: str, node: yaml.Node, sizes: dict[int, int]) -> int:
    if id(node) not in sizes:
        sizes[id(node)] = MAX_NODES  # what an alias to the node from inside itself will see
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        sizes[id(node)] = 1 + sum(_expanded_size(path, child, sizes) for child in children)
    if sizes[id(node)] >= MAX_NODES:
        raise ConfigError(f"{_place(path, node)}: its aliases expand to more than {MAX_NODES:,} values.")
    return sizes[id(node)]


def _add(entries: dict[str, Entry], key: str, value: Any, place: str) -> None:
    name = plain_key(key)
    if name in entries:
        raise ConfigError(f"{place}: {key!r} is already set at {entries[name].place}.")
    if isinstance(value, str) and "\ufffd" in value:
        raise ConfigError(f"{place}: the value of {key!r} is not UTF-8. Save the file as UTF-8 text.")
    entries[name] = Entry(name, value, place)


def _read_yaml(path: str, text: str) -> dict[str, Entry]:
    def convert(node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [convert(child) for child in node.value]
        if isinstance(node, yaml.ScalarNode):
            # Left as text, so that a value reads as it would in a variable (YAML makes 010 octal).
            return None if _is_null(node) else node.value
        entries: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for key, value in node.value:
            if not key.tag.endswith(":merge"):
                _add(entries, str(convert(key)), convert(value), _place(path, key))
                continue
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise ConfigError(f"{_place(path, key)}: `<<` can only merge a section.")
                merged = convert(source) | merged
        return merged | entries

    root = compose_yaml(path, text)
    return convert(root) if root else {}


def _read_toml(path: str, text: str) -> dict[str, Entry]:
    def convert(table: dict[str, Any], start: int) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for key, value in table.items():
            # tomllib keeps no positions, so find the key's first use after its table's header.
            pattern = re.compile(rf"""^[^#\n]*?(?<![\w-]){re.escape(key)}["']?[ \t]*[=.\]]""", re.M)
            found = pattern.search(text, start) if len(table) < 1000 else None
            position = found.start() if found else start
            line = text.count("\n", 0, position) + 1
            content = convert(value, position) if isinstance(value, dict) else value
            _add(entries, key, content, f"{path}, line {line}")
        return entries

    # TOML wants booleans in lower case, and people write True.
    text = re.sub(r"(?im)(?<==)[ \t]*(true|false)(?=[ \t]*(#.*)?$)", lambda word: word[0].lower(), text)
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = found[1] if found else text.count("\n")
        raise ConfigError(f"{path}, line {line}: {error}.") from None
    return convert(document, 0)
