"""What can be told about a module before running it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

from torch import nn

from hyperacc.compat.torch.modules import TABLES, children_of, has_hooks, has_only_idle_zero3_hooks
from hyperacc.guard.fingerprint import Fingerprint, Reach, is_generator

_Found = TypeVar("_Found")


def once_for_equals(identify: Callable[[nn.Module], _Found]) -> Callable[[nn.Module], _Found]:
    """Modules whose code can read the same, and whose parameters have equal shapes, share one answer."""
    known: list[tuple[object, _Found]] = []

    def remembering(module: nn.Module) -> _Found:
        state = Fingerprint(module).values, [p.shape for p in module.parameters()]
        for other, found in known:
            if state == other:
                return found
        known.append((state, found := identify(module)))
        return found

    return remembering


def can_probe(module: nn.Module) -> bool:
    """False if running the module might draw from Python's, NumPy's or its own generator."""
    return not any(map(is_generator, Reach(module).values(module)))


def can_examine(module: nn.Module) -> bool:
    """False also if running it might change state in which we would not see the change."""
    return can_probe(module) and Fingerprint(module).is_complete


def shallow_copy(module: nn.Module, /, **parameters: object) -> nn.Module:
    """A shallow twin with other parameters or children. Running it leaves the module alone."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        is_own_container = type(value) in (list, dict, set) and not name.startswith("_")
        vars(twin)[name] = value.copy() if is_own_container else value
    vars(twin).pop("forward", None)  # it is bound to the module
    vars(twin).update(parameters)  # found before nn.Module looks among its registered parameters
    return twin


def copy_with_children(module: nn.Module) -> nn.Module:
    """A twin of the module and of all within it, on the same tensors."""
    twin = shallow_copy(module, **{table: vars(module)[table].copy() for table in TABLES})
    for name, child in children_of(module).items():
        children_of(twin)[name] = None if child is None else copy_with_children(child)
    return twin


def required_arguments(function: Callable[..., object]) -> int | None:
    """How many arguments a call must pass, or None if the signature cannot be read."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return sum(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def can_take(function: Callable[..., object], count: int) -> bool:
    """Whether it can be called with so many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def takes_one_input(module: nn.Module) -> bool:
    return required_arguments(type(module).forward) == 2


def has_effects(module: nn.Module) -> Callable[[], bool]:
    """Tells later whether running the module has changed anything, which a replacement would not do."""
    before, fingerprint = dict(vars(module)), Fingerprint(module)

    def changed() -> bool:
        after = vars(module)
        same = after.keys() == before.keys() and all(after[name] is before[name] for name in before)
        return not (same and fingerprint.matches(module))

    return changed


def functions_of(module: nn.Module) -> Iterator[FunctionType]:
    """The Python functions of the module's own classes, without their decorators."""
    for cls in type(module).__mro__:
        if cls is not nn.Module and issubclass(cls, nn.Module):
            for member in vars(cls).values():
                if inspect.isfunction(member) and inspect.isfunction(inner := inspect.unwrap(member)):
                    yield inner


def functions_within(model: nn.Module) -> list[FunctionType]:
    """`functions_of` every class of module in the model, each once."""
    one_of_each = {type(module): module for module in model.modules()}.values()
    return list(dict.fromkeys(function for module in one_of_each for function in functions_of(module)))


def globals_used(model: nn.Module) -> Iterator[tuple[ModuleType, str, Any]]:
    """The Python module, name and value of each global that the model's own code refers to."""
    callers = functions_within(model)
    used = {(f.__globals__.get("__name__", ""), name) for f in callers for name in f.__code__.co_names}
    for home, name in sorted(used):
        if (owner := sys.modules.get(home)) and not home.startswith("torch.") and name in vars(owner):
            yield owner, name, vars(owner)[name]


def names_used(module: nn.Module) -> set[str]:
    """The globals and attributes that the module's code names."""
    return {name for function in functions_of(module) for name in function.__code__.co_names}


def mentions(module: nn.Module, *words: str) -> bool:
    """True if the module's code names one of the words. It keeps probes away from unrelated code."""
    return any(word in name.lower() for name in names_used(module) for word in words)


def is_stateless(module: nn.Module) -> bool:
    return next(module.parameters(), None) is None and next(module.buffers(), None) is None


class _Stub:
    """Stands for a child module: calls go to `answer`, and attributes to the child."""

    __slots__ = ("_answer", "_child")

    def __init__(self, child: nn.Module, answer: Callable[..., Any]) -> None:
        self._child, self._answer = child, answer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)


def with_stubs(module: nn.Module, answers: dict[str, Callable[..., Any]]) -> nn.Module:
    """A twin whose named children give these answers, which shows what the module computes between them."""
    # ZeRO-3's hooks record each call, and ranks must make the same ones.
    unhooked = {
        name: child.forward for name, child in module.named_children() if has_only_idle_zero3_hooks(child)
    }
    stubs = {name: _Stub(getattr(module, name), answer) for name, answer in (unhooked | answers).items()}
    return shallow_copy(module, **stubs)


class Trace(NamedTuple):
    result: object
    #: Each child's one input, in the order of the calls.
    inputs: dict[str, Any]


def trace(module: nn.Module, outputs: dict[str, Any], *inputs: Any, training: bool = True) -> Trace | None:
    """Run the module with the named children returning `outputs`.

    Returns None if it raises, sets an attribute, or does not call each child exactly once.
    """
    received: list[tuple[str, Any]] = []

    def answer(name: str) -> Callable[[Any], Any]:
        def record(value: Any) -> Any:
            received.append((name, value))
            return outputs[name]

        return record

    if not can_examine(module):
        return None
    twin = with_stubs(module, {name: answer(name) for name in outputs})
    twin.training = training
    changed = has_effects(twin)
    try:
        result = twin.forward(*inputs)
    except Exception:
        return None
    once_each = sorted(name for name, _ in received) == sorted(outputs)
    return Trace(result, dict(received)) if once_each and not changed() else None


def can_bypass(child: nn.Module) -> bool:
    """False for a child that we would skip although it is hooked or drops values."""
    return not any(has_hooks(part) or getattr(part, "p", 0) for part in child.modules())


def eps_names(module: nn.Module) -> list[str]:
    state = vars(module).items()
    return [name for name, value in state if "eps" in name.lower() and isinstance(value, float | int | None)]
