"""`shared_prefix`: what several sequences of a causal batch begin with is computed once."""

from torch import nn

from hyperacc.passes.model.skipping.feature import Skipping
from hyperacc.passes.model.skipping.prefixes import Prefixes


class SharedPrefix(Skipping):
    def declines(self, target: nn.Module) -> str | None:
        if not any(isinstance(module, nn.Embedding) for module in target.modules()):
            return "the model embeds no tokens"
        return self.against_skipping(target) or (None if self.device.is_host else self.needs_history())

    def apply(self, target: nn.Module) -> None:
        skipper = self.skipper(target)
        skipper.prefixes = Prefixes(self, skipper.readback)
        self.edits.on_undo(lambda: setattr(skipper, "prefixes", None))
        self.outcome.default_reason = "no batch of tokens was seen"
        self.outcome.waiting = True

    def after_step(self) -> None:
        self.outcome.waiting = self.outcome.watching


PASS = SharedPrefix
