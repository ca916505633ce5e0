"""Changes a module's behaviour in place by giving it a subclass of its own class.

Parameters, buffers, hooks and `state_dict` keys are untouched. A pickled or deep-copied module is of the
stock class again, so it runs on its own weights and loads where hyperacc is not installed.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from hyperacc.patching import Edits

#: Instance attributes with this prefix hold a mixin's state and stay out of copies.
STATE_PREFIX = "_hyperacc_"

_classes: weakref.WeakValueDictionary[tuple[int, ...], type] = weakref.WeakValueDictionary()


def stock_class(module: Any) -> Any:
    """The class that the module had before any swap."""
    return vars(type(module)).get("_hyperacc_stock", type(module))


def _mixins(module: Any) -> tuple[type, ...]:
    return vars(type(module)).get("_hyperacc_mixins", ())


def stock_state(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith(STATE_PREFIX)}


def _reduce_as_stock(self: Any, protocol: int) -> Any:
    state = self.__getstate__()
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if not name.startswith(STATE_PREFIX)}
    return copyreg._reconstructor, (stock_class(self), object, None), state  # type: ignore[attr-defined]


def _prepare_for_script(self: Any) -> Any:
    """TorchScript compiles source text, which must be the model's own."""
    self.__class__ = stock_class(self)
    for name in vars(self).keys() - stock_state(self).keys():
        del vars(self)[name]
    return self.__prepare_scriptable__() if hasattr(self, "__prepare_scriptable__") else self


@functools.cache
def _metaclass(base: type) -> type:
    """Keeps `type(m) == nn.Linear` true, on which initialisers and weight-decay groups rely."""

    def stock(cls: Any) -> Any:
        return vars(cls).get("_hyperacc_stock", cls) if isinstance(cls, type) else cls

    members = {
        "__eq__": lambda cls, other: stock(cls) is stock(other),
        "__hash__": lambda cls: object.__hash__(stock(cls)),
    }
    return type("Swapped", (base,), members)


def own_code(function: Any, name: str) -> Any:
    """A copy with its own code object, on which torch keeps compiled graphs and counts recompiles."""
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)


def _class_for(stock: Any, mixins: tuple[type, ...]) -> type:
    if not mixins:
        return stock
    key = tuple(map(id, (stock, *mixins)))
    if (found := _classes.get(key)) is None:
        # Libraries look classes up by name (transformers' _no_split_modules), so the names stay.
        members: dict[str, Any] = {
            "__module__": stock.__module__,
            "__qualname__": stock.__qualname__,
            "__doc__": stock.__doc__,
            "__reduce_ex__": _reduce_as_stock,
            "__prepare_scriptable__": _prepare_for_script,
            "_hyperacc_stock": stock,
            "_hyperacc_mixins": mixins,
        }
        if front := next(filter(None, (getattr(mixin, "forward", None) for mixin in mixins)), None):
            # transformers reads the signature of `forward` to learn which inputs a model takes.
            members["forward"] = functools.wraps(stock.forward)(own_code(front, front.__code__.co_name))
        found = _classes[key] = _metaclass(stock.__class__)(stock.__name__, (*mixins, stock), members)
    return found


def can_swap(module: nn.Module) -> bool:
    """False for modules that manage their own class, or whose `forward` is set on the instance."""
    cls = stock_class(module)
    return not (
        "forward" in vars(module)
        or isinstance(module, LazyModuleMixin)
        or parametrize.is_parametrized(module)
        or cls.__reduce__ is not object.__reduce__
        or cls.__reduce_ex__ is not object.__reduce_ex__
        or hasattr(cls, "__deepcopy__")
    )


def has_state(module: nn.Module, name: str) -> bool:
    return STATE_PREFIX + name in vars(module)


def below(mixin: type, module: Any, name: str) -> Any:
    """The method that the mixin overrides, bound to the module.

    The module may no longer have the mixin: Accelerate stores `forward` on the instance, where it
    outlives undo and travels into copies.
    """
    if isinstance(module, mixin):
        return getattr(super(mixin, module), name)
    return getattr(type(module), name).__get__(module)


def interceptor(name: str, traced: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], type]:
    """Turns `function(state, module, args, kwargs)` into a mixin for `swap`.

    The function answers a call of `forward`, or returns None to pass it on. The compiler never sees it.
    It sees `traced(module, args, kwargs)` instead, if the state has been `rehearsed`.
    """
    attribute = STATE_PREFIX + name

    def build(function: Callable[..., Any]) -> type:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and attribute in self.__dict__:
                result = function(self.__dict__[attribute], self, args, kwargs)
                if result is not None:
                    return result
            elif traced is not None and attribute in self.__dict__ and self.__dict__[attribute].rehearsed:
                result = traced(self, args, kwargs)
                if result is not None:
                    return result
            return below(mixin, self, "forward")(*args, **kwargs)

        mixin = type(function.__name__, (), {"forward": forward})
        return mixin

    return build


def surrounding(name: str, context: Callable[[Any, Any], contextlib.AbstractContextManager[Any]]) -> type:
    """A mixin for `swap` that runs `forward` within `context(state, args)`, except under the compiler."""
    attribute = STATE_PREFIX + name

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or attribute not in self.__dict__:
            return below(mixin, self, "forward")(*args, **kwargs)
        with context(self.__dict__[attribute], (*args, *kwargs.values())):
            return below(mixin, self, "forward")(*args, **kwargs)

    mixin = type(name, (), {"forward": forward})
    return mixin


def swap(module: nn.Module, mixin: type, name: str, state: object, edits: Edits) -> None:
    """Put `mixin` in front of the module's class, and `state` in its attribute `_hyperacc_<name>`.

    Without that attribute the mixin must behave as stock: if another library
    subclasses the swapped class in turn (FSDP does), undo can only remove the state.
    """
    module.__class__ = _class_for(stock_class(module), (mixin, *_mixins(module)))
    vars(module)[STATE_PREFIX + name] = state

    def restore(alive: nn.Module) -> None:
        vars(alive).pop(STATE_PREFIX + name, None)
        alive.__class__ = _class_for(stock_class(alive), tuple(m for m in _mixins(alive) if m is not mixin))

    edits.on_undo_with(module, restore)


@contextlib.contextmanager
def stock_classes(model: nn.Module) -> Iterator[None]:
    """Show the stock classes for a while, to code that may test `type(m) is nn.Linear`."""
    swapped = [(module, type(module)) for module in model.modules() if _mixins(module)]
    for module, _ in swapped:
        module.__class__ = stock_class(module)
    try:
        yield
    finally:
        for module, cls in swapped:
            if type(module) is vars(cls)["_hyperacc_stock"]:
                module.__class__ = cls


def stand_in(module: nn.Module, /, **parameters: Any) -> Any:
    """A shallow stock twin with other parameters or children. Running it leaves the module alone."""
    twin: Any = object.__new__(stock_class(module))
    vars(twin).update(stock_state(module))
    vars(twin).update(parameters)  # found before nn.Module looks among its registered parameters
    return twin
