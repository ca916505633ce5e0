"""Carries a thread's state from a checkpointed region's forward pass into its recomputation."""

from collections.abc import Callable
from typing import Any

from hyperacc.compat import Private
from hyperacc.runtime.edits import Edits

Function = Callable[..., Any]

_FRAME = Private("torch.utils.checkpoint", "_CheckpointFrame", "padding", "shared_prefix")
_REENTRANT = Private("torch.utils.checkpoint", "CheckpointFunction.run_function", "padding", "shared_prefix")


def bind_recomputation(edits: Edits, bind: Callable[[Function], Function]) -> None:
    """Call `bind(function)` as each of torch's checkpointed regions begins, and recompute with its result."""

    def frame_made(init: Function, frame: object, recompute: Function, /, *args: Any, **kwargs: Any) -> None:
        init(frame, bind(recompute), *args, **kwargs)

    def reentrant_forward(forward: Function, ctx: Any, function: Function, /, *args: Any) -> Any:
        bound = bind(function)
        result = forward(ctx, function, *args)
        ctx.run_function = bound
        return result

    edits.wrap(_FRAME.require(), "__init__", frame_made)
    edits.wrap(_REENTRANT.owner(), "forward", reentrant_forward)
