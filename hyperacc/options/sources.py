"""Where an option's value came from, and the entries that keywords and files consist of."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from hyperacc.errors import ConfigError

#: How deeply a file may nest its sections and lists. Both parsers take quadratic time in the depth.
MAX_DEPTH = 32

Origin = enum.Enum("Origin", ["DEFAULT", "FILE", "VARIABLE", "KEYWORD"])


class Source(str):
    """Its text is for people: "HA_USE_GC", "a.yaml, line 2", "all (keyword)". Code reads the attributes."""

    origin: Origin
    #: The value was inherited from a master switch.
    inherited: bool
    #: The value was given for a whole group of features, by `perception`.
    grouped: bool = False

    def __new__(cls, text: str, origin: Origin = Origin.FILE, *, inherited: bool = False) -> Source:
        source = super().__new__(cls, text)
        source.origin, source.inherited = origin, inherited
        return source

    def through(self, switch: str, *, grouped: bool = False) -> Source:
        """The source of a feature that has its value from this switch."""
        text = self if self.origin is Origin.VARIABLE else f"{switch} ({self})"
        source = Source(text, self.origin, inherited=not grouped)
        source.grouped = grouped
        return source


DEFAULT = Source("default", Origin.DEFAULT)
KEYWORD = Source("keyword", Origin.KEYWORD)


@dataclass(frozen=True)
class Entry:
    key: str
    #: A scalar, a list, or a dict of entries.
    value: Any
    source: Source
    #: From a section that another program reads too, where keys that we do not know are no error.
    shared: bool = False


def plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def add_entry(entries: dict[str, Entry], key: str, value: object, source: Source) -> None:
    name = plain_key(key)
    if name in entries:
        raise ConfigError(f"{source}: {key!r} is already set at {entries[name].source}.")
    if isinstance(value, str) and "\ufffd" in value:
        raise ConfigError(f"{source}: the value of {key!r} is not UTF-8. Save the file as UTF-8 text.")
    entries[name] = Entry(name, value, source)
