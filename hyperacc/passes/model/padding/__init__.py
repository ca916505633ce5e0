"""`padding`: blocks run on the positions that some query attends to, and the others are computed if read.

`packing/` does that. On CPU, `zero_rows.py` and `zero_examples.py` also spare backward what has no gradient.
"""

from __future__ import annotations

from torch import nn

from hyperacc.compat.torch.dispatcher import FLASH_ATTENTION_BACKWARD
from hyperacc.passes.model.overrides import Override
from hyperacc.passes.model.packing import Packer
from hyperacc.passes.model.padding.zero_examples import ZeroExamples
from hyperacc.passes.model.padding.zero_rows import ZeroRows


class Padding(Packer):
    packs_for_padding = True

    def declines(self, target: nn.Module) -> str | None:
        return None if self.device.is_host else super().declines(target)

    def apply(self, target: nn.Module) -> None:
        self.outcome.count_rows(0, 0)
        self.outcome.count("fills", 0)
        self.outcome.default_reason = super().declines(target) or (
            "no batch had enough padding" if self.pack(target) else "the model repeats no block"
        )
        self._zero_rows = ZeroRows(self)
        self._backward: list[Override] = []
        if self.device.is_host:
            examples = ZeroExamples(self, self._zero_rows)
            self._backward.append(Override(self.name, "mm", self._zero_rows))
            self._backward.append(Override(self.name, FLASH_ATTENTION_BACKWARD, examples))
        for override in self._backward:
            self.edits.on_undo(override.remove)
            override.install()
        self.outcome.waiting = self.outcome.watching = True

    def after_step(self) -> None:
        for override in self._backward if self.auto else ():
            override.after_step()
        self.outcome.waiting = False


PASS = Padding
