"""Writes the plan into a YAML file's `hyperacc:` section, and leaves every other line as it is."""

from __future__ import annotations

import codecs
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import Any

import yaml

from hyperacc.errors import ConfigError
from hyperacc.options import files, resolve
from hyperacc.options.kinds import AUTO, OFF
from hyperacc.options.table import OPTIONS
from hyperacc.tools.tune import plans, saving, summary
from hyperacc.tools.tune.findings import KEPT, NO_EFFECT, SUGGESTED, Findings
from hyperacc.tools.tune.plans import Plan

#: Starts each comment of ours, so that the next run replaces it and no other.
MARK = "# tune:"
_VERSION = {"version": 1}
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_COMMENT = re.compile(r"(?<=\s)#.*")
_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")


def check(path: str) -> None:
    """Raise now whatever would keep `write` from working after the trials."""
    if files.is_toml(path) or path.lower().endswith(".json"):
        raise ConfigError(f"{path}: tune writes YAML. Give --out a name that ends in .yaml.")
    saving.check_writable(path)
    _merged(path, plans.options_of({plans.LOADER: AUTO, plans.WORKERS: 1}), {}, ["a trial edit"])


def holds_options(path: str) -> bool:
    """False for a file that is missing, or has only another tool's keys."""
    return os.path.isfile(path) and bool(_Editor(path, files.read_text(path), []).options())


def write(path: str, findings: Findings) -> None:
    remarks = {"all": "whatever is not named here is off"} | dict.fromkeys(
        plans.WAYS_IN, "only attaches to it"
    )
    header = [shlex.join(findings.command), summary.headline(findings)]
    for row in findings.rows:
        figure = f", {row.speedup}" if row.speedup else ""
        if row.verdict == KEPT and len(row.change.keys() & OPTIONS.keys() - {plans.WORKERS, plans.MODE}) == 1:
            remarks[next(iter(row.change))] = ", ".join(filter(None, [str(row.speedup or ""), row.note]))
        elif row.verdict not in (KEPT, NO_EFFECT):
            how = f": add `{row.name}: on`" * (row.verdict == SUGGESTED)
            header.append(f"{row.name}: {row.verdict}{figure}{how}")
    saving.write(path, _merged(path, plans.options_of(findings.plan), remarks, header))


def _comment(text: str) -> str:
    """One line of printable text, which every encoding of YAML can hold."""
    return f"{MARK} " + "".join(c if c.isprintable() and c != "\ufffd" else ascii(c)[1:-1] for c in text)


def _merged(path: str, options: Plan, remarks: dict[str, str], header: list[str]) -> bytes:
    file = Path(path).expanduser()
    text = files.read_text(path) if file.exists() else ""
    data = file.read_bytes() if file.exists() else b""
    encoding = next((e for e in _ENCODINGS if data.startswith(codecs.encode("\ufeff", e))), None)
    errors = "surrogateescape" if encoding in (None, "utf-8") else "replace"
    lines = _LINE.findall(data.decode(encoding or "utf-8", errors).removeprefix("\ufeff").rstrip("\x1a"))
    editor = _Editor(path, text, lines)
    before = editor.options()
    # What tune has just measured must not be undone by the file's own switches.
    stale = {name: OFF for name in before if name in (*plans.DEFAULT_SET, "all_hooks")}
    needed = (
        n for n in editor.users_options() if n in plans.ENABLING and resolve(config=path, environ={}).is_on(n)
    )
    options = plans.without(_VERSION | options | plans.without(stale, options), needed)
    edited = editor.edit(options, remarks, header)
    data = (("\ufeff" if encoding else "") + edited).encode(encoding or "utf-8", errors)
    _verify(path, data, editor.others(), editor.users_options() | {k: str(v) for k, v in options.items()})
    return data


