"""What a pass tells its guards and routers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hyperacc.guard.cache import Cache, default_folder
from hyperacc.hardware.devices import Device
from hyperacc.options import Options
from hyperacc.outcomes import Outcome, Report


@dataclass(frozen=True)
class Policy:
    options: Options
    outcome: Outcome
    device: Device
    #: The feature is on auto, so that speed matters as well as correctness.
    auto: bool
    shift_compare: bool
    skips_timing: bool
    #: Records a fallback, or raises under `strict`.
    fault: Callable[[str], None]
    cache: Cache

    @classmethod
    def of(
        cls, feature: str, report: Report, device: Device, options: Options, fault: Callable[[str], None]
    ) -> Policy:
        cache = Cache(Path(options["cache_dir"] or default_folder()).absolute())
        outcome, auto = report.features[feature], not options.is_on(feature)
        compares = options["shift_compare"]
        return cls(options, outcome, device, auto, compares, options.skips_timing, fault, cache)

    def too_slow(self) -> None:
        self.outcome.count("sizes_left_to_original")
        self.outcome.note("kept the original at sizes where the replacement measured no faster")

    def compared(self, gaps: list[float]) -> None:
        details = self.outcome.details
        details["max_difference"] = max([details.get("max_difference", 0.0), *gaps])
