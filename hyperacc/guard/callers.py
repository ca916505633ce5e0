"""What the code that called a patched function is about to do with the result."""

import dis
import functools
import inspect
from types import CodeType

#: Through these, code can read a local variable that it does not name.
_READ_ANY_LOCAL = frozenset({"locals", "vars", "eval", "exec", "breakpoint", "f_locals"})


def drops_second_of_pair() -> bool:
    """True if the nearest caller outside hyperacc is at `a, unused = call(...)` or `call(...)[0]`."""
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).startswith("hyperacc."):
        frame = frame.f_back
    return frame is not None and _drops_second(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _drops_second(code: CodeType, offset: int) -> bool:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # A frame's offset may lie in the cache that follows its instruction.
    call = max(i for i, step in enumerate(steps) if step.offset <= offset)
    if not steps[call].opname.startswith("CALL"):
        return False
    first, *rest = steps[call + 1 : call + 4]
    if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(first.argval) is int and first.argval == 0:
        return rest[0].opname == "BINARY_SUBSCR" or (rest[0].opname, rest[0].argrepr) == ("BINARY_OP", "[]")
    if (first.opname, first.argval) != ("UNPACK_SEQUENCE", 2):
        return False
    uses = [use for step in rest for use in _uses_of_locals(step)][:2]
    if [is_store for _, is_store in uses] != [True, True] or not _READ_ANY_LOCAL.isdisjoint(code.co_names):
        return False
    is_read = (uses[1][0], False) in [use for step in steps for use in _uses_of_locals(step)]
    return not is_read


def _uses_of_locals(step: dis.Instruction) -> list[tuple[str | None, bool]]:
    """Each local variable that the instruction names, and whether it stores it. Any other has None.

    From Python 3.13 on, one instruction may do the work of two, as STORE_FAST_LOAD_FAST does.
    """
    if step.opcode not in dis.haslocal:
        return [(None, False)]
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    actions = step.opname.split("FAST")
    return [(name, action.endswith("STORE_")) for name, action in zip(names, actions, strict=False)]
