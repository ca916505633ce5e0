"""What a graph reads besides its inputs, so that a later run can repeat an earlier one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hyperacc.compat.torch import modes
from hyperacc.compat.torch.state import ComputeState
from hyperacc.hardware.devices import adapter


class Surroundings:
    """The generators of a graph's devices, and torch's settings as they are when this is made."""

    def __init__(self, inputs: Sequence[object]) -> None:
        """`inputs` may have devices besides tensors."""
        devices = {torch.device("cpu"), *(x.device for x in inputs if isinstance(x, Tensor))}
        devices.update(x for x in inputs if isinstance(x, torch.device))
        self._devices, self._state = [*map(adapter, devices)], ComputeState.now(devices)

    def random_states(self) -> list[Tensor]:
        return [device.random_state() for device in self._devices]

    def set_random_states(self, states: Sequence[Tensor]) -> None:
        for device, state in zip(self._devices, states, strict=True):
            device.set_random_state(state)

    @contextlib.contextmanager
    def restored(self, random_states: Sequence[Tensor]) -> Iterator[None]:
        """Afterwards the generators are put back. A graph that draws nothing needs no states."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._state.restored())
            stack.enter_context(modes.no_transforms())  # such as that of `is_grads_batched`
            for device, state in zip(self._devices, random_states, strict=False):
                stack.callback(device.set_random_state, device.random_state())
                device.set_random_state(state)
            yield
