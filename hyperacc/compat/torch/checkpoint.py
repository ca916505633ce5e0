"""Carries a thread's state from a checkpointed region's forward pass into its recomputation."""

from collections.abc import Callable
from typing import Any

from hyperacc.compat import Private
from hyperacc.runtime.edits import Edits, Shared

Function = Callable[..., Any]
Binder = Callable[[Function], Function]

_NEEDED_BY = "checkpoints", "compile", "recompute", "recomputation costs"
_FRAME = Private("torch.utils.checkpoint", "_CheckpointFrame", *_NEEDED_BY)
_REENTRANT = Private("torch.utils.checkpoint", "CheckpointFunction.run_function", *_NEEDED_BY)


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
        recompute = bound(function)
        result = forward(ctx, function, *args)
        ctx.run_function = recompute
        return result

    edits.wrap(_FRAME.require(), "__init__", frame_made)
    edits.wrap(_REENTRANT.owner(), "forward", reentrant_forward)
    return binders


_patch = Shared(_install)
