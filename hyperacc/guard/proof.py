"""Keeps a replacement only while its original is what it was proved to be.

A proof rests on premises, all that the code can read: its attributes, children, globals and closures.
"""

import contextlib
import functools
import inspect
import itertools
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.modules import buffers_of, children_of, forward_hooks, has_hooks, parameters_of
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.guard import probe
from hyperacc.guard.policy import Policy
from hyperacc.runtime.interception import Around

_CONSTANTS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range, slice)
#: Their code and state are taken as fixed.
_LIBRARIES = ("torch", "math", "builtins", "typing", "abc", "collections", "functools", "logging", "warnings")
#: Through these, code can read an attribute without naming it.
_REFLECTION = {"getattr", "vars", "__dict__"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MOST_ITEMS, _MOST_VALUES = 64, 4000


@functools.cache
def _is_library(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARIES


_KINDS = (
    nn.Module, types.FunctionType, types.ModuleType, type, dict, list, tuple, set, frozenset,
    types.MethodType, functools.partial, property, staticmethod, classmethod,
    Tensor, types.BuiltinFunctionType,
)  # fmt: skip
_LEAVES = frozenset({None, Tensor, types.BuiltinFunctionType})


def _kind_of_class(cls: type) -> type | None:
    """How a value of this class is read. None for a constant."""
    return None if issubclass(cls, _CONSTANTS) else next((k for k in _KINDS if issubclass(cls, k)), object)


#: Every call of a replaced module asks this.
_kind: Callable[[Any], Any] = functools.lru_cache(maxsize=4096)(_kind_of_class)


@functools.lru_cache(maxsize=4096)
def _own_classes(classes: tuple[type, ...]) -> list[type]:
    return [cls for cls in classes if not _is_library(cls.__module__)]


def _code_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_names(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(_code_names(code))


def _function_parts(function: types.FunctionType) -> list[Any]:
    if wrapped := vars(function).get("__wrapped__"):
        return [wrapped]
    if _is_library(function.__module__):
        return []
    scope = function.__globals__
    parts = [scope[name] for name in _names_in(function.__code__) if name in scope]
    if function.__closure__:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            if name != "__class__":
                with contextlib.suppress(ValueError):  # not yet assigned
                    parts.append(cell.cell_contents)
    return parts


class Reach:
    """What a module or function can read. Children that have parameters count only by what it names."""

    def __init__(self, root: Any, *, hooks: bool = False) -> None:
        self._hooks = hooks
        self._names, self._reflects = {"forward"}, False
        children = root.named_children() if isinstance(root, nn.Module) else ()
        self._weighted = {name for name, child in children if any(True for _ in child.parameters())}
        known = 0
        while known < len(self._names):
            known = len(self._names)
            functions = [value for value in self.values(root) if inspect.isfunction(value)]
            self._names.update(*(_names_in(inspect.unwrap(f).__code__) for f in functions if _has_code(f)))
            self._names -= _MODULE_INTERNALS
            self._reflects = not _REFLECTION.isdisjoint(self._names)

    def values(self, root: Any) -> list[Any]:
        """The root and all that is within its reach, in an order that depends only on their structure."""
        found: list[Any] = [root, *forward_hooks(root)] if self._hooks else [root]
        seen = {id(children_of(root).get(name)) for name in self._weighted} if self._weighted else set()
        for value in found:
            kind = _kind(type(value))
            if kind not in _LEAVES and id(value) not in seen and len(found) < _MOST_VALUES:
                seen.add(id(value))
                found += self._parts(value, kind, value is root)
        return found

    def _parts(self, value: Any, kind: type | None, is_root: bool) -> Iterable[Any]:
        if kind is nn.Module:
            return self._module_parts(value, is_root)
        if kind is types.FunctionType:
            return _function_parts(value)
        if kind is types.ModuleType:
            return () if _is_library(value.__name__) else self._named(vars(value))
        if kind is type:
            return [part for cls in _own_classes(value.__mro__) for part in self._named(vars(cls))]
        if kind is dict:
            return [part for item in itertools.islice(dict.items(value), _MOST_ITEMS) for part in item]
        if kind in (list, tuple, set, frozenset):
            return [len(value), *itertools.islice(value, _MOST_ITEMS)]
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if kind is property:
            return (value.fget,)
        if kind in (staticmethod, classmethod):
            return (value.__func__,)
        return *self._attributes(value), type(value)

    def _module_parts(self, module: nn.Module, is_root: bool) -> list[Any]:
        parts = [*self._attributes(module), type(module), type(module).forward]
        for name, child in children_of(module).items():
            parts += name, child
            if is_root and name in self._weighted and child is not None:
                parts += self._named(vars(child))
        for name, tensor in itertools.chain(parameters_of(module).items(), buffers_of(module).items()):
            # A replacement is given the weights at each call.
            is_given = is_root and tensor is not None and (name == "weight" or _is_stacked(tensor))
            parts += name, tensor.dim() if is_given else tensor
        return parts

    def _attributes(self, value: Any) -> list[Any]:
        state = vars(value) if type(value).__dictoffset__ else {}
        if not self._reflects:
            return self._named(state)
        return [part for name in state if name not in _MODULE_INTERNALS for part in (name, state[name])]

    def _named(self, state: Any) -> list[Any]:
        parts: list[Any] = []
        for name in sorted(state.keys() & self._names):
            parts += name, state[name]
        return parts


def _is_stacked(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor) and tensor.dim() > 1


def _has_code(function: Any) -> bool:
    return inspect.isfunction(inspect.unwrap(function))


def is_generator(value: Any) -> bool:
    """True for a source of random numbers that no mode of torch's would stop."""
    owner = getattr(value, "__self__", value) if inspect.isroutine(value) else value
    is_numpys = type(owner).__module__.startswith("numpy.random")
    return is_numpys or isinstance(owner, random.Random | torch.Generator)


_SMALL = 64
_KEPT_WHOLE = frozenset({None, type, types.ModuleType, types.BuiltinFunctionType})


def _fingerprint(value: Any, kind: type, root: object) -> object:
    """Stands for the value without its parts. It refers to no instance, so it keeps no model alive."""
    if kind is nn.Module:
        # The module's own hooks run around a replacement. Those of a child that it skips would not.
        if value is root:
            return type(value)
        return type(value), has_hooks(value), value.training == getattr(root, "training", value.training)
    if kind is types.FunctionType:
        return () if "__wrapped__" in vars(value) else value.__code__
    if kind is Tensor:
        readable = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.numel() <= _SMALL
        return value.tolist() if readable else (id(value), version_counter(value))
    if type(value).__module__ == "numpy" and hasattr(type(value), "flat"):
        return value.flat[:_SMALL].tobytes()
    return type(value)


class Premises:
    """Everything that the code of a module or function could read when this was made."""

    def __init__(self, root: object) -> None:
        self._reach = Reach(root)
        self.fingerprints = self._fingerprints(root)

    def hold(self, root: object) -> bool:
        return self._fingerprints(root) == self.fingerprints

    def _fingerprints(self, root: Any) -> list[Any]:
        values = self._reach.values(root)
        return [v if (k := _kind(type(v))) in _KEPT_WHOLE else _fingerprint(v, k, root) for v in values]


#: A module whose settings follow a schedule is examined in this many states, and is stock in the others.
_MOST_STATES = 8


class Proof:
    """Stands before one module's `forward`. `examine` gives an interceptor for the module as it is now."""

    def __init__(
        self, module: nn.Module, around: Around, examine: Callable[[nn.Module], Around | None], policy: Policy
    ) -> None:
        self._examine, self._policy = examine, policy
        #: The state that held last comes first.
        self._states: list[tuple[Premises, Around | None]] = [(Premises(module), around)]

    def __call__(
        self, proceed: Callable[..., object], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> object:
        around = None if probe.must_be_stock() else self._interceptor(module)
        return (
            proceed(module, *args, **kwargs) if around is None else around(proceed, module, *args, **kwargs)
        )

    def _interceptor(self, module: nn.Module) -> Around | None:
        states = self._states
        for index, (premises, around) in enumerate(states):
            if premises.hold(module):
                if index:
                    self._states = [states[index], *states[:index], *states[index + 1 :]]
                return around
        around = self._examine(module) if len(states) < _MOST_STATES else None
        if len(states) < _MOST_STATES:
            self._states = [(Premises(module), around), *states]
        if around is None:
            self._policy.outcome.waiting = False
            self._policy.outcome.note(
                f"{type(module).__name__} is hooked or was changed, so it runs as it is"
            )
        return around


class FunctionProof:
    """A function is proved at its first call. It runs as it is whenever it would read anything else."""

    def __init__(self, label: str, policy: Policy) -> None:
        self._label, self._policy = label, policy
        self._premises: Premises | None = None

    def holds(self, function: Callable[..., object]) -> bool:
        if probe.must_be_stock():
            return False
        if self._premises is None:
            self._premises = Premises(function)
        elif not self._premises.hold(function):
            self._policy.outcome.note(f"{self._label} was changed, so it runs as it is")
            return False
        return True
