"""Brings values from the device to the host: without waiting where it can, and else once in a batch."""

import collections
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyperacc.hardware.devices import Device
from hyperacc.passes.base import Pass

_Check = tuple[Tensor, Callable[[Tensor], None]]
_LONGEST_PAUSE = 256


class Patience:
    """Where waiting for the device keeps gaining nothing, it is tried at ever longer intervals."""

    def __init__(self) -> None:
        self._misses = self._pause = 0

    def may_wait(self) -> bool:
        """Call it once for each batch."""
        self._pause = max(0, self._pause - 1)
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        return not self._pause or torch.are_deterministic_algorithms_enabled()

    def waited(self, has_gained: bool) -> None:
        self._misses = 0 if has_gained else self._misses + 1
        self._pause = min(4 ** (self._misses - 1), _LONGEST_PAUSE) if self._misses else 0


class Readback:
    """Checks leave their verdicts here. On an accelerator those come home with a later batch."""

    def __init__(self, device: Device) -> None:
        self._device, self.is_immediate = device, device.is_host
        self.patience = Patience()
        self._pending: list[_Check] = []
        #: Each waits for a copy that is on its way, and delivers it.
        self._on_their_way: collections.deque[Callable[[], object]] = collections.deque()

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def later(self, value: Tensor, receive: Callable[[Tensor], None]) -> None:
        """Call `receive` with the host's copy of an integer or boolean tensor: at once if that is free."""
        if self.is_immediate:
            receive(value)
        else:
            self._pending.append((value, receive))

    def collect(self) -> None:
        """Delivers what was sent for a batch ago, which has arrived by now, and sends for the rest."""
        self._deliver_sent()
        if pending := self._take_pending():
            joined = self._device.download(_joined([value for value, _ in pending]))
            self._on_their_way.append(functools.partial(_delivered, joined, (), pending))

    def read(self, tensors: Sequence[Tensor] = ()) -> list[Tensor]:
        """The host's copies of integer or boolean tensors. It waits for the device, and delivers all."""
        if self.is_immediate:
            return [t.cpu() for t in tensors]
        self._deliver_sent()
        pending = self._take_pending()
        wanted = [*tensors, *(value for value, _ in pending)]
        return _delivered(_joined(wanted).cpu, tensors, pending) if wanted else []

    def _take_pending(self) -> list[_Check]:
        pending, self._pending = self._pending, []
        return pending

    def _deliver_sent(self) -> None:
        while self._on_their_way:
            self._on_their_way.popleft()()


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    device = next((t.device for t in tensors if not t.is_cpu), tensors[0].device)
    return torch.cat([t.to(device, non_blocking=True).flatten() for t in tensors])


def _delivered(joined: Callable[[], Tensor], tensors: Sequence[Tensor], checks: list[_Check]) -> list[Tensor]:
    wanted = [*tensors, *(value for value, _ in checks)]
    parts = joined().split([t.numel() for t in wanted])
    copies = [part.view(t.shape).to(t.dtype) for part, t in zip(parts, wanted, strict=True)]
    for (_, receive), copy in zip(checks, copies[len(tensors) :], strict=True):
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
