"""Brings values from the device to the host, with one synchronisation for each batch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyperacc.passes.base import Pass


class Readback:
    """Checks leave their verdicts here. On an accelerator those come home with the next batch's inputs."""

    def __init__(self, is_host: bool) -> None:
        self.is_immediate = is_host
        self._pending: list[tuple[Tensor, Callable[[Tensor], None]]] = []

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def later(self, value: Tensor, receive: Callable[[Tensor], None]) -> None:
        """Call `receive` with the host's copy of an integer or boolean tensor: at once if that is free."""
        if self.is_immediate:
            receive(value)
        else:
            self._pending.append((value, receive))

    def read(self, tensors: Sequence[Tensor] = ()) -> list[Tensor]:
        """The host's copies of integer or boolean tensors. It delivers what is pending first."""
        if self.is_immediate:
            return [t.cpu() for t in tensors]
        pending, self._pending = self._pending, []
        wanted = [*tensors, *(value for value, _ in pending)]
        if not wanted:
            return []
        device = next((t.device for t in wanted if not t.is_cpu), wanted[0].device)
        joined = torch.cat([t.to(device, non_blocking=True).flatten() for t in wanted]).cpu()
        parts = joined.split([t.numel() for t in wanted])
        copies = [part.view(t.shape).to(t.dtype) for part, t in zip(parts, wanted, strict=True)]
        for (_, receive), copy in zip(pending, copies[len(tensors) :], strict=True):
            receive(copy)
        return copies[: len(tensors)]


def take_back(work: Pass, step: int, cause: str) -> None:
    """A check has failed too late to compute the step in full. Under `strict`, this raises."""
    if not work.outcome.withdrawn:
        work.outcome.withdrawn = True
        work.fault(
            f"taken back: in step {step}, {cause}, so that step's loss and gradients differ from stock's. "
            f"Later steps are computed in full. Set {work.name}=False for this job"
        )
