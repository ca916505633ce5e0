"""Weak containers that run no Python code when a member is freed.

Python prints and drops an exception that is raised in a weak reference's callback. The callbacks of
`weakref`'s containers and of `weakref.finalize` are Python code, so they swallow a Ctrl-C that arrives while
a model is being freed. The callbacks here are C functions, in which no signal's handler runs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, MutableMapping, MutableSet
from typing import Any, TypeVar

T = TypeVar("T")
Value = TypeVar("Value")


def popping_ref(referent: T, table: dict[int, Any]) -> weakref.ref[T]:
    """A weak reference that, if it outlives its referent, takes the referent's id out of the table."""
    # The callback is given the reference, which `pop` takes as its default.
    return weakref.ref(referent, functools.partial(table.pop, id(referent)))


class WeakIdDict(MutableMapping[T, Value]):
    """A `WeakKeyDictionary` that compares its keys by identity."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[T], Value]] = {}

    def __getitem__(self, key: T) -> Value:
        return self._entries[id(key)][1]

    def __setitem__(self, key: T, value: Value) -> None:
        self._entries[id(key)] = popping_ref(key, self._entries), value

    def __delitem__(self, key: T) -> None:
        del self._entries[id(key)]

    def __iter__(self) -> Iterator[T]:
        keys = [reference() for reference, _ in self._entries.copy().values()]
        return (key for key in keys if key is not None)

    def __len__(self) -> int:
        return len(self._entries)


class WeakIdSet(MutableSet[T]):
    """A `WeakSet` that compares its members by identity."""

    def __init__(self) -> None:
        self._members: dict[int, weakref.ref[T]] = {}

    def __contains__(self, member: object) -> bool:
        return id(member) in self._members

    def __iter__(self) -> Iterator[T]:
        members = [reference() for reference in self._members.copy().values()]
        return (member for member in members if member is not None)

    def __len__(self) -> int:
        return len(self._members)

    def add(self, member: T) -> None:
        self._members[id(member)] = popping_ref(member, self._members)

    def discard(self, member: T) -> None:
        self._members.pop(id(member), None)

    def clear(self) -> None:
        self._members.clear()
