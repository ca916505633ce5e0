"""Changes what a method does for chosen modules, and leaves no mark on any of them.

The method is replaced on the class that defines it, by one that looks each instance up in a table. So a
module keeps its class and its attributes, its hooks run as ever, and any copy of it is stock.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.fx
from torch import nn

from hyperacc.options.table import RANKS
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.weak import popping_ref

#: `around(proceed, module, *args, **kwargs)`, where `proceed` takes the module too.
Around = Callable[..., Any]
#: `traced(stock, module, args, kwargs)` is what Dynamo traces in place of the method.
Traced = Callable[[Any, Any, Any, Any], Any]


def own_code(function: Any, name: str, scope: dict[str, Any] | None = None) -> Any:
    """A copy with its own code object, on which torch keeps compiled graphs and counts recompiles."""
    code = function.__code__.replace(co_name=name)
    scope = function.__globals__ if scope is None else scope
    return types.FunctionType(code, scope, name, function.__defaults__, function.__closure__)


def _scope_of(function: types.FunctionType) -> dict[str, Any]:
    """Where TorchScript, which reads the original's source, must look up the names in it."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells.pop("__class__", None)
    if not cells:
        return function.__globals__
    return function.__globals__ | {name: cell.cell_contents for name, cell in cells.items()}


def _with_own_name(function: Any, cell: types.CellType) -> Any:
    """A function that names itself in its closure, copied so that the name stands for the cell's contents.

    transformers' layers checkpoint only where `type(self).forward` is the very function that is running.
    """
    closure = tuple(cell if _holds(own, function) else own for own in function.__closure__ or ())
    if not any(own is cell for own in closure):
        return function
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _holds(cell: types.CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # not yet assigned
        return False


def _redirect_subclasses(cls: type, name: str, old: object, new: object) -> None:
    """Where a subclass's method wraps `old`, makes it call `new`.

    transformers gives every subclass of a layer a wrapper around the `forward` of that moment. FSDP2 moves
    modules into such a subclass and keeps it, so it can be older than a replacement, or outlive one.
    """
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        wrapper = vars(subclass).get(name)
        if replaced := _methods.get(id(wrapper)):
            wrapper = replaced.original
        for cell in getattr(wrapper, "__closure__", None) or ():
            if _holds(cell, old):
                cell.cell_contents = new


class _Method:
    """One replaced method or property of one class."""

    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name, self.original = cls, name, vars(cls)[name]
        original = self.original
        own_name = types.CellType(original)
        self.stock = _with_own_name(original.fget if isinstance(original, property) else original, own_name)
        #: For each instance's id, its interceptors by feature.
        self.interceptors: dict[int, dict[str, Around]] = {}
        #: The compiler cannot tell instances apart without compiling each, so these act for the whole class.
        self.traced: list[Traced] = []
        #: The one that is used. At each call of a graph, Dynamo checks every item of a list that it has read.
        self.first_traced: list[Traced] = []
        self.edits = Edits()
        self.chains: dict[int, Callable[..., Any]] = {}
        method = own_name.cell_contents = self._replacement(f"{cls.__name__}.{name}")
        self.installed = original.getter(method) if isinstance(original, property) else method
        self.edits.set_attribute(cls, name, self.installed)
        _redirect_subclasses(cls, name, original, self.installed)
        self.edits.on_undo(lambda: _redirect_subclasses(cls, name, self.installed, original))
        _fx_patch.acquire(self.edits)

    def _replacement(self, name: str) -> Any:
        # It gets the original's globals, so it must use none of its own.
        stock, traced, chains = self.stock, self.first_traced, self.chains
        is_compiling, identity = torch.compiler.is_compiling, id

        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                return chains.get(identity(self), stock)(self, *args, **kwargs)
            return traced[0](stock, self, args, kwargs) if traced else stock(self, *args, **kwargs)

        copy: Any = functools.wraps(stock)(own_code(method, name, _scope_of(stock)))
        copy.__signature__ = inspect.signature(stock)
        return copy

    def link(self, instance: int) -> None:
        """The table's first feature is innermost, whichever came first. Names without a row are outermost."""
        chain, arounds = self.stock, self.interceptors[instance]
        for name in sorted(arounds, key=lambda name: (RANKS.get(name, len(RANKS)), name)):
            chain = functools.partial(arounds[name], chain)
        self.chains[instance] = chain
        if chain is self.stock:
            del self.chains[instance], self.interceptors[instance]


#: The methods that are in place, by the id of what the class holds.
_methods: dict[int, _Method] = {}


def _trace_originals(trace: Callable[..., Any], tracer: Any, /, root: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.fx` reads and rewrites a method's code object, so it must find the model's own methods.

    The compiler traces functions, and must find our replacements where they were.
    """
    originals = Edits()
    try:
        if isinstance(root, nn.Module) and not torch.compiler.is_compiling():
            classes = {cls for module in root.modules() for cls in type(module).__mro__}
            for method in list(_methods.values()):
                if method.cls in classes and vars(method.cls).get(method.name) is method.installed:
                    originals.set_attribute(method.cls, method.name, method.original)
        return trace(tracer, root, *args, **kwargs)
    finally:
        originals.undo()


_fx_patch = Shared(lambda edits: edits.wrap(torch.fx.Tracer, "trace", _trace_originals))


def definition(cls: type, name: str) -> tuple[type, Any]:
    """The class from which `cls` has the member, and the member."""
    owner = next(base for base in cls.__mro__ if name in vars(base))
    return owner, vars(owner)[name]


def can_intercept(module: nn.Module, name: str = "forward") -> bool:
    """False where the method is set on the instance, or is no Python function."""
    cls, found = definition(type(module), name)
    is_function = inspect.isfunction(found.fget if isinstance(found, property) else found)
    return is_function and cls is not nn.Module and name not in vars(module)


def is_intercepted(module: nn.Module, feature: str, name: str = "forward") -> bool:
    if not hasattr(type(module), name):
        return False
    method = _methods.get(id(definition(type(module), name)[1]))
    return method is not None and feature in method.interceptors.get(id(module), ())


def intercept(
    module: nn.Module, name: str, feature: str, around: Around, edits: Edits, traced: Traced | None = None
) -> None:
    """Route this module's calls of the method through `around`, which must not refer to the module."""
    cls, found = definition(type(module), name)
    method = _methods.get(id(found)) or _Method(cls, name)
    _methods[id(method.installed)] = method
    instance = id(module)
    method.interceptors.setdefault(instance, {})[feature] = around
    method.link(instance)
    if traced:
        method.traced.append(traced)
        method.first_traced[:] = method.traced[:1]

    # Another object may get the id of a module that has died, so its entries go with it.
    references = [popping_ref(module, table) for table in (method.interceptors, method.chains)]

    def undo() -> None:
        if references[0]() is not None:
            del method.interceptors[instance][feature]
            method.link(instance)
        if traced:
            method.traced.remove(traced)
            method.first_traced[:] = method.traced[:1]
        if not method.interceptors and id(method.installed) in _methods:
            del _methods[id(method.installed)]
            method.edits.undo()

    edits.on_undo(undo)
