"""What features have said about modules, for whoever compiles those."""

from torch import nn

from hyperacc.runtime.edits import Edits
from hyperacc.runtime.weak import WeakIdDict


class _Modules:
    def __init__(self) -> None:
        #: How often each has been added, since models may share a module.
        self._counts: WeakIdDict[nn.Module, int] = WeakIdDict()

    def __contains__(self, module: nn.Module) -> bool:
        return self._counts.get(module, 0) > 0

    def add(self, module: nn.Module, edits: Edits) -> None:
        self._count(module, 1)
        edits.on_undo_with(module, lambda alive: self._count(alive, -1))

    def _count(self, module: nn.Module, change: int) -> None:
        self._counts[module] = self._counts.get(module, 0) + change


#: A feature acts in their Python while they train, so no graph may enclose them then.
trains_eagerly = _Modules()
#: Their convolutions are to run in channels_last.
prefers_channels_last = _Modules()
