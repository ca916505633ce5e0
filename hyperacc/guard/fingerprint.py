"""Keeps a replacement only while its original is what it was when the two were compared.

A fingerprint covers all that the original's code can read: its attributes, children, globals and closures.
Where some of that cannot be followed from call to call, there is no replacement.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.functions import home
from hyperacc.compat.torch.modules import buffers_of, children_of, has_hooks, parameters_of
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.forward_context import needs_original_ops
from hyperacc.guard import effects
from hyperacc.guard.policy import Policy
from hyperacc.runtime.interception import Around

_CONSTANTS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range, slice)
#: Their code and state are taken as fixed.
_LIBRARIES = ("torch", "math", "builtins", "typing", "abc", "functools", "logging", "warnings")
#: Their decorators compute what the function within does. Any other decorator's own code is followed.
_DECORATING = ("hyperacc", "torch", "transformers", "kernels", "mmcv", "mmengine")
#: Through these, code can read an attribute without naming it.
_REFLECTION = {"getattr", "vars", "globals", "__dict__", "attrgetter"}
_REFLECTION |= {"parameters", "buffers", "named_parameters", "named_buffers"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
#: The members of a class whose instances keep state outside their `__dict__`.
_COMPILED_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.MemberDescriptorType)
_DESCRIPTORS = (*_COMPILED_MEMBERS, types.GetSetDescriptorType, types.ClassMethodDescriptorType)
#: The special methods through which code reads an object without naming a method.
_OPERATORS = """call getitem getattr get iter next len contains bool int float index enter eq ne lt le gt ge
    add sub mul truediv pow matmul neg radd rsub rmul rtruediv rpow rmatmul missing"""
_SPECIAL_METHODS = frozenset(f"__{name}__" for name in _OPERATORS.split())
#: The most values that are followed in one container, tensor or array, and in all.
_MOST_ITEMS, _MOST_VALUES = 64, 4000


@functools.cache
def _is_library(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARIES


_KINDS = (
    nn.Module, types.FunctionType, types.ModuleType, type, dict, list, tuple, set, frozenset,
    types.MethodType, functools.partial, property, staticmethod, classmethod,
    Tensor, types.BuiltinFunctionType,
)  # fmt: skip
_LEAVES = frozenset({None, Tensor})


def _kind_of_class(cls: type) -> type | None:
    """How a value of this class is read. None for a constant."""
    return None if issubclass(cls, _CONSTANTS) else next((k for k in _KINDS if issubclass(cls, k)), object)


#: Every call of a replaced module asks this.
_kind: Callable[[Any], Any] = functools.lru_cache(maxsize=4096)(_kind_of_class)


@functools.lru_cache(maxsize=4096)
def _own_classes(classes: tuple[type, ...]) -> list[type]:
    return [cls for cls in classes if not _is_library(cls.__module__)]


@functools.lru_cache(maxsize=4096)
def _globals_and_imports(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that it may read from its globals, and the Python modules that it imports when it runs."""
    names, imported = set[str](), set[str]()
    for part in effects.with_nested(code):
        names.update(part.co_names, (c for c in part.co_consts if isinstance(c, str) and c.isidentifier()))
        imported.update(step.argval for step in dis.get_instructions(part) if step.opname == "IMPORT_NAME")
    return frozenset(names), frozenset(imported)


def _only_decorates(function: types.FunctionType) -> bool:
    return "__wrapped__" in vars(function) and home(function).partition(".")[0] in _DECORATING


def _function_parts(function: types.FunctionType) -> list[Any]:
    if _only_decorates(function):
        return [vars(function)["__wrapped__"]]
    if _is_library(function.__globals__.get("__name__")):
        return []
    names, imports = _globals_and_imports(function.__code__)
    scope = function.__globals__
    parts = [scope[name] for name in names if name in scope]
    if imports:
        parts += map(sys.modules.get, imports)
    if function.__defaults__:
        parts += function.__defaults__
    if function.__kwdefaults__:
        parts += function.__kwdefaults__.values()
    if function.__closure__:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            if name != "__class__":
                with contextlib.suppress(ValueError):  # not yet assigned
                    parts.append(cell.cell_contents)
    return parts


