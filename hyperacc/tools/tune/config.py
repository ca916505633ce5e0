"""Writes the plan into a YAML file's `hyperacc:` section, and leaves every other line as it is."""

import io
import json
import os
import re
import shlex
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from ruamel import yaml
from ruamel.yaml.nodes import MappingNode, Node

from hyperacc.errors import ConfigError
from hyperacc.options import files, resolve, yaml11
from hyperacc.options.kinds import OFF, ON
from hyperacc.options.sources import Entry, plain_key
from hyperacc.options.table import OPTIONS, PERCEPTION
from hyperacc.tools.harness import saving
from hyperacc.tools.tune import plans, summary
from hyperacc.tools.tune.findings import IN_PLAN, NO_EFFECT, SUGGESTED, TOGETHER, Findings
from hyperacc.tools.tune.plans import Plan

#: Starts each comment of ours, so that the next run replaces it and no other.
MARK = "# tune:"


def check(path: str) -> None:
    """Raise now whatever would keep `write` from working after the trials."""
    if files.is_toml(path) or path.lower().endswith(".json"):
        raise ConfigError(f"{path}: tune writes YAML. Give --out a name that ends in .yaml.")
    saving.check_writable(path)
    _merged(path, plans.options_of({plans.LOADER: ON, plans.WORKERS: 1}), {}, ["a trial edit"])


def holds_options(path: str) -> bool:
    """False for a file that is missing, or has only another tool's keys."""
    options, _ = _read(path)
    return bool(options)


def write(path: str, findings: Findings) -> None:
    remarks = dict.fromkeys(plans.WAYS_IN, "only attaches to it")
    remarks |= {"version": "", "all": "whatever is not named here is off"}
    header = [shlex.join(findings.command), summary.headline(findings), *findings.warnings]
    for row in findings.rows:
        figure = f", {row.speedup}" if row.speedup else ""
        features = row.change.keys() & OPTIONS.keys() - {plans.WORKERS, plans.MODE}
        if row.verdict in IN_PLAN and len(features) == 1:
            evidence = TOGETHER if row.verdict == TOGETHER else str(row.speedup or "")
            remarks[next(iter(row.change))] = ", ".join(filter(None, [evidence, row.note]))
        elif row.verdict not in (*IN_PLAN, NO_EFFECT):
            how = f": add `{row.name}: on`" if row.verdict == SUGGESTED else ""
            header.append(f"{row.name}: {row.verdict}{figure}{how}")
    if plans.WORKERS in findings.plan:
        remarks[plans.WORKERS] = "workers draw other random numbers, copy the dataset and read ahead"
    saving.write(path, _merged(path, plans.options_of(findings.plan), remarks, header))


def _read(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's options and its other keys. Raises ConfigError if the options are not valid."""
    top = _plain(files.read_entries(path)) if os.path.isfile(os.path.expanduser(path)) else {}
    # A file without the section holds either options or another tool's keys, as Accelerate's does.
    if files.SECTION not in top and top.keys().isdisjoint(OPTIONS):
        return {}, top
    resolve(config=path, environ={})
    return (top.pop(files.SECTION) or {}, top) if files.SECTION in top else (top, {})


def _plain(value: dict[str, Entry] | list[Any] | str | None) -> Any:
    if isinstance(value, dict):
        return {key: _plain(entry.value) for key, entry in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _merged(path: str, plan: Plan, remarks: dict[str, str], header: list[str]) -> bytes:
    """The file's new content. Only the section takes the round trip, which would reformat other keys."""
    old, others = _read(path)
    file = Path(path).expanduser()
    data = file.read_bytes() if file.exists() else b""
    encoding = json.detect_encoding(data)
    errors = "surrogateescape" if "utf-8" in encoding else "replace"  # keeps a comment saved as cp1252
    text = data.decode(encoding, errors).rstrip("\x1a")
    newline = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    above, section, below = _split(path, text, newline, holds_options=bool(old))

    marked = re.findall(rf"^ *([\w-]+) *:.*{MARK}", section, flags=re.M)
    users = plans.without(old, set(marked) - set(plans.OPT_IN))
    # What tune has just measured must not be undone by the file's own switches.
    switches = {name: OFF for name in old if name in (*plans.DEFAULT_SET, "all_hooks") and name not in plan}
    own = resolve(config=path if old else "", environ={})
    grouped = [name for name in plans.ENABLING if own.sources[name].grouped]
    if grouped and not own.is_on(grouped[0]):
        switches[PERCEPTION.name] = OFF
    needed = (name for name in (*users, *grouped) if name in plans.ENABLING and own.is_on(name))
    options = plans.without({"version": files.FORMAT_VERSION} | plan | switches, needed)
    for name in old.keys() - users.keys() - options.keys():
        section = re.sub(rf"^ *{name} *:.*{MARK}.*\n", "", section, flags=re.M)

    refusal = ConfigError(f"{path}: tune cannot edit this layout. Write it as indented `name: value` lines.")
    try:
        edited = _round_trip(section, options, remarks, header)
    except (yaml.error.YAMLError, NotImplementedError):  # the latter for comments that it cannot place
        raise refusal from None
    data = (above + edited.replace("\n", newline) + below).encode(encoding, errors)
    # YAML has more layouts than a round trip keeps, and none may cost a key or a comment.
    comments = re.findall(rf"(?:^| )(?!{MARK})(#.*?)(?= *{MARK}|$)", section, flags=re.M)
    expected = users | {name: str(value) for name, value in options.items()}
    if _read_back(data) != (expected, others) or not all(comment in edited for comment in comments):
        raise refusal
    return data


def _read_back(data: bytes) -> tuple[dict[str, Any], dict[str, Any]] | None:
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "copy.yaml")).write_bytes(data)
        try:
            return _read(str(copy))
        except ConfigError:
            return None


