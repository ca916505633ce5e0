"""`padding`: backward's matrix products leave out the rows whose gradient is zero."""

from torch import nn

from hyperacc.passes.base import Pass
from hyperacc.passes.model.overrides import Override
from hyperacc.passes.model.padding.zero_rows import ZeroRows


class Padding(Pass):
    def declines(self, target: nn.Module) -> str | None:
        if not self.device.is_host:
            return f"finding the rows without a gradient would make the host wait for {self.device.kind}"
        return None

    def apply(self, target: nn.Module) -> None:
        self._backward = Override(self.name, "mm", ZeroRows(self))
        self.edits.on_undo(self._backward.remove)
        self._backward.install()
        self.outcome.count_rows(0, 0)  # these figures are of forward, which computes every position
        self.outcome.default_reason = "too few rows had a gradient of zero"
        self.outcome.waiting = True

    def after_step(self) -> None:
        if self.auto:
            self._backward.after_step()
        self.outcome.waiting = False


PASS = Padding
