"""Parses TOML into entries that remember their line, in time linear in the size of the text."""

import re
import sys
from typing import Any

from hyperacc.errors import ConfigError
from hyperacc.options.sources import MAX_DEPTH, Entry, Source, add_entry

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: Each part of a dotted key counts as one.
MAX_KEYS = 100_000
#: Python converts an integer to or from text in quadratic time.
MAX_BARE_WORD = 1000

KeyPath = tuple[str, ...]

# Every closing quote is optional. A pattern that could fail after a long scan would be tried again from the
# next character, which takes quadratic time.
_WORD = re.compile(r"""[\w-]+|"(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?""")
_TOKEN = re.compile(
    r"#.*"
    r'|"""(?:[^"\\]|\\[\s\S]|"(?!""))*"{0,5}'
    r"|'''(?:[^']|'(?!''))*'{0,5}"
    rf"|(?P<words>(?:{_WORD.pattern})(?:[ \t]*\.[ \t]*(?:{_WORD.pattern}))*)(?P<equals>[ \t]*=)?"
    r"|(?P<open>[\[{])|(?P<close>[\]}])|(?P<newline>\n+)"
)


def read(path: str, text: str) -> dict[str, Entry]:
    lines = _key_lines(path, text)

    def convert(table: dict[str, Any], parent: KeyPath, parent_line: int) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for key, value in table.items():
            line = lines.get((*parent, key), parent_line)
            content = convert(value, (*parent, key), line) if isinstance(value, dict) else value
            add_entry(entries, key, content, Source(f"{path}, line {line}"))
        return entries

    # TOML wants booleans in lower case, and people write True.
    text = re.sub(r"(?im)(?<==)[ \t]*(true|false)(?=[ \t]*(#|$))", lambda word: word[0].lower(), text)
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = found[1] if found else text.count("\n")
        raise ConfigError(f"{path}, line {line}: {error}.") from None
    return convert(document, (), 1)


def _key_lines(path: str, text: str) -> dict[KeyPath, int]:
    """The line on which each table and key first appears, which tomllib does not record.

    Keys inside `{...}` are left out. This also refuses what tomllib would be slow on: its time and memory are
    quadratic in the parts of a dotted key.
    """
    lines: dict[KeyPath, int] = {}
    table: KeyPath = ()
    line, depth, keys, in_value = 1, 0, 0, False
    for token in _TOKEN.finditer(text):
        depth += bool(token["open"]) - bool(token["close"])
        if token["newline"] and not depth:
            in_value = False
        words = _WORD.findall(token["words"] or "")
        is_key = bool(words) and (bool(token["equals"]) or not in_value)
        keys += len(words) * is_key
        if max(depth, len(words)) > MAX_DEPTH:
            raise ConfigError(f"{path}, line {line}: nested too deeply. The limit is {MAX_DEPTH} levels.")
        if keys > MAX_KEYS:
            raise ConfigError(f"{path}, line {line}: more than {MAX_KEYS:,} keys, which no config file has.")
        if any(len(word) > MAX_BARE_WORD and word[0] not in "\"'" for word in words):
            raise ConfigError(f"{path}, line {line}: a key or number has over {MAX_BARE_WORD:,} characters.")
        if is_key and not in_value:
            in_value = bool(token["equals"])
            key = table if in_value else ()
            for word in words:
                key = (*key, word.strip("\"'"))
                lines.setdefault(key, line)
            if not in_value:  # it stands in a [header]
                table = key
        line += token[0].count("\n")
    return lines
