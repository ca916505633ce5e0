"""`padding`: masked positions are left out in forward, and rows without a gradient in backward."""

from torch import nn

from hyperacc.passes.model.overrides import Override
from hyperacc.passes.model.padding.zero_rows import ZeroRows
from hyperacc.passes.model.skipping.feature import Skipping
from hyperacc.passes.model.skipping.masks import Masks


class Padding(Skipping):
    def declines(self, target: nn.Module) -> str | None:
        return self.against_skipping(target) or (None if self.device.is_host else self.needs_history())

    def apply(self, target: nn.Module) -> None:
        self._masks = self._backward = None
        Masks.latest_rows = 0, 0
        self.outcome.default_reason = "no mask leaves out enough positions"
        if reason := self.needs_history():
            self.outcome.note(f"backward only: {reason}")
            self.outcome.count_rows(0, 0)
        else:
            skipper = self.skipper(target)
            self._masks = skipper.masks = Masks(self, skipper.readback)
            self.edits.on_undo(lambda: setattr(skipper, "masks", None))
        # On an accelerator, counting the rows of each product would make the host wait.
        if self.device.is_host:
            self._backward = Override(self.name, "mm", ZeroRows(self))
            self.edits.on_undo(self._backward.remove)
            self._backward.install()
        self.outcome.waiting = True

    def after_step(self) -> None:
        if self._masks:
            self._masks.after_step()
        if self._backward and self.auto:
            self._backward.after_step()
        self.outcome.waiting = self.outcome.watching


PASS = Padding
