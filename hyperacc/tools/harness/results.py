"""What a trial measured."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hyperacc.runtime import timing
from hyperacc.tools.harness.protocol import Facts

#: The options that set a trial apart from stock.
Plan = dict[str, Any]

#: Features that only attach to a framework, so that the others can act.
WAYS_IN = ("lightning", "accelerate")
CRASHED, HUNG, OUT_OF_MEMORY = "crashed", "hung", "out of memory"


class TrialError(Exception):
    """The command cannot be measured."""


@dataclass
class Result:
    plan: Plan
    #: `CRASHED`, `HUNG`, `OUT_OF_MEMORY` or nothing, then its cause in a line, and the end of the output.
    failure: str = ""
    cause: str = ""
    output: str = ""
    #: The job came to its own end.
    ended: bool = False
    #: One for each step.
    losses: list[float] = field(default_factory=list)
    #: For each checked step, the norm of each parameter's gradient.
    norms: list[list[float]] = field(default_factory=list)
    #: Seconds until the model's first call, of each warm-up step, and of a step in each timed turn.
    start_up: float = 0.0
    warm_up: list[float] = field(default_factory=list)
    turns: list[float] = field(default_factory=list)
    #: Peak bytes.
    memory: int = 0
    facts: Facts = field(default_factory=Facts)

    def complaint(self, when: str) -> str:
        what = "ran out of memory" if self.failure == OUT_OF_MEMORY else self.failure
        return f"the command {what} {when} ({self.cause}). Its output ends with:\n{self.output}"

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        return self.facts.report.get("features", {})

    @property
    def applied(self) -> list[str]:
        return [n for n, found in self.features.items() if found["status"] == "applied" and n not in WAYS_IN]

    @property
    def shares(self) -> dict[str, float]:
        """Where the step goes. Known only under `step_times`, and not of a step that is compiled whole."""
        shares = (self.facts.report.get("steps") or {}).get("shares") or {}
        return shares if any(shares.values()) else {}


@dataclass(frozen=True)
class Comparison:
    """Two trials that ran the same steps."""

    before: Result
    after: Result

    @property
    def speedup(self) -> timing.Speedup | None:
        """None if either has too few turns."""
        enough = min(len(self.before.turns), len(self.after.turns)) >= timing.LEAST_TURNS
        return timing.compare(self.before.turns, self.after.turns) if enough else None

    @property
    def reversed(self) -> Comparison:
        return Comparison(self.after, self.before)
