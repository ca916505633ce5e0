"""The shape that every optimisation shares."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hyperacc.errors import StrictError
from hyperacc.options import FEATURES, Options
from hyperacc.options.table import Feature
from hyperacc.outcomes import Report
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.ranks import Ranks, current

if TYPE_CHECKING:
    from hyperacc.hardware.devices import Device

DETERMINISTIC = "it changes which random numbers are drawn, and deterministic algorithms are on"
#: Lightning has two import names.
LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


class Phase(enum.Enum):
    PROCESS = "process"
    MODEL = "model"
    OPTIMIZER = "optimizer"
    LOADER = "loader"


@dataclass(frozen=True)
class Job:
    """What an entry point knows about the run."""

    #: The adapter of this rank's device. None at import, before it can be known.
    device: Device | None = None
    #: The device index of each rank on this host, where that is not simply its local rank.
    indices: tuple[int, ...] = ()
    ranks: Ranks = field(default_factory=current)
    half_precision: bool = False
    #: "lightning" or "accelerate". None in a plain loop.
    framework: str | None = None
    #: Features that the entry point rules out, each with its reason.
    vetoes: dict[str, str] = field(default_factory=dict)


#: They read a parameter only inside its own module's call, when ZeRO has gathered it, and never write to one.
_SAFE_UNDER_DEEPSPEED = ("rmsnorm", "rope", "gated_mlp", "fast_gelu", "dropout", "cross_entropy")


def vetoes_under(framework: str) -> dict[str, str]:
    """Vetoes for a framework that replaces the model's parameters or step in ways that we have not run."""
    safe = {"dataloader", *(_SAFE_UNDER_DEEPSPEED if "deepspeed" in framework.lower() else ())}
    unsafe = [f.name for f in FEATURES if f.package != "passes.host" and f.name not in safe]
    return dict.fromkeys(unsafe, f"not known to be safe under {framework}")


class Declined(Exception):
    """Raised by `apply` when only trying shows that there is nothing to do."""


class Pass(ABC):
    """One application of one optimisation. It must not keep its target alive."""

    #: Inside a compiled graph, the compiler does this pass's work.
    yields_to_compiler = False

    def __init__(self, feature: Feature, phase: Phase, options: Options, job: Job, report: Report) -> None:
        self.feature, self.name, self.phase = feature, feature.name, phase
        self.options, self.job, self.report = options, job, report
        self.outcome = report.features[self.name]
        self.auto = not options.is_on(self.name)
        self.edits = Edits()

    @property
    def device(self) -> Device:
        """Only a pass that `can_apply_at_import` may run before the job has one."""
        assert self.job.device is not None
        return self.job.device

    def can_apply_at_import(self) -> bool:
        """For process passes: whether it makes sense before the job's device is known."""
        return True

    def declines(self, target: Any) -> str | None:
        """A reason not to apply. Has no side effects."""
        return None

    @abstractmethod
    def apply(self, target: Any) -> None:
        """Change the target in place, recording each inverse in `self.edits`."""

    def job_found(self) -> None:  # noqa: B027
        """Called before the job's first step, on a pass that may have been applied at import."""

    def after_step(self) -> None:  # noqa: B027
        """Called when a step has ended."""

    def finish(self) -> None:  # noqa: B027
        """Called as the run ends, before its edits are undone. It may raise CheckpointError."""

    def fault(self, reason: str) -> None:
        """Record a fallback. Under `strict`, raise instead."""
        self.outcome.fault(reason)
        if self.options["strict"]:
            raise StrictError(f"{self.name}: {reason}")

    def irreversible(self, change: str) -> None:
        if change not in self.report.irreversible:
            self.report.irreversible.append(change)

    @property
    def must_keep_random_draws(self) -> bool:
        import torch  # host passes run before the program imports it

        return self.auto and torch.are_deterministic_algorithms_enabled()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
