"""Lets `channels_last` ask a convolution for the layout to which it would convert the result anyway.

torch gives a result in channels_last if the input or the weight has that layout, and otherwise contiguous.
"""

import threading

from hyperacc.compat.torch import modes


class _Hints(threading.local):
    #: The next output should be in channels_last. A route that follows this against torch's rule clears it.
    wants_channels_last = False
    #: The backward pass whose current node wants a contiguous weight gradient. A pass that failed matches no
    #: later one.
    contiguous_in: int | None = None


hints = _Hints()


def prefer_contiguous_weight_gradient(is_preferred: bool) -> None:
    hints.contiguous_in = modes.graph_task_id() if is_preferred else None


def wants_contiguous_weight_gradient() -> bool:
    return hints.contiguous_in == modes.graph_task_id()
