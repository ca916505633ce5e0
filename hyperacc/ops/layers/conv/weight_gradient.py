"""The layout of a weight's gradient. torch gives it channels_last if the input or the weight has that."""

import threading

import torch
from torch import Tensor

from hyperacc.compat.torch import modes


class _Thread(threading.local):
    #: The backward pass whose current node wants it contiguous. A pass that failed matches no later one.
    contiguous_in: int | None = None


_thread = _Thread()


def prefer_contiguous(is_preferred: bool) -> None:
    """`channels_last` calls this around a node whose input is in that layout only because it converted it."""
    _thread.contiguous_in = modes.graph_task_id() if is_preferred else None


def in_torchs_layout(gradient: Tensor, channels_last: bool) -> Tensor:
    if channels_last and _thread.contiguous_in != modes.graph_task_id():
        return gradient.to(memory_format=torch.channels_last)
    return gradient