class Reach:
    """What a module or function can read. Children that have parameters count only by what it names."""

    def __init__(self, root: Any) -> None:
        self._names, self._ordered_names, self._reflects = {"forward"}, ["forward"], False
        children = root.named_children() if isinstance(root, nn.Module) else ()
        self._weighted = {name for name, child in children if any(True for _ in child.parameters())}
        known = 0
        while known < len(self._names):
            known = len(self._names)
            for value in self.values(root):
                self._names |= _names_read_by(value)
            self._names -= _MODULE_INTERNALS
            self._ordered_names = sorted(self._names)
            self._reflects = not _REFLECTION.isdisjoint(self._names)

    def values(self, root: Any) -> list[Any]:
        """The root and all that is within its reach, in an order that depends only on their structure."""
        found: list[Any] = [root]
        seen = {id(children_of(root).get(name)) for name in self._weighted} if self._weighted else set()
        for value in found:
            kind = None if type(value) is str else _kind(type(value))  # half of them are names
            if kind not in _LEAVES and id(value) not in seen and len(found) < _MOST_VALUES:
                seen.add(id(value))
                found += self._parts(value, kind, value is root)
        return found

    def _parts(self, value: Any, kind: type | None, is_root: bool) -> Iterable[Any]:
        if kind is nn.Module:
            return self._module_parts(value, is_root)
        if kind is types.FunctionType:
            parts = _function_parts(value)
            return parts + self._named(vars(value)) if vars(value) else parts
        if kind is types.BuiltinFunctionType:
            return () if isinstance(value.__self__, types.ModuleType | type) else (value.__self__,)
        if kind is types.ModuleType:
            return () if _is_library(value.__name__) else self._shared(vars(value))
        if kind is type:
            return [part for cls in _own_classes(value.__mro__) for part in self._shared(vars(cls))]
        if kind is dict:
            items = itertools.islice(dict.items(value), _MOST_ITEMS)
            return [len(value), *itertools.chain.from_iterable(items), *self._of_subclass(value, kind)]
        if kind in (list, tuple, set, frozenset):
            return [len(value), *itertools.islice(value, _MOST_ITEMS), *self._of_subclass(value, kind)]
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
        parts = [*self._read_from(_own_state(module)), type(module), type(module).forward]
        for name, child in children_of(module).items():
            parts += name, child
            if is_root and name in self._weighted and child is not None:
                parts += self._named(_own_state(child))
                for table in parameters_of(child), buffers_of(child):
                    if not self._names.isdisjoint(table):  # models look at a weight only for its dtype
                        parts += [table[key] for key in table if key in self._names and key != "weight"]
        for name, tensor in itertools.chain(parameters_of(module).items(), buffers_of(module).items()):
            # A replacement is given the weights at each call.
            is_given = is_root and tensor is not None and (name == "weight" or _is_stacked(tensor))
            is_read = self._reflects or name in self._names
            parts += name, tensor.dim() if is_given else tensor if is_read else None
        return parts

    def _of_subclass(self, value: Any, kind: type | None) -> Iterable[Any]:
        return () if type(value) is kind else (*self._attributes(value), type(value))

    def _shared(self, state: Any) -> list[Any]:
        """Of a class or a Python module. Code that computes a name may read any constant there."""
        parts = self._named(state)
        if self._reflects:
            parts += [v for name, v in state.items() if _kind(type(v)) is None and not name.startswith("__")]
        return parts

    def _attributes(self, value: Any) -> list[Any]:
        return self._read_from(vars(value) if type(value).__dictoffset__ else {})

    def _read_from(self, state: dict[str, Any]) -> list[Any]:
        if not self._reflects:
            return self._named(state)
        return [part for name in state if name not in _MODULE_INTERNALS for part in (name, state[name])]

    def _named(self, state: Any) -> list[Any]:
        parts: list[Any] = []
        for name in self._ordered_names:
            if name in state:
                parts += name, state[name]
        return parts


def _own_state(module: nn.Module) -> dict[str, Any]:
    """Its attributes, apart from the parameters, which FSDP lists there a second time during forward."""
    state, parameters = vars(module), parameters_of(module)
    if state.keys().isdisjoint(parameters):
        return state
    return {k: v for k, v in state.items() if k not in parameters or parameters[k] is not v}


def _is_stacked(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor) and tensor.dim() > 1


def _names_read_by(value: Any) -> frozenset[str]:
    """The attributes that a function names, or the special methods that a class has."""
    if isinstance(value, types.FunctionType) and not _only_decorates(value):
        return _globals_and_imports(value.__code__)[0]
    if isinstance(value, type):
        return _SPECIAL_METHODS.intersection(
            name for cls in _own_classes(value.__mro__) for name in vars(cls)
        )
    return frozenset({"__wrapped__"} if _is_cache(value) else ())


def _is_cache(value: object) -> bool:
    """True for the result of `functools.cache`."""
    return type(value).__module__ == "functools" and hasattr(value, "cache_info")


def is_generator(value: Any) -> bool:
    """True for a source of random numbers that no mode of torch's would stop."""
    owner = getattr(value, "__self__", value) if inspect.isroutine(value) else value
    is_numpys = type(owner).__module__.startswith("numpy.random")
    return is_numpys or isinstance(owner, random.Random | torch.Generator)


_KEPT_WHOLE = frozenset({None, type, types.ModuleType, types.BuiltinFunctionType})


def _fingerprint(value: Any, kind: type, root: object) -> object:
    """Stands for the value without its parts. It refers to no instance, so it keeps no model alive."""
    if kind is nn.Module:
        # The module's own hooks run around a replacement. Those of a child that it skips would not.
        if value is root:
            return type(value)
        return type(value), has_hooks(value), value.training == getattr(root, "training", value.training)
    if kind is types.FunctionType:
        return () if _only_decorates(value) else value.__code__
    if kind is Tensor:
        return (value.dtype, value.tolist()) if _is_readable(value) else (id(value), version_counter(value))
    if _is_array(value):
        return value.shape, value.flat[:_MOST_ITEMS].tobytes()
    return type(value)