def _plain(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {files.plain_key(str(_plain(key))): _plain(value) for key, value in node.value}
    return [_plain(child) for child in node.value] if isinstance(node, yaml.SequenceNode) else node.value


def _verify(path: str, data: bytes, others: dict[str, Any], options: dict[str, Any]) -> None:
    """Read the new file back. YAML has more layouts than the editor knows, and none may lose a key."""
    with tempfile.TemporaryDirectory() as folder:
        Path(copy := os.path.join(folder, "copy.yaml")).write_bytes(data)
        try:
            after = _Editor(copy, files.read_text(copy), [])
            intact = (after.others(), after.options()) == (others, options)
        except ConfigError:
            intact = False
    if not intact:
        raise ConfigError(f"{path}: tune cannot edit this layout. Write it as indented `name: value` lines.")


class _Editor:
    def __init__(self, path: str, text: str, lines: list[str]) -> None:
        self._text, self._lines = text, lines
        self._newline = next((line[len(line.rstrip("\r\n")) :] for line in lines[:1]), "") or "\n"
        root = files.compose_yaml(path, text)
        self._top = root.value if root else []
        self._section = next((pair for pair in self._top if _name(pair) == files.SECTION), None)
        # A file without the section holds either options or another tool's keys, as Accelerate's does.
        self._bare = self._section is None and any(_name(pair) in OPTIONS for pair in self._top)
        if self._section or self._bare:
            resolve(config=path, environ={})
        self._pairs = self._top if self._bare else (self._section and self._section[1].value) or []
        self._pairs = self._pairs if isinstance(self._pairs, list) else []

    def options(self) -> dict[str, Any]:
        return {_name(pair): _plain(pair[1]) for pair in self._pairs}

    def users_options(self) -> dict[str, Any]:
        ours = [_name(pair) for pair in self._pairs if self._is_stale(pair)]
        return plans.without(self.options(), ours)

    def others(self) -> dict[str, Any]:
        return {} if self._bare else {_name(p): _plain(p[1]) for p in self._top if p is not self._section}

    def _line(self, mark: Any) -> int:
        return self._text.count("\n", 0, mark.index)

    def _is_stale(self, pair: Any) -> bool:
        """True for a line that an earlier run wrote."""
        return MARK in self._lines[self._line(pair[0].start_mark)] and _name(pair) not in plans.OPT_IN

    def edit(self, options: Plan, remarks: dict[str, str], header: list[str]) -> str:
        end = self._newline
        lines = [line if line.endswith(("\n", "\r")) else line + end for line in self._lines]
        margin = " " * (self._top[0][0].start_mark.column if self._top else 0)
        indent = " " * self._pairs[0][0].start_mark.column if self._pairs else margin + "  "

        def entry(name: str, own_comment: str | None = None) -> str:
            remark = remarks.get(name, "" if name in _VERSION else "as measured")
            comment = own_comment or (_comment(remark) if remark else "")
            return f"{indent}{name}: {options[name]}{'  ' * bool(comment)}{comment}{end}"

        pending = dict(options)
        if self._section and getattr(self._section[1], "flow_style", False):
            indent = margin + "  "
            self._unfold(lines, indent, options)
        else:
            for pair in self._pairs:
                at, name = self._line(pair[0].start_mark), _name(pair)
                own = None if MARK in lines[at] else _COMMENT.search(lines[at].rstrip("\r\n"))
                if own and name in pending:
                    lines[at] = entry(name, own[0])
                    del pending[name]
                elif name in pending or self._is_stale(pair):
                    lines[at] = entry(name) if name in pending else ""
                    pending.pop(name, None)
        block = [f"{indent}{_comment(line)}{end}" for line in header] + [entry(name) for name in pending]
        lines = ["" if line.lstrip().startswith(MARK) else line for line in lines]
        title = f"{margin}{files.SECTION}:{end}"
        if self._section:
            at = self._line(self._section[0].start_mark)
            first, *rest = _LINE.findall(lines[at])
            lines[at] = "".join([re.sub(r"(?i):\s*(null|~)(?=\s)", ":", first, count=1), *block, *rest])
        elif self._bare:
            at = self._line(self._top[0][0].start_mark)
            lines[at:] = [title, *("  " + line if line.strip() else line for line in block + lines[at:])]
        else:
            lines += [end] * any(line.strip() for line in lines[-1:]) + [title, *block]
        return "".join(lines)

    def _unfold(self, lines: list[str], indent: str, options: Plan) -> None:
        """Turn a one-line `hyperacc: {a: b}` into indented lines."""
        assert self._section
        key, value = self._section
        at, end = self._line(key.start_mark), self._newline
        rest = lines[at].rstrip("\r\n")[value.end_mark.column :]
        kept = (
            self._text[k.start_mark.index : v.end_mark.index]
            for k, v in self._pairs
            if _name((k, v)) not in options
        )
        lines[at] = (
            lines[at][: value.start_mark.column].rstrip()
            + rest
            + end
            + "".join(indent + k + end for k in kept)
        )


def _name(pair: Any) -> str:
    return files.plain_key(str(pair[0].value))
