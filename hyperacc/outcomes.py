"""What each feature did, and the report that shows it."""

import collections
import json
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hyperacc.errors import StrictError
from hyperacc.options import FEATURES, Options
from hyperacc.options.table import ALIASES
from hyperacc.runtime.files import write_atomically
from hyperacc.runtime.log import fallbacks, logger
from hyperacc.runtime.weak import WeakIdSet

FORMAT_VERSION = 1
STEP_PARTS = ("data", "forward", "backward", "optimizer", "gc", "other")
#: Time that belongs to no step.
VALIDATION, CHECKPOINT = "validation", "checkpoint"
_MAX_REASONS = 12
_WIDTH = 120
_NO_STEP = "no step has run yet"
_NO_CALL = "no step has called it: that code does not run, or runs compiled, traced or under a torch mode"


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
    #: Never called because another feature does its work: the compiler, or `ignored_labels`.
    delegated: bool = False
    #: Its occasion may come in a later step, so being idle is no fault.
    watching: bool = False
    calls: int = 0
    backend: str | None = None
    reasons: list[str] = field(default_factory=list)
    #: Those of `reasons` for which it declined a whole model, each with the model's class.
    declined_models: dict[str, str] = field(default_factory=dict)
    #: It has been applied to some model.
    has_model: bool = False
    #: Shown while there is no other reason.
    default_reason: str = "not enabled"
    #: Why it is still pending.
    waits_for: str = _NO_STEP
    #: The classes that look like its targets but keep their own code, each with the reason.
    left_alone: dict[str, str] = field(default_factory=dict)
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
        pending = [self.waits_for] if self.status == "pending" else []
        reasons = self.reasons
        if self.has_model and self.declined_models:  # say which model each refusal concerns
            reasons = [reason for reason in reasons if reason not in self.declined_models]
            others = [f"not in {model} ({reason})" for reason, model in self.declined_models.items()]
            reasons = (reasons if reasons or pending else [self.default_reason]) + others
        return "; ".join(reasons + pending) or self.default_reason

    def step_ended(self) -> None:
        """The run's first step has ended."""
        if self.waits_for == _NO_STEP:
            self.waits_for = "it watches some steps before it acts" if self.watching else _NO_CALL

    def note(self, reason: str) -> None:
        if reason not in self.reasons and len(self.reasons) < _MAX_REASONS:
            self.reasons.append(reason)

    def decline(self, model: str, reason: str) -> None:
        self.note(reason)
        if reason in self.reasons:
            self.declined_models.setdefault(reason, model)

    def fault(self, reason: str) -> None:
        self.faulted = True
        if reason not in self.reasons:
            self.reasons[_MAX_REASONS - 1 :] = []
            self.reasons.append(reason)
            fallbacks.warn(self.name, reason)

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
            "samples_per_second": None,
            "tokens_per_second": None,
            "peak_memory_mb": None,
            "validation_seconds": 0.0,
            "checkpoint_seconds": 0.0,
            "operators": [],
            "untouched_share": None,
            "unrecorded_share": None,
            "outlier_seconds": 0.0,
        }

    def latest(self) -> dict[str, float]:
        """The figures of the latest steps alone, for a chart."""
        return {}

    def __str__(self) -> str:
        steps = self.to_dict()
        if not steps["count"]:
            return ""
        shares = ", ".join(f"{part} {share:.0%}" for part, share in steps["shares"].items())
        head = f"Where the step goes ({steps['seconds'] * 1000:.1f} ms, mean of {steps['count']}): {shares}"
        return "\n  ".join([head, *filter(None, [_figures(steps), *steps["advice"]])])


def _figures(steps: dict[str, Any]) -> str:
    rates = [(steps[f"{unit}_per_second"], unit) for unit in ("samples", "tokens")]
    found = [f"{rate:,.{0 if rate >= 100 else 2}f} {unit}/s" for rate, unit in rates if rate]
    if steps["peak_memory_mb"]:
        found.append(f"peak memory {steps['peak_memory_mb']:,.0f} MB")
    pauses = {"validation": steps["validation_seconds"], "checkpoints": steps["checkpoint_seconds"]}
    pauses["unusually long steps"] = steps["outlier_seconds"]
    found += [f"{seconds:,.1f} s in {name}" for name, seconds in pauses.items() if seconds >= 0.05]
    return ", ".join(found)


