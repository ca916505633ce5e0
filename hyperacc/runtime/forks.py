"""Calls C functions in a process that forks, for as long as an edit is in place.

A Ctrl-C during a fork is raised in the next Python code that runs, and `os.fork` drops what its hooks raise.
So the parent's hooks must not be Python code. A child may use `os.register_at_fork` as usual.
"""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable

from hyperacc.runtime.edits import Edits

#: A C function, or a `functools.partial` of one, that returns an integer.
Action = Callable[[], int]

_before: list[Action] = []
_after: list[Action] = []


def around_forks(edits: Edits, before: Action, after: Action) -> None:
    edits.append(_before, before)
    edits.append(_after, after)


def _calling_each(actions: list[Action]) -> Callable[[], object]:
    """A loop over the actions that runs in C: `sorted` calls its key once for each item."""
    return functools.partial(sorted, actions, key=operator.methodcaller("__call__"))


# Hooks cannot be removed, so these two serve every action.
os.register_at_fork(before=_calling_each(_before), after_in_parent=_calling_each(_after))
