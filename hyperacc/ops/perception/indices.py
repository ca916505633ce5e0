"""For operators that follow indices in their data."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def explained(check: Callable[..., object], *arguments: object) -> Iterator[None]:
    """A C++ kernel only refuses a bad index. The slower `check` then raises an error that says which."""
    try:
        yield
    except IndexError:
        check(*arguments)
        raise
