"""Where a thread is in a model's call, and what has been decided there.

Features learn of each other only through `context`. An activation checkpoint runs a part of the forward pass
again during backward, often on another thread and long after the model's call has returned. That
recomputation must take the same kernels and graphs as the first run, so it gets the first run's context back.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from hyperacc.compat import missing
from hyperacc.compat.torch import checkpoint, compiler, modes
from hyperacc.runtime.edits import Edits, Shared

Decision = TypeVar("Decision")


@dataclass(eq=False, slots=True)
class _Entry:
    """One decision on a tape. Entries point forwards, so those that no checkpoint can reach are freed."""

    decision: Any = None
    following: _Entry | None = None


def _new_tapes() -> dict[str, _Entry]:
    return {"blocks": _Entry(), "plans": _Entry(), "operators": _Entry(), "kept": _Entry()}


class ForwardContext(threading.local):
    #: The guard is running an original or a replacement for itself, and the job must notice nothing.
    in_probe = False
    #: The features and watchers whose outermost call is in progress. See `outermost_call`.
    entered: frozenset[object] = frozenset()
    #: `compile` may compile the modules that are called from here.
    compiles = False
    #: The call that Dynamo has captured, while that runs. Nothing within it is captured again.
    capture: Any = None
    #: Within a captured call that is packed: its stand-ins, and whether its weights may be shared.
    packed_call: Any = None
    #: Within its graph: the inputs from which the packed ones are gathered.
    packed_inputs: Any = None
    #: Within a model's call whose examples begin alike: the `Prefixes` that `shared_prefix` asks to merge.
    prefixes: Any = None
    #: Inside a channels_last region: gives a context manager in which all tensors have stock's layout.
    stock_layout: Callable[[], AbstractContextManager[object]] | None = None
    #: One of torch's checkpoints is repeating its forward pass.
    is_recomputing = False
    #: Foreign torch modes that count although they are not on torch's stack, as a forward pass's do in its
    #: recomputation. It is negative for those that are on the stack and do not count.
    missing_modes = 0

    def __init__(self) -> None:
        #: For each topic of `decided`, the latest entry that this thread has written or read.
        self.tapes = _new_tapes()


context = ForwardContext()


class updated:
    """Gives fields of the context other values for the length of a `with` statement."""

    __slots__ = ("_before", "_changes")

    def __init__(self, **changes: object) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._before = {name: getattr(context, name) for name in self._changes}
        vars(context).update(self._changes)

    def __exit__(self, *_: object) -> None:
        vars(context).update(self._before)


def outermost_call(owner: object, **changes: object) -> updated:
    """Within it, `owner in context.entered` tells the owner that a call is not the outermost one."""
    return updated(entered=context.entered | {owner}, **changes)


def needs_original_ops() -> bool:
    """True where the model's own operators must run, because something is looking at them.

    That is a probe of ours, a tracer (Dynamo, `torch.func`, `torch.jit.trace`) or someone else's torch mode.
    """
    if compiler.in_dynamo() or context.in_probe or modes.is_transformed():
        return True
    if latest_call.had_foreign_mode is not None and modes.in_backward() and not context.is_recomputing:
        return latest_call.had_foreign_mode  # another library's checkpoint, which restores no context
    return modes.foreign_modes() + context.missing_modes > 0


def is_checkpointed() -> bool:
    """True in a checkpoint's recomputation, and in its forward pass if that has gradients."""
    is_reentrant = torch.is_grad_enabled() and checkpoint.awaits_backward()
    return modes.in_checkpoint() or modes.in_backward() or is_reentrant


def decided(topic: str, decide: Callable[[], Decision]) -> Decision:
    """The result of `decide()`. A recomputation gets its forward pass's results instead, in their order."""
    latest = context.tapes[topic]
    if latest.following is None or not context.is_recomputing:
        latest.following = _Entry(decide())
    context.tapes[topic] = latest.following
    return latest.following.decision


def outside_recomputation() -> updated:
    """For work that only one of a checkpoint's two runs may do. Its decisions are on no tape."""
    return updated(tapes=_new_tapes(), is_recomputing=False, missing_modes=0)


def _with_present_context(function: Callable[..., Any]) -> Callable[..., Any]:
    """Called as a checkpoint begins its forward pass. The result is what it will recompute with."""
    fields = {name: getattr(context, name) for name in ("in_probe", "entered", "compiles", "capture")}
    tapes, modes_then = dict(context.tapes), modes.foreign_modes() + context.missing_modes

    def recompute(*args: Any, **kwargs: Any) -> Any:
        missing_modes = modes_then - modes.foreign_modes()
        with updated(**fields, tapes=dict(tapes), missing_modes=missing_modes, is_recomputing=True):
            return function(*args, **kwargs)

    return recompute


_checkpoints = Shared(lambda edits: checkpoint.bind_recomputation(edits, _with_present_context))


def restore_in_recomputations(edits: Edits) -> None:
    if not missing("checkpoints"):
        _checkpoints.acquire(edits)


class _LatestCall:
    """What is known of the latest forward pass, for a feature that must repeat itself in any checkpoint."""

    #: None while no model's calls go through `around`.
    had_foreign_mode: bool | None = None

    def around(self, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not (context.in_probe or modes.in_backward()):
            self.had_foreign_mode = modes.foreign_modes() > 0
        return proceed(*args, **kwargs)

    def forget(self) -> None:
        self.had_foreign_mode = None


latest_call = _LatestCall()
