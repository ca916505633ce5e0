"""Parses YAML by the rules of version 1.1, as Accelerate's PyYAML does. Import it only to read a file."""

import re
from collections.abc import Callable
from typing import Any, NoReturn

from ruamel import yaml
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.tokens import Token

from hyperacc.errors import ConfigError
from hyperacc.options.sources import MAX_DEPTH, Entry, Source, add_entry

#: The parser is pure Python, and would need many seconds for the million tokens that fit into a file.
MAX_TOKENS = 30_000
#: How many values a file may have once its aliases are expanded.
MAX_NODES = 100_000
MAPPING_TAG = "tag:yaml.org,2002:map"
_ANCHOR = re.compile(r"[&*]([\w-]+)(?=[\s:?])")


class _Resolver(yaml.resolver.VersionedResolver):
    processing_version = (1, 1)


class _Reader(yaml.reader.Reader):
    forward = yaml.reader.Reader.forward_1_1  # U+0085, U+2028 and U+2029 end a line too


class _Scanner(yaml.scanner.Scanner):
    """Ends two kinds of token where PyYAML ends them, and stops at a file that would be slow to parse."""

    _fetched = 0

    def fetch_more_tokens(self) -> None:
        self._fetched += 1
        if self._fetched > MAX_TOKENS:
            self._refuse(f"more than {MAX_TOKENS:,} keys, values and separators, which no config file has")
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            self._refuse(f"nested too deeply. The limit is {MAX_DEPTH} levels")
        super().fetch_more_tokens()

    def scan_tag_directive_prefix(self, start_mark: Any) -> str:
        """The prefix is copied into each tag that uses it."""
        if len(prefix := super().scan_tag_directive_prefix(start_mark)) > 100:
            self._refuse("a %TAG prefix has over 100 characters")
        return prefix

    def _refuse(self, problem: str) -> NoReturn:
        raise yaml.scanner.ScannerError(problem=problem, problem_mark=self.reader.get_mark())

    def scan_plain(self) -> Token:
        token, reader = super().scan_plain(), self.reader
        if self.flow_level and token.value.endswith(":") and reader.peek() in ",[]{}":
            # In `{ranks:[0], gc:}` the colon is no part of the key, so it is handed back.
            token.value = token.value[:-1].rstrip(" \n")
            reader.pointer, reader.index = reader.pointer - 1, reader.index - 1
        return token

    def scan_anchor(self, token_class: Callable[..., Token]) -> Token:
        """In `*name: 1` the colon is no part of the name."""
        start = self.reader.get_mark()
        if not (found := _ANCHOR.match(self.reader.buffer, self.reader.pointer)):
            return super().scan_anchor(token_class)
        self.reader.forward(len(found[0]))
        return token_class(found[1], start, self.reader.get_mark())


class _RoundTripScanner(_Scanner, yaml.scanner.RoundTripScanner):
    pass


class Yaml(yaml.YAML):
    #: Hides the property, which rejects the directives `%YAML 1.0` and `%YAML 1.3`.
    version: Any = None

    def __init__(self, *, keep_comments: bool = False) -> None:
        super().__init__(typ="rt" if keep_comments else "safe", pure=True)
        self.Reader, self.Resolver = _Reader, _Resolver
        self.Scanner = _RoundTripScanner if keep_comments else _Scanner
        self.composer.warn_double_anchors = False


def compose(path: str, text: str) -> MappingNode:
    """Parse without constructing objects or expanding aliases."""
    try:
        documents = [node for node in Yaml().compose_all(text) if not _is_null(node)]
    except yaml.error.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: {error.reason}.") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply to be a config file.") from None
    if not documents:
        return MappingNode(MAPPING_TAG, [])
    if len(documents) > 1:
        raise ConfigError(f"{_source(path, documents[1])}: a second YAML document starts here.")
    if not isinstance(documents[0], MappingNode):
        raise ConfigError(f"{_source(path, documents[0])}: expected `name: value` lines.")
    _expanded_size(path, documents[0], {})
    return documents[0]


def entries_of(path: str, mapping: MappingNode) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    merges: list[MappingNode] = []
    for number, (key, value) in enumerate(mapping.value, 1):
        if not key.tag.endswith(":merge"):
            # A key that is itself a section or a list, as in a template's `{{ name }}`, names no option.
            name = str(_value(path, key)) if isinstance(key, ScalarNode) else f"<key {number}>"
            add_entry(entries, name, _value(path, value), _source(path, key))
            continue
        for section in value.value if isinstance(value, SequenceNode) else [value]:
            if not isinstance(section, MappingNode):
                raise ConfigError(f"{_source(path, key)}: `<<` can only merge a section.")
            merges.append(section)
    merged: dict[str, Entry] = {}
    for section in reversed(merges):  # the first one wins
        merged |= entries_of(path, section)
    return merged | entries


def _value(path: str, node: Node) -> object:
    if isinstance(node, MappingNode):
        return entries_of(path, node)
    if isinstance(node, SequenceNode):
        return [_value(path, child) for child in node.value]
    # Left as text, so that a value reads as it would in a variable (YAML makes 010 octal).
    return None if _is_null(node) else node.value


def _source(path: str, node: Node) -> Source:
    return Source(f"{path}, line {node.start_mark.line + 1}")


def _is_null(node: Node) -> bool:
    return str(node.tag).endswith(":null")


def _expanded_size(path: str, node: Node, sizes: dict[Node, int]) -> int:
    if node not in sizes:
        sizes[node] = MAX_NODES  # what an alias to the node from inside itself will see
        children = [] if isinstance(node, ScalarNode) else node.value
        if isinstance(node, MappingNode):
            children = [child for pair in children for child in pair]
        own = 1 + (len(node.value) // 100 if isinstance(node, ScalarNode) else 0)  # long text counts as more
        sizes[node] = own + sum(_expanded_size(path, child, sizes) for child in children)
    if sizes[node] >= MAX_NODES:
        raise ConfigError(f"{_source(path, node)}: its aliases expand to more than {MAX_NODES:,} values.")
    return sizes[node]
