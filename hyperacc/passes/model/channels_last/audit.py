"""Decides whether a module's call may hold tensors in channels_last.

A function mode sees only torch's operators in its own thread. So before each call, everything that the
module's code can reach must be known: torch's operators, a few harmless helpers, and Python code that calls
only those and keeps its tensors in local variables. Anything else might hand a tensor to compiled code, or
leave it where another thread finds it.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from hyperacc.compat.torch import functions
from hyperacc.compat.torch.compiler import is_compiled
from hyperacc.compat.torch.modules import buffers_of, children_of, has_hooks, parameters_of
from hyperacc.passes.model.channels_last import known
from hyperacc.passes.model.channels_last.bytecode import summarize

#: A module that reaches more than this is not worth auditing at every call.
_MOST_VALUES = 50_000
_LOOK_UPS = ("__getattr__", "__getattribute__")


class _Unknown(Exception):
    """The message names what is not known to be safe."""


class Audit:
    """For one module. Between calls it keeps only names, so it holds nothing alive and misses no change."""

    def __init__(self) -> None:
        self._names: tuple[set[str], set[str]] = {"forward"}, set()

    def obstacle(self, root: nn.Module, arguments: Sequence[object]) -> str | None:
        """What is not known to be safe in this call, or None."""
        # Newly found code reads more attributes, also from the objects that were visited before it.
        before, after = None, self._names
        try:
            while before != after:
                walk = _Walk(*after)
                before, after = after, (walk.names, walk.names_of_user)
                walk.check(root, arguments)
        except _Unknown as unknown:
            return str(unknown)
        finally:
            self._names = after
        return None


class _Walk:
    """One visit to everything that a call can reach."""

    def __init__(self, names: set[str], names_of_user: set[str]) -> None:
        #: The attributes that the code reads. Any of them may be read from any object within reach.
        self.names = names.copy()
        #: Those that are read outside torch's own layers, which never write to a list of theirs.
        self.names_of_user = names_of_user.copy()
        self._visited_classes: set[type] = set()
        self._shares_container = self._fills_container = False

    def check(self, root: nn.Module, arguments: Sequence[object]) -> None:
        values = [*self._root_parts(root), *arguments, *self._tensor_methods(), nn.Module.__call__]
        seen: set[int] = set()
        for value in values:
            if (
                type(value) not in known.CONSTANTS
                and id(value) not in seen
                and id(value) not in known.safe_callables
            ):
                seen.add(id(value))
                values += self._parts(value)
                if len(values) > _MOST_VALUES:
                    raise _Unknown("more state than can be checked")
        may_fill = self._fills_container or not known.FILLING_METHODS.isdisjoint(self.names_of_user)
        if self._shares_container and may_fill:
            raise _Unknown("a list or dict that outlives the call")

    def _root_parts(self, root: nn.Module) -> list[Any]:
        """Unless its methods pass `self` on, the root's hooks and other methods cannot run in the call."""
        names, parts = ["forward"], []
        for name in names:
            for cls in type(root).__mro__:
                if cls is nn.Module and name == "forward":
                    continue
                member = known.unwrapped(vars(cls).get(name))
                parts.append(member)
                method = member.fget if type(member) is property else member
                if type(method) is not FunctionType:
                    continue
                summary = summarize(method.__code__)
                if cls is nn.Sequential and type(root) is cls and known.is_container_method(method):
                    parts += children_of(root).values()
                elif summary.passes_self or "forward" in summary.attributes_of_self:
                    return [root]
                names += summary.attributes_of_self.difference(names)
        if any(getattr(type(root), name) is not getattr(nn.Module, name) for name in _LOOK_UPS):
            return [root]
        return parts + self._state(root, set(names[1:]))

    def _parts(self, value: Any) -> Iterable[Any]:
        """What the code can get from the value. Raises unless the value itself is known."""
        cls = type(value)
        if cls is Tensor or cls is nn.Parameter:
            return self._named(vars(value), self.names) if vars(value) else ()
        if isinstance(value, nn.Module):
            return self._module_parts(value)
        if cls is FunctionType or cls is BuiltinFunctionType:
            return self._function_parts(value)
        if cls in (tuple, frozenset):
            return value
        if cls in known.MUTABLE:
            self._shares_container = True
            return [*value, *value.values()] if isinstance(value, dict) else value
        if cls is MethodType:
            return value.__func__, value.__self__
        if cls is functools.partial:
            return value.func, *value.args, *value.keywords.values()
        if cls is property:
            return (value.fget,)
        if cls is staticmethod:
            return (value.__func__,)
        if isinstance(value, type):
            return self._class_parts(value)
        if known.is_namespace(cls):
            return self._named(vars(value), self.names)
        if known.is_number(value):
            return ()
        if isinstance(value, Tensor | ModuleType) or not cls.__dictoffset__:
            raise _Unknown(f"an object of type {cls.__name__}")
        return *self._named(vars(value), self.names), *self._members(cls)

    def _module_parts(self, module: nn.Module) -> list[Any]:
        if has_hooks(module) or is_compiled(module):
            raise _Unknown(f"a hooked or compiled {type(module).__name__}")
        parts = self._state(module, self.names)
        if isinstance(module, known.MODULE_CONTAINERS):
            parts += *children_of(module).values(), *parameters_of(module).values()
        return parts + self._members(type(module))

    def _state(self, module: nn.Module, names: set[str]) -> list[Any]:
        tables = vars(module), children_of(module), parameters_of(module), buffers_of(module)
        return [part for table in tables if table for part in self._named(table, names)]

    def _named(self, table: Mapping[str, Any], names: set[str]) -> list[Any]:
        parts: list[Any] = []
        for name in names.intersection(table):
            if type(value := table[name]) in known.MUTABLE and name not in self.names_of_user:
                parts += [*value, *value.values()] if isinstance(value, dict) else value
            elif type(value) not in known.CONSTANTS:
                parts.append(value)
        return parts

    def _members(self, cls: type) -> list[Any]:
        """What an instance gets from its class. A compiled class has members of no known type."""
        if cls in self._visited_classes:
            return []
        parts = []
        for base in set(cls.__mro__[:-1]) - self._visited_classes:
            members = vars(base)
            if base is nn.Module:
                parts += self._named(members, self.names - known.CONVERSIONS - {"forward"})
            else:
                parts += self._named(members, self.names)
                parts += _special_methods(members)
        self._visited_classes.update(cls.__mro__)
        return parts

    def _tensor_methods(self) -> list[Any]:
        """Other libraries may have added to them."""
        members = vars(Tensor)
        methods = *_special_methods(members), *self._named(members, self.names)
        return [method for method in methods if type(method) is not MethodDescriptorType]

    def _class_parts(self, cls: type) -> list[Any]:
        """The code may call the class, so its constructor must be known too."""
        if known.is_torchs_layer(cls.__module__) and issubclass(cls, nn.Module) and cls is not nn.Module:
            return self._members(cls)
        if known.is_model_output(cls):
            return []
        raise _Unknown(f"the class {cls.__name__}")

    def _function_parts(self, function: Any) -> list[Any]:
        if (inner := known.unwrapped(function)) is not function:
            return [inner]
        if known.is_safe_function(function):
            return []
        if type(function) is not FunctionType:
            raise _Unknown(f"the compiled function {function.__qualname__}")
        summary = summarize(function.__code__)
        if summary.unknown_instruction:
            raise _Unknown(f"{summary.unknown_instruction} in {function.__qualname__}")
        names = set(summary.attributes)
        parts = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for path in summary.paths:
            value, rest = _resolve(function, path)
            parts.append(value)
            names.update(rest)
        if hidden := [name for name in names - self.names if functions.bypasses_modes(name)]:
            raise _Unknown(f"the attribute {min(hidden)} in {function.__qualname__}")
        self.names |= names
        if not known.is_torchs_layer(functions.home(function)):
            self.names_of_user |= names
            self._fills_container |= summary.may_fill_container
        return parts + self._named(vars(function), self.names)


def _special_methods(members: Mapping[str, Any]) -> Iterable[Any]:
    return filter(callable, map(members.get, known.special_methods(tuple(members))))


def _resolve(function: FunctionType, path: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
    """The first value along the path that is no Python module, and the attributes that follow it."""
    name, rest = path[0], path[1:]
    free = function.__code__.co_freevars
    try:
        if name == "__class__":  # for `super()`, whose classes are visited with the instance
            return None, rest
        if name in free:
            value = (function.__closure__ or ())[free.index(name)].cell_contents
        else:
            value = function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
        while isinstance(value, ModuleType) and rest:
            value, rest = vars(value)[rest[0]], rest[1:]
    except (KeyError, ValueError):
        raise _Unknown(f"the name {'.'.join(path)}") from None
    return value, rest
