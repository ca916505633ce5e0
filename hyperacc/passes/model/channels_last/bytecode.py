"""What a function's bytecode shows without running it: the names that it reads, and what it can write."""

from __future__ import annotations

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType

from hyperacc.guard.effects import with_nested

#: An instruction, and the attributes that are then read from its result.
Expression = tuple[dis.Instruction, list[str]]

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE")
#: Python 3.11 begins each call with PRECALL.
_CALLS = ("PRECALL",) if "PRECALL" in dis.opmap else ("CALL_FUNCTION", "CALL")
#: The instructions that use a name and are known only to read it.
_NAME_LOADS = frozenset({*_ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_SUPER_ATTR"})


@dataclass
class Summary:
    """One function, with the lambdas, comprehensions and functions that are defined within it."""

    #: The globals and closure variables that it reads, each followed by the attributes taken from it.
    paths: set[tuple[str, ...]] = field(default_factory=set)
    #: The attributes that it reads from anything else, and those among them of its first argument.
    attributes: set[str] = field(default_factory=set)
    attributes_of_self: set[str] = field(default_factory=set)
    #: It uses its first argument other than to read an attribute.
    passes_self: bool = False
    #: It has `a[i] = b` or an operator such as `+=`, which can put a value into a container.
    may_fill_container: bool = False
    #: Its first instruction that is not known to leave attributes, globals and closures alone.
    unknown_instruction: str | None = None


@functools.lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    summary = Summary()
    first = code.co_varnames[0] if code.co_argcount else None
    summary.passes_self = first is None or "__class__" in code.co_freevars  # as `super()` does
    for part in with_nested(code):
        for instruction, attributes in _expressions(part):
            _add(summary, instruction, attributes, first, code.co_freevars)
    return summary


def _expressions(code: CodeType) -> list[Expression]:
    found: list[Expression] = []
    for step in dis.get_instructions(code):
        # After a jump, as in `(a if c else b).name`, the attribute may be another value's.
        if step.opname in _ATTRIBUTE_LOADS and not step.is_jump_target:
            found[-1][1].append(step.argval)
        elif step.opname != "EXTENDED_ARG" or step.is_jump_target:
            found.append((step, []))
        if step.opname in _CALLS:
            _simplify_call(found, step.arg or 0)
    return found


def _simplify_call(found: list[Expression], count: int) -> None:
    """Rewrites the call that `found` ends with, if it is a plain use of `getattr` or `isinstance`.

    `getattr(x, "name", None)` becomes `x.name`. `isinstance(x, (A, B))` becomes a call without its classes,
    which are never instantiated there.
    """
    last = found[-2][0]
    is_tuple = last.opname == "BUILD_TUPLE"
    start = len(found) - 2 - count - (last.arg or 0 if is_tuple else 0)
    if count < 2 or start < 0 or any(step.is_jump_target for step, _ in found[start + 1 :]):
        return
    (function, attributes), subject, *rest = found[start : -2 if is_tuple else -1]
    if function.opname != "LOAD_GLOBAL" or attributes or subject[0].opname not in _LOCAL_LOADS:
        return
    operations = {step.opname for step, _ in rest}
    if function.argval == "isinstance" and operations == {"LOAD_GLOBAL"}:
        del found[start + 2 : -1]
    elif function.argval == "getattr" and operations == {"LOAD_CONST"} and not is_tuple:
        subject[1].append(str(rest[0][0].argval))
        found[start:] = [subject, found[-1]]


def _add(
    summary: Summary, step: dis.Instruction, attributes: list[str], first: str | None, free: tuple[str, ...]
) -> None:
    name, operation = step.argval, step.opname
    is_bare = not attributes
    if attributes[-2:] == ["__class__", "__name__"]:  # only a string, for a message
        attributes = attributes[:-2]
    is_free = step.opcode in dis.hasfree and name in free
    if operation == "LOAD_GLOBAL" or (is_free and operation == "LOAD_DEREF"):
        summary.paths.add((name, *attributes))
        return
    summary.attributes.update(attributes)
    if operation in (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR"):
        summary.attributes.add(name)
    if "LOAD_FAST" in operation or operation == "LOAD_DEREF":
        # From Python 3.13 on, one instruction may handle two variables.
        *others, last = name if isinstance(name, tuple) else (name,)
        summary.passes_self |= first in others or (last == first and is_bare)
        if last == first:
            summary.attributes_of_self.update(attributes[:1])
    is_in_place = operation.startswith("INPLACE_") or (operation == "BINARY_OP" and "=" in step.argrepr)
    summary.may_fill_container |= is_in_place or operation in _ITEM_STORES
    uses_name = step.opcode in dis.hasname and operation not in _NAME_LOADS
    if uses_name or (is_free and not operation.startswith("LOAD_")) or operation == "MATCH_CLASS":
        summary.unknown_instruction = summary.unknown_instruction or f"{operation} {name}"
