"""Carries a thread's state from a checkpointed region's forward pass into its recomputation."""

import threading
from collections.abc import Callable
from typing import Any

from hyperacc.compat import Private
from hyperacc.compat.torch.modes import graph_task_id
from hyperacc.runtime.edits import Edits, Shared

Function = Callable[..., Any]
Binder = Callable[[Function], Function]

_NEEDED_BY = "checkpoints", "compile", "recompute", "recomputation costs"
_FRAME = Private("torch.utils.checkpoint", "_CheckpointFrame", *_NEEDED_BY)
_REENTRANT = Private("torch.utils.checkpoint", "CheckpointFunction.run_function", *_NEEDED_BY)
_present_group = Private("torch.utils.checkpoint", "GraphExecGroup._get_current_group", since="2.10").get()


class _Thread(threading.local):
    #: The autograd nodes of the reentrant checkpoints whose forward pass this thread is in.
    nodes: tuple[Any, ...] = ()


_thread = _Thread()


def awaits_backward() -> bool:
    """True in the forward pass of just one reentrant checkpoint, if a gradient can reach that."""
    return len(_thread.nodes) == 1 and any(node for node, _ in _thread.nodes[0].next_functions)


def keep_until_backward(value: object) -> None:
    """Where `awaits_backward`: the value lives as long as the checkpoint's autograd node."""
    vars(_thread.nodes[0]).setdefault("hyperacc_kept", []).append(value)


def present_backward() -> object:
    """A non-reentrant checkpoint is recomputed once for each value of this. None outside backward."""
    task = graph_task_id()
    return (_present_group and _present_group()) or (None if task == -1 else task)


def bind_recomputation(edits: Edits, bind: Binder) -> None:
    """Call `bind(function)` as each of torch's checkpointed regions begins, and recompute with its result."""
    edits.append(_patch.acquire(edits), bind)


def _install(edits: Edits) -> list[Binder]:
    binders: list[Binder] = []

    def bound(function: Function) -> Function:
        for bind in binders:
            function = bind(function)
        return function

    def frame_made(init: Function, frame: object, recompute: Function, /, *args: Any, **kwargs: Any) -> None:
        init(frame, bound(recompute), *args, **kwargs)

    def reentrant_forward(forward: Function, ctx: Any, function: Function, /, *args: Any) -> Any:
        recompute, outer = bound(function), _thread.nodes
        _thread.nodes = (*outer, ctx)
        try:
            result = forward(ctx, function, *args)
        finally:
            _thread.nodes = outer
        ctx.run_function = recompute
        return result

    edits.wrap(_FRAME.require(), "__init__", frame_made)
    edits.wrap(_REENTRANT.owner(), "forward", reentrant_forward)
    return binders


_patch = Shared(_install)