def _is_readable(tensor: Tensor) -> bool:
    """Writes through `.data` or NumPy leave the version counter alone, so only the values tell."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    # A replacement would give a tensor that it is not handed no gradient.
    return is_plain and tensor.numel() <= _MOST_ITEMS and not tensor.requires_grad


def _is_array(value: object) -> bool:
    return type(value).__module__ == "numpy" and hasattr(type(value), "flat")


def _is_followed(value: Any) -> bool:
    """Whether every change of the value itself shows in its fingerprint or its parts."""
    cls, kind = type(value), _kind(type(value))
    if kind is Tensor:
        return _is_readable(value)
    if kind in (dict, list, tuple, set, frozenset):
        return len(value) <= _MOST_ITEMS
    if kind is not object or cls is types.SimpleNamespace or _is_cache(value):
        return True
    if _is_array(value):
        return value.size <= _MOST_ITEMS and not value.dtype.hasobject
    is_code = isinstance(value, _DESCRIPTORS) or (cls.__module__.startswith("numpy") and callable(value))
    members = (member for base in cls.__mro__[:-1] for member in vars(base).values())
    return (
        is_code
        or cls.__module__ == "typing"
        or not any(isinstance(member, _COMPILED_MEMBERS) for member in members)
    )


def _is_own_function(value: Any) -> bool:
    if not isinstance(value, types.FunctionType) or _only_decorates(value):
        return False
    return not _is_library(value.__globals__.get("__name__"))


class Fingerprint:
    """Everything that the code of a module or function could read when this was made."""

    def __init__(self, root: object) -> None:
        self._reach = Reach(root)
        self.values = self._values(root)
        values = self._reach.values(root)
        # `matches` must notice every change. A value that outgrows this changes its fingerprint as it does.
        is_followed = len(values) < _MOST_VALUES and all(map(_is_followed, values))
        codes = [value.__code__ for value in values if _is_own_function(value)]
        #: Code that changes state cannot be probed, and a replacement would leave that change out.
        self.is_complete = is_followed and not effects.may_change_python_state(codes, values)

    def matches(self, root: object) -> bool:
        return self._values(root) == self.values

    def _values(self, root: Any) -> list[Any]:
        values = self._reach.values(root)
        return [
            v if type(v) is str or (k := _kind(type(v))) in _KEPT_WHOLE else _fingerprint(v, k, root)
            for v in values
        ]


UNFOLLOWED = "it changes state, or reads more than can be followed"
#: A module whose settings follow a schedule is examined in this many states, and is stock in the others.
_MOST_STATES = 8


class StateCheck:
    """Stands before one module's `forward`. `examine` gives an interceptor for the module as it is now."""

    def __init__(
        self,
        fingerprint: Fingerprint,
        around: Around,
        examine: Callable[[nn.Module], Around | None],
        policy: Policy,
    ) -> None:
        self._examine, self._policy = examine, policy
        #: The state that held last comes first.
        self._states: list[tuple[Fingerprint, Around | None]] = [(fingerprint, around)]

    def __call__(
        self, proceed: Callable[..., object], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> object:
        around = None if needs_original_ops() else self.interceptor(module)
        return (
            proceed(module, *args, **kwargs) if around is None else around(proceed, module, *args, **kwargs)
        )

    def interceptor(self, module: nn.Module) -> Around | None:
        """The one for the module as it is now, or None if it must run as it is."""
        states = self._states
        for index, (fingerprint, around) in enumerate(states):
            if fingerprint.matches(module):
                if index:
                    self._states = [states[index], *states[:index], *states[index + 1 :]]
                return around
        around = None
        if len(states) < _MOST_STATES:
            fingerprint = Fingerprint(module)
            around = self._examine(module) if fingerprint.is_complete else None
            self._states = [(fingerprint, around), *states]
        if around is None:
            self._policy.outcome.waiting = False
            self._policy.outcome.note(
                f"{type(module).__name__} is hooked or was changed, so it runs as it is"
            )
        return around


class FunctionStateCheck:
    """The fingerprint is taken at a function's first call. Whenever it differs, the original runs."""

    def __init__(self, label: str, policy: Policy) -> None:
        self._label, self._policy = label, policy
        self._fingerprint: Fingerprint | None = None

    def holds(self, function: Callable[..., object]) -> bool:
        if self._fingerprint is None:
            self._fingerprint = Fingerprint(function)
        if not self._fingerprint.is_complete:
            self._policy.outcome.waiting = False
            self._policy.outcome.note(f"{self._label} runs as it is, because {UNFOLLOWED}")
            return False
        if not self._fingerprint.matches(function):
            self._policy.outcome.note(f"{self._label} was changed, so it runs as it is")
            return False
        return True
