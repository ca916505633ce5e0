"""The kinds of value that options take, and how each is read from text or a Python object."""

import difflib
import json
import math
import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

ON, OFF, AUTO = "on", "off", "auto"

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_BOOLEANS = "1/0, true/false, yes/no, on/off"


@dataclass(frozen=True)
class Kind:
    #: What is allowed, in words.
    allowed: str
    #: Returns the value, or raises ValueError.
    parse: Callable[[object], Any]
    #: The keyword's annotation, as source code.
    annotation: str
    #: Spellings to suggest after a typing mistake.
    words: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setting:
    #: A section's key is "section.key".
    name: str
    kind: Kind
    default: Any
    doc: str

    @property
    def variable(self) -> str:
        return f"HA_{self.name.upper().replace('.', '_')}"


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence naming the nearest spelling, or nothing when none is near."""
    spellings = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower()[:100], spellings, n=1, cutoff=cutoff)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def _boolean(value: object) -> bool:
    word = str(value).lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(value)
    return word in _TRUE


def _switch(value: object) -> str:
    if str(value).lower() == AUTO:
        return AUTO
    return ON if _boolean(value) else OFF


def _text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(value)
    return value


def _path(value: object) -> str:
    return os.path.expanduser(_text(os.fspath(value) if isinstance(value, os.PathLike) else value))


def _file_name(value: object) -> str:
    if {"/", os.sep} & set(_text(value)):
        raise ValueError(value)
    return _text(value)


def _ranks(value: object) -> list[int]:
    if isinstance(value, str):
        value = value.removeprefix("[").removesuffix("]").replace(",", " ").split()
    items = value if isinstance(value, list | tuple | set | range) else [value]
    ranks = sorted(set(map(integer(-1).parse, items)))
    if not ranks or (-1 in ranks and len(ranks) > 1):
        raise ValueError(value)
    return ranks


def choice(*words: str) -> Kind:
    def plain(word: str) -> str:
        return word.lower().replace("_", "-")

    def parse(value: object) -> str:
        for word in words:
            if plain(word) == plain(_text(value)):
                return word
        raise ValueError(value)

    return Kind(", ".join(words), parse, f"Literal[{', '.join(map(json.dumps, words))}]", words)


def integer(least: int | None = None, most: int | None = None, *, nonzero: bool = False) -> Kind:
    def parse(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise ValueError(value)
        try:
            exact = Decimal(str(value))  # also reads 1e9 and 1_000
        except InvalidOperation:
            raise ValueError(value) from None
        if not exact.is_finite() or exact.adjusted() > 18 or exact != exact.to_integral_value():
            raise ValueError(value)
        number = int(exact)
        too_small, too_large = least is not None and number < least, most is not None and number > most
        if too_small or too_large or (nonzero and number == 0):
            raise ValueError(value)
        return number

    bounds = (f" from {least}" if least is not None else "") + (f" to {most}" if most is not None else "")
    return Kind(f"a whole number{bounds}{' other than 0' if nonzero else ''}", parse, "int")


def _amount(value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, str | numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ValueError(value)
    return int(amount) if (amount := float(value)).is_integer() else amount


AMOUNT = Kind("a number above 0", _amount, "float")
BOOLEAN = Kind(_BOOLEANS, _boolean, "bool", _TRUE + _FALSE)
SWITCH = Kind(f"{_BOOLEANS}, auto", _switch, "Switch", (*_TRUE, *_FALSE, AUTO))
TEXT = Kind("text", _text, "str")
PATH = Kind("a path", _path, "Path")
FILE_NAME = Kind("a file name without a folder", _file_name, "str")
RANKS = Kind("a list of ranks, or -1 for all", _ranks, "int | list[int]")
