"""`norm_act`: within `channels_last`, a norm runs as one kernel with the residual sum and the activation."""

import functools

from torch import nn

from hyperacc.compat.torch.modules import BatchNormBase
from hyperacc.guard.policy import Policy
from hyperacc.hardware import native
from hyperacc.passes.base import Declined, Pass
from hyperacc.passes.model.channels_last import fusers
from hyperacc.passes.model.norm_act.checks import Checks
from hyperacc.passes.model.norm_act.deferring import Deferring
from hyperacc.runtime import interception

#: With fewer values, the Python around a fused call costs more than the kernel saves.
_MIN_VALUES = 1 << 14
NORMS = BatchNormBase, nn.GroupNorm
#: The layers whose calls may join a norm's kernel. Only the report asks.
ACTIVATIONS = nn.ReLU, nn.Hardtanh, nn.LeakyReLU, nn.Hardswish, nn.SiLU, nn.GELU


class NormActivation(Pass):
    yields_to_compiler = True

    def declines(self, target: nn.Module) -> str | None:
        if not self.device.is_host:
            return "it applies to CPU training only"
        if not native.available():
            return f"it needs the C++ kernels: {native.describe()}"
        if self.auto and not native.is_tuned():
            return "its kernels are not tuned for this CPU"
        if self.options["shift_compare"]:
            return "`shift_compare` needs the result of each operator"
        if not any(isinstance(module, NORMS) for module in target.modules()):
            return "the model has no BatchNorm or GroupNorm"
        return None

    def apply(self, target: nn.Module) -> None:
        roots = [
            module for module in target.modules() if interception.is_intercepted(module, "channels_last")
        ]
        if not (roots := [root for root in roots if root not in fusers]):
            raise Declined("it acts within `channels_last`, which is not applied")
        checks = Checks(Policy.of(self.name, self.report, self.device, self.options, self.fault))
        for root in roots:
            fusers[root] = functools.partial(Deferring, checks, self.outcome, _MIN_VALUES if self.auto else 1)
            self.edits.on_undo_with(root, fusers.pop)
        self.outcome.waiting = True

    def after_step(self) -> None:
        self.outcome.waiting = False


PASS = NormActivation
