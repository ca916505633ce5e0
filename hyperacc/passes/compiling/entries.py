"""The mixin through which a module's methods enter compiled code."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from hyperacc.swapping import below, own_code

#: `inside` is true while a compiled region runs in this thread.
running = threading.local()


@functools.lru_cache(maxsize=1024)
def mixin_for(stock: Any, names: tuple[str, ...], eager: tuple[str, ...]) -> type:
    """Overrides `names` to go through the module's `_hyperacc_compile`, and hides `eager` from tracing."""
    mixin: Any = type("Compiled", (), {})

    def override(name: str) -> Any:
        def eagerly(self: Any, *args: Any, **kwargs: Any) -> Any:
            return below(mixin, self, name)(*args, **kwargs)

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or "_hyperacc_compile" not in self.__dict__
                or getattr(running, "inside", False)
            ):
                return below(mixin, self, name)(*args, **kwargs)
            return self._hyperacc_compile(self, name, eagerly, args, kwargs)

        return functools.wraps(getattr(stock, name))(own_code(method, f"{stock.__name__}.{name}"))

    for name in names:
        setattr(mixin, name, override(name))
    for name in eager:
        setattr(mixin, name, torch.compiler.disable(getattr(stock, name)))
    return mixin
