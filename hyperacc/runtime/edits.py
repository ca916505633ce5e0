"""Edits that record their own inverse."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from hyperacc.errors import summary
from hyperacc.runtime.log import logger

T = TypeVar("T")

_ABSENT = object()


class Edits:
    """A stack of inverses. It holds the edited objects weakly, so a dropped model is still freed."""

    def __init__(self) -> None:
        self._inverses: list[Callable[[], object]] = []

    def on_undo(self, inverse: Callable[[], object]) -> None:
        self._inverses.append(inverse)

    def on_undo_with(self, owner: Any, inverse: Callable[[Any], object]) -> None:
        """Call `inverse(owner)` on undo if the owner is still alive."""
        reference = weakref.ref(owner)
        self.on_undo(lambda: None if (alive := reference()) is None else inverse(alive))

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute. If someone replaces it afterwards, undo leaves theirs in place."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        ours = id(value)  # not the value itself, which may refer to its owner

        def restore(alive: Any) -> None:
            if id(vars(alive).get(name)) != ours:
                return
            if before is _ABSENT:
                delattr(alive, name)
            else:
                setattr(alive, name, before)

        self.on_undo_with(owner, restore)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route calls of `owner.name` through `around(original, *args, **kwargs)`.

        Someone else may wrap our wrapper, which then cannot be removed. After undo it only forwards.
        """
        original = getattr(owner, name)
        route = [around]

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return route[0](original, *args, **kwargs) if route else original(*args, **kwargs)

        self.set_attribute(owner, name, wrapper)
        self.on_undo(route.clear)

    def append(self, items: list[T], item: T) -> None:
        items.append(item)
        self.on_undo(lambda: items.remove(item))

    def set_variable(self, name: str, value: str) -> None:
        before = os.environ.get(name)
        os.environ[name] = value
        if before is None:
            self.on_undo(lambda: os.environ.pop(name, None))
        else:
            self.on_undo(lambda: os.environ.update({name: before}))

    def undo(self) -> None:
        """Run every inverse, latest first. One that fails does not stop the others."""
        while self._inverses:
            try:
                self._inverses.pop()()
            except Exception as error:
                logger.warning("Could not undo an edit: %s", summary(error))


class Shared(Generic[T]):
    """A process-wide edit that several users need: made for the first, undone after the last."""

    def __init__(self, install: Callable[[Edits], T]) -> None:
        self._install = install
        self._edits = Edits()
        self._users = 0
        #: What `install` returned, while the edit is in place.
        self.installed: T | None = None

    def acquire(self, edits: Edits) -> T:
        self._users += 1
        edits.on_undo(self._release)
        if self._users == 1:
            self.installed = self._install(self._edits)
        return cast(T, self.installed)

    def _release(self) -> None:
        self._users -= 1
        if not self._users:
            self._edits.undo()
            self.installed = None
