"""What each feature did, and the report that shows it."""

import json
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hyperacc.errors import StrictError
from hyperacc.options import FEATURES, Options
from hyperacc.runtime.files import write_atomically
from hyperacc.runtime.log import logger

FORMAT_VERSION = 1
STEP_PARTS = ("data", "forward", "backward", "optimizer", "gc", "other")
_MAX_REASONS = 12


@dataclass
class Outcome:
    """One feature's record. Its status follows from what happened and is never assigned."""

    name: str
    enabled: bool = False
    #: Edits are in place and wait for their first call.
    waiting: bool = False
    #: Took effect without being called: a host setting, a tuned loader.
    done: bool = False
    #: Some part failed or disagreed with the original.
    faulted: bool = False
    #: The whole feature was taken back, even though it may have run before.
    withdrawn: bool = False
    #: Never called because another feature does its work: the compiler, or a step that skips rows eagerly.
    delegated: bool = False
    #: It has found something to act on, and must watch a step before it may.
    watching: bool = False
    calls: int = 0
    backend: str | None = None
    reasons: list[str] = field(default_factory=list)
    #: Shown while there is no other reason.
    default_reason: str = "not enabled"
    #: Extra keys of the JSON report.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        if (self.calls or self.done) and not self.withdrawn:
            return "applied"
        if self.faulted:
            return "reverted"
        if self.waiting:
            return "pending"
        return "skipped" if self.enabled else "off"

    @property
    def reason(self) -> str:
        return "; ".join(self.reasons) or self.default_reason

    def note(self, reason: str) -> None:
        if reason not in self.reasons and len(self.reasons) < _MAX_REASONS:
            self.reasons.append(reason)

    def fault(self, reason: str) -> None:
        self.faulted = True
        if reason not in self.reasons:
            self.reasons[_MAX_REASONS - 1 :] = []
            self.reasons.append(reason)
            logger.warning("[%s] %s", self.name, reason)

    def count(self, key: str, amount: float = 1) -> None:
        self.details[key] = self.details.get(key, 0) + amount

    def count_rows(self, offered: int, skipped: int) -> None:
        self.count("rows", offered)
        self.count("rows_skipped", skipped)
        self.details["share_skipped"] = self.details["rows_skipped"] / max(1, self.details["rows"])

    def to_dict(self) -> dict[str, Any]:
        record = {"status": self.status, "reason": self.reason, "backend": self.backend, "calls": self.calls}
        return record | json.loads(json.dumps(self.details))


class Steps:
    """Where the step's time goes. This one has measured nothing."""

    def to_dict(self) -> dict[str, Any]:
        shares = dict.fromkeys(STEP_PARTS, 0.0)
        return {
            "count": 0,
            "seconds": 0.0,
            "shares": shares,
            "bottleneck": None,
            "straggler": None,
            "advice": [],
        }

    def __str__(self) -> str:
        steps = self.to_dict()
        if not steps["count"]:
            return ""
        shares = ", ".join(f"{part} {share:.0%}" for part, share in steps["shares"].items())
        head = f"Where the step goes ({steps['seconds'] * 1000:.1f} ms, mean of {steps['count']}): {shares}"
        return "\n  ".join([head, *steps["advice"]])


class Report:
    """What ran, on which backend and how often, and why the rest did not. Prints as a table."""

    def __init__(self) -> None:
        self.features = {feature.name: Outcome(feature.name) for feature in FEATURES}
        #: Changes that neither the end of a run nor `undo()` can take back.
        self.irreversible: list[str] = []
        self.steps = Steps()
        #: The lines at which one step made the host wait for an accelerator, each with its count.
        self.synchronisations: list[dict[str, Any]] = []
        self.logged = False
        #: None until this process has been given something to train.
        self.rank: int | None = None

    def expect(self, options: Options) -> None:
        """Give each feature the reason that stands until something happens to it."""
        for name, outcome in self.features.items():
            if options.enabled(name):
                outcome.enabled = True
                outcome.default_reason = "had nothing to act on"
            elif not outcome.enabled and options.was_set(name):
                outcome.default_reason = f"turned off by {options.sources[name]}"

    def demand_effect(self, feature: str, options: Options) -> None:
        """Under `strict`, raise if the feature is on and has done nothing."""
        outcome = self.features[feature]
        idle = outcome.status != "applied" and not (outcome.delegated or outcome.watching)
        if options["strict"] and options.is_on(feature) and idle:
            raise StrictError(f"{feature} is on but did nothing: {outcome.reason}")

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "features": {name: outcome.to_dict() for name, outcome in self.features.items()},
            "irreversible": list(self.irreversible),
            "steps": self.steps.to_dict(),
            "synchronisations": list(self.synchronisations),
        }

    def describe_synchronisations(self) -> list[str]:
        lines = [f"  {found['count']} x {found['line']}" for found in self.synchronisations]
        return ["In each step, the host waits for the device at:", *lines] if lines else []

    def __repr__(self) -> str:
        head = "{:<21} {:<9} {:<10} {:>7}  ".format
        lines = [head("feature", "status", "backend", "calls") + "reason"]
        for outcome in self.features.values():
            figures = [
                f"{key}={value}" if isinstance(value, int) else f"{key}={value:.4g}"
                for key, value in outcome.details.items()
                if not isinstance(value, list)
            ]
            start = head(outcome.name, outcome.status, outcome.backend or "", outcome.calls or "")
            text = "; ".join([outcome.reason, *figures])
            lines += textwrap.wrap(text, 120, initial_indent=start, subsequent_indent=" " * len(start))
        lines += [f"cannot be undone: {item}" for item in self.irreversible]
        return "\n".join(lines + str(self.steps).splitlines() + self.describe_synchronisations())

    def write(self, path: str, rank: int) -> None:
        """Save as JSON. A failure costs the file and a warning, never the run."""
        target = Path(path)
        try:
            if rank:
                target = target.with_name(f"{target.stem}.{rank}{target.suffix}")
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, (json.dumps(self.to_dict(), indent=2) + "\n").encode())
        except (OSError, ValueError) as error:
            logger.warning("Could not write the report to %s (%s). Here it is:\n%s", target, error, self)


_current = Report()


def current() -> Report:
    """The report of the run in progress, or else of the last one."""
    return _current


def begin() -> None:
    """The engine calls this when a run starts, and hands the report to whatever fills it."""
    global _current
    _current = Report()