def _split(path: str, text: str, newline: str, holds_options: bool) -> tuple[str, str, str]:
    """The text above the section, the section, and the text below. A missing section is made."""
    lines = [line if line[-1] in "\r\n" else line + newline for line in io.StringIO(text, newline="")]
    lines = ["" if line.lstrip().startswith(MARK) else line for line in lines]
    parsed = files.read_text(path) if text else ""
    root = yaml11.compose(path, parsed)
    names = [plain_key(str(key.value)) for key, _ in root.value]
    marks = [*(key.start_mark for key, _ in root.value), root.end_mark] if names else []
    starts = [parsed.count("\n", 0, mark.index) for mark in marks]  # `mark.line` also counts U+2028
    margin = " " * marks[0].column if marks else ""
    title = f"{margin}{files.SECTION}:\n"
    if files.SECTION in names:
        start, end = starts[names.index(files.SECTION)], starts[names.index(files.SECTION) + 1]
        section = lines[start:end]
        # Blank lines, and comments that are not indented, belong to whatever follows.
        while section and re.match(rf"\s*$|(?:{margin})?#", section[-1]):
            section.pop()
        return "".join(lines[:start]), files.tidy("".join(section)), "".join(lines[start + len(section) :])
    if holds_options:
        options = textwrap.indent(files.tidy("".join(lines[starts[0] : starts[-1]])), "  ")
        return "".join(lines[: starts[0]]), title + options, "".join(lines[starts[-1] :])
    gap = newline if lines and lines[-1].strip() else ""
    return "".join(lines) + gap, title, ""


class _Serializer(yaml.serializer.Serializer):
    def anchor_node(self, node: Node) -> None:
        """An anchor keeps its name, and stays even if its aliases are outside the section."""
        super().anchor_node(node)
        self.anchors[node] = node.anchor


def _round_trip(section: str, options: Plan, remarks: dict[str, str], header: list[str]) -> str:
    """The section with the options set. As nodes, values keep their spelling: `on`, `True`, `010`."""
    margin = " " * (len(section) - len(section.lstrip(" ")))
    # A line that is cut off again defines the anchors that stand above the section.
    anchors = ", ".join(f"&{name} x" for name in re.findall(r"\*([\w-]+)", section))
    text = f"anchors: [{anchors}]\n" + re.sub(f"^{margin}", "", section, flags=re.M)
    editor = yaml11.Yaml(keep_comments=True)
    editor.Serializer, editor.width = _Serializer, files.MAX_BYTES  # no line is folded
    editor.reader.check_printable = lambda _: None  # `_read` has checked, and cp1252 comments must pass
    root = editor.compose(text)
    title, old = root.value[-1]
    pairs = old.value if isinstance(old, MappingNode) else []
    indent = pairs[0][0].start_mark.column if pairs and not old.flow_style else 2
    body = MappingNode(yaml11.MAPPING_TAG, pairs, flow_style=False, comment=old.comment, anchor=old.anchor)
    root.value[-1] = title, body
    for name, value in options.items():
        _set(body, name, str(value), remarks.get(name, "as measured"))
    version = next(key for key, _ in pairs if key.value == "version")
    beside, above, *_ = version.comment or (None, None)
    version.comment = [beside, [*(above or []), *(_token(f"{_comment(line)}\n", indent) for line in header)]]
    dash = indent if re.search(r"^( *)\S.*\n\1 +- ", text, flags=re.M) else 0  # are lists indented?
    editor.indent(mapping=indent, sequence=dash + 2, offset=dash)
    editor.serialize(root, stream := io.StringIO())
    return textwrap.indent(stream.getvalue().partition("\n")[2], margin)


def _set(body: MappingNode, name: str, text: str, remark: str) -> None:
    """Replace or add one option. The user's comment beside it stays, in place of the remark."""
    names = [plain_key(str(key.value)) for key, _ in body.value]
    key, value = (yaml11.Yaml().compose(word) for word in (name, text))
    comment = ""
    if name in names:
        old_key, old_value = body.value[names.index(name)]
        key.comment = old_key.comment
        if old_value.comment and old_value.comment[0]:
            comment = old_value.comment[0].value
        body.value[names.index(name)] = key, value
    else:
        body.value.append((key, value))
    beside, _, below = comment.partition("\n")  # one token holds the comment lines that follow too
    if not beside or MARK in beside:
        beside = _comment(remark) if remark else ""
    value.comment = [_token(f" {beside}\n{below}" if beside else f"\n{below}"), None]


def _token(text: str, column: int = 0) -> yaml.tokens.CommentToken:
    return yaml.tokens.CommentToken(text, yaml.error.CommentMark(column))


def _comment(text: str) -> str:
    """One line of printable text, which every encoding of YAML can hold."""
    return f"{MARK} " + "".join(c if c.isprintable() and c != "\ufffd" else ascii(c)[1:-1] for c in text)