class Report:
    """What ran, on which backend and how often, and why the rest did not. Prints as a table."""

    def __init__(self) -> None:
        self.features = {feature.name: Outcome(feature.name) for feature in FEATURES}
        #: Changes that neither the end of a run nor `undo()` can take back.
        self.irreversible: list[str] = []
        self.steps = Steps()
        #: The lines at which one step made the host wait for an accelerator, each with its count.
        self.synchronisations: list[dict[str, Any]] = []
        #: How many layers the models have of each class, by the features that could serve them.
        self.layers: collections.Counter[tuple[str, tuple[str, ...]]] = collections.Counter()
        self.surveyed: WeakIdSet[object] = WeakIdSet()
        #: What the log has already said of this run.
        self.logged: set[object] = set()
        #: None until this process has been given something to train.
        self.rank: int | None = None

    def expect(self, options: Options) -> None:
        """Give each feature the reason that stands until something happens to it."""
        for alias in filter(options.enabled, ALIASES):
            self.features[alias] = self.features[ALIASES[alias]]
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
        if options["strict"] and options.must_act(feature) and idle:
            raise StrictError(f"{feature} is on but did nothing: {outcome.reason}")

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "features": {name: outcome.to_dict() for name, outcome in self.features.items()},
            "irreversible": list(self.irreversible),
            "steps": self.steps.to_dict(),
            "synchronisations": list(self.synchronisations),
            "left_alone": self.left_alone(),
        }

    def left_alone(self) -> list[dict[str, Any]]:
        """The classes of layers that no kernel of ours has served, each with its count and the reason."""
        near_misses = {
            layer: f"{outcome.name}: {why}"
            for outcome in self.features.values()
            for layer, why in outcome.left_alone.items()
        }
        found: dict[str, dict[str, Any]] = {}
        for (layer, features), count in self.layers.most_common():
            if not any(self.features[name].status == "applied" for name in features):
                idle = (
                    f"{' and '.join(features)} did not act" if features else "hyperacc has no kernel for it"
                )
                found.setdefault(layer, {"layer": layer, "count": 0, "reason": near_misses.get(layer, idle)})
                found[layer]["count"] += count
        return sorted(found.values(), key=lambda entry: entry["layer"] not in near_misses)

    def describe_left_alone(self) -> str:
        return ", ".join(f"{entry['count']} {entry['layer']}" for entry in self.left_alone())

    def describe_synchronisations(self) -> list[str]:
        lines = [f"  {found['count']} x {found['line']}" for found in self.synchronisations]
        return ["In each step, the host waits for the device at:", *lines] if lines else []

    def __repr__(self) -> str:
        return self.table()

    def table(self, idle: bool = True) -> str:
        """Without `idle`, it leaves out the features that are off or were skipped."""
        head = "{:<21} {:<9} {:<10} {:>7}  ".format
        lines = [head("feature", "status", "backend", "calls") + "reason"]
        for name, outcome in self.features.items():
            if not idle and outcome.status in ("off", "skipped"):
                continue
            figures = [
                f"{key}={value}" if isinstance(value, int) else f"{key}={value:.4g}"
                for key, value in outcome.details.items()
                if not isinstance(value, list)
            ]
            start = head(name, outcome.status, outcome.backend or "", outcome.calls or "")
            text = "; ".join([outcome.reason, *figures])
            lines += textwrap.wrap(text, _WIDTH, initial_indent=start, subsequent_indent=" " * len(start))
        if layers := self.describe_left_alone():
            lines += textwrap.wrap(f"left alone: {layers}", _WIDTH, subsequent_indent="  ")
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
    _current, fallbacks.count = Report(), 0
