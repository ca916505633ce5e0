"""Splits one of Accelerate's config files into our part and Accelerate's, and joins the two again."""

from __future__ import annotations

import atexit
import contextlib
import io
import json
import os
import shutil
import tempfile
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node

from hyperacc.errors import ConfigError
from hyperacc.options import files, yaml11
from hyperacc.options.sections import SECTIONS
from hyperacc.options.sources import plain_key

_OUR_KEYS = {files.SECTION, *SECTIONS}


class SharedFile:
    """Our part is the `hyperacc` section, with `comm`, `profiling` and `job` if they stand beside it."""

    def __init__(self, path: str) -> None:
        """Raises ConfigError if the file cannot be read or parsed. It does not check our options."""
        self.path, self.text = path, files.read_text(path)
        self.root = yaml11.compose(path, self.text)
        self.names = [_name(key) for key, _ in self.root.value]
        self.has_section = files.SECTION in self.names
        self.is_only_ours = bool(self.names) and _OUR_KEYS.issuperset(self.names)

    @classmethod
    def if_has_section(cls, path: str) -> SharedFile | None:
        """None for a file that is none of our business, even if it is missing or broken."""
        try:
            if files.SECTION not in files.read_text(path).lower():
                return None
        except ConfigError:
            return None
        return file if (file := cls(path)).has_section else None

    def copy_for_accelerate(self) -> str:
        """Writes Accelerate's part to a file that lasts until this process ends, and returns its path."""
        if (document := self._as_json()) is not None:
            theirs = {plain_key(k): v for k, v in document.items() if plain_key(k) not in _OUR_KEYS}
            suffix, text = ".json", json.dumps(theirs)
        else:
            pairs = [(key, value) for key, value in self.root.value if _name(key) not in _OUR_KEYS]
            for key, _ in pairs:
                key.value = _name(key) or key.value
            suffix, text = ".yaml", _serialize(pairs)
        folder = tempfile.mkdtemp(prefix="hyperacc-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        copy = os.path.join(folder, os.path.splitext(os.path.basename(self.path))[0] + suffix)
        with open(copy, "w", encoding="utf-8") as file:
            file.write(text)
        return copy

    def joined_with(self, theirs: str) -> str:
        """The text that Accelerate has written to replace this file, followed by our part."""
        if (document := self._as_json()) is not None:
            ours = {key: value for key, value in document.items() if plain_key(key) in _OUR_KEYS}
            return json.dumps(json.loads(theirs) | ours, indent=2) + "\n"
        if not self.path.endswith(".json") and (lines := self._our_lines()):
            return theirs + lines
        pairs = [(key, value) for key, value in self.root.value if _name(key) in _OUR_KEYS]
        return _serialize(yaml11.compose(self.path, theirs).value + pairs)

    def _as_json(self) -> dict[str, Any] | None:
        """Accelerate reads a `.json` file as JSON, where `1e-3` is a number. In YAML 1.1 it is text."""
        with contextlib.suppress(ValueError):
            return json.loads(self.text) if self.path.endswith(".json") else None
        return None

    def _our_lines(self) -> str | None:
        """Our part as it was typed, with its comments. None if those lines cannot stand alone."""
        if self.root.flow_style or any(key.start_mark.column for key, _ in self.root.value):
            return None
        lines = self.text.splitlines(keepends=True)
        starts = []
        for key, _ in self.root.value:
            start = key.start_mark.line
            while start and lines[start - 1].startswith("#"):  # comments above a key belong to it
                start -= 1
            starts.append(start)
        spans = zip(self.names, starts, [*starts[1:], self.root.end_mark.line], strict=True)
        ours = "".join("".join(lines[start:end]) for name, start, end in spans if name in _OUR_KEYS)
        try:
            yaml11.compose(self.path, ours)
        except ConfigError:  # an alias refers to Accelerate's part
            return None
        return ours


def _name(key: Node) -> str:
    return plain_key(key.value) if isinstance(key.value, str) else ""


def _serialize(pairs: list[tuple[Node, Node]]) -> str:
    yaml11.Yaml().serialize(MappingNode(yaml11.MAPPING_TAG, pairs, flow_style=False), text := io.StringIO())
    return text.getvalue()
