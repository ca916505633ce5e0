"""What the search has found so far. It is whole at any moment, because the search may be cut short."""

from dataclasses import dataclass, field

from hyperacc.runtime.timing import LEAST_NOISE, Speedup
from hyperacc.tools.harness.protocol import Comparison, Plan, Result
from hyperacc.tools.tune.checking import Check

KEPT, DROPPED, SUGGESTED = "kept", "dropped", "suggested"
NO_GAIN, SLOWER, NOT_TRIED, NO_EFFECT = "no gain", "slower", "not tried", "no effect"
#: In the plan on its group's evidence, and not on its own.
TOGETHER = "kept together"
IN_PLAN = (KEPT, TOGETHER)


@dataclass
class Row:
    name: str
    verdict: str
    note: str = ""
    #: The options that the row is about.
    change: Plan = field(default_factory=dict)
    #: The trials without the change and with it.
    comparison: Comparison | None = None
    check: Check = field(default_factory=Check)

    @property
    def speedup(self) -> Speedup | None:
        return self.comparison.speedup if self.comparison else None


@dataclass
class Findings:
    command: list[str]
    stock: Result | None = None
    plan: Plan = field(default_factory=dict)
    #: The plan's speed-up over stock.
    speedup: Speedup = field(default_factory=Speedup)
    #: The plan against stock in fresh processes, after it was chosen.
    confirmation: Row | None = None
    #: Stock against stock.
    calibration: Comparison | None = None
    noise: float = LEAST_NOISE
    took_turns: bool = False
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Why the timings may be wrong.
    warnings: list[str] = field(default_factory=list)
    #: Why the search ended early, if it did.
    cut_short: str = ""
    trials: int = 0
    seconds: float = 0.0

    def verdict(self, speedup: Speedup | None) -> str:
        if speedup and speedup.is_gain(self.noise):
            return KEPT
        return SLOWER if speedup and speedup.is_loss(self.noise) else NO_GAIN

    def adopt(self, plan: Plan, speedup: Speedup) -> None:
        self.plan, self.speedup = plan, speedup

    def add(self, row: Row) -> Row:
        """A later row about the same thing replaces the earlier one."""
        self.rows = [*(known for known in self.rows if known.name != row.name), row]
        return row

    def reconcile(self) -> None:
        """A change that won its own comparison may still be missing from the plan."""
        for row in self.rows:
            if row.verdict in IN_PLAN and not (self.plan and row.change.items() <= self.plan.items()):
                replaced = self.plan and row.change.keys() <= self.plan.keys()
                row.verdict = DROPPED
                why = "another value is faster" if replaced else "the plan that it was in did not hold up"
                row.note = "; ".join(filter(None, (row.note, why)))
