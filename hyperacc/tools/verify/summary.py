"""The verdict for people, and as JSON."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from hyperacc.options.table import OPTIONS
from hyperacc.runtime.timing import LEAST_TURNS
from hyperacc.tools.harness.protocol import GRADIENTS, LOSSES, SAMPLES, SETTINGS
from hyperacc.tools.verify import coverage
from hyperacc.tools.verify.gap import LATER_LOSSES, OUTPUTS, QUANTITIES, Gap
from hyperacc.tools.verify.judge import DIFFERS, SAME, UNREPEATABLE, Verdict

FORMAT_VERSION = 1
_WIDTH = 110
_MB = 1 << 20
#: A tolerance for gradients beyond this says little about a kernel.
_LOOSE = 0.25


def _steps(verdict: Verdict) -> int:
    return max((gap.step for gap in verdict.gaps if gap.quantity in (LOSSES, LATER_LOSSES)), default=0)


def _close_steps(verdict: Verdict) -> int | None:
    """For a job that amplifies rounding: through which step its gradients could be compared closely."""
    loose = (g.step for g in verdict.gaps if g.quantity == GRADIENTS and verdict.tolerance.of(g) > _LOOSE)
    return next((step - 1 for step in loose), None)


def _describe(verdict: Verdict, gap: Gap) -> str:
    return gap.describe(verdict.tolerance.of(gap), len(verdict.timed.stock.traces))


def flags(verdict: Verdict) -> list[str]:
    """What turns each culprit off. A keyword in the script beats any variable."""
    overrides = verdict.timed.accelerated.facts.overrides
    by_keyword = [name for name in verdict.culprits if overrides.get(name, (None, ""))[1] == "keyword"]
    return [
        f"{name}=False in the script" if name in by_keyword else f"{OPTIONS[name].variable}=0"
        for name in verdict.culprits
    ]


def _headline(verdict: Verdict) -> Iterator[str]:
    if verdict.name == SAME:
        ranks = len(verdict.timed.stock.traces)
        where = f" on {ranks} ranks" if ranks > 1 else ""
        if (close := _close_steps(verdict)) is None:
            draws = " and the random numbers that added workers draw" if verdict.workers_redraw else ""
            yield f"The same: {_steps(verdict)} steps{where} train as stock does, up to rounding{draws}."
            return
        yield (
            f"The same, as far as can be told: {_steps(verdict)} steps{where} differ from stock no more than "
            f"rounding makes them. This job amplifies rounding errors, so from step {close + 1} on only "
            "gross errors would show."
        )
        return
    first = _describe(verdict, verdict.faults[0])
    if verdict.name == UNREPEATABLE:
        yield f"The job differs from itself: between two seeded stock runs, {first}."
        yield (
            "So hyperacc cannot be compared with stock. The job may seed itself from the clock, resume from "
            "what an earlier run saved, or need torch.use_deterministic_algorithms(True)."
        )
        return
    yield f"Differs: {first}."
    if not verdict.recurs:
        yield "It did not recur in another accelerated run, so no feature can be named."
        return
    if not verdict.culprits:
        yield "It differs with every feature off too. HA_DISABLE=1 turns hyperacc off altogether."
        return
    cure = (
        f", which makes it the same through step {verdict.faults[0].latest_step}" if verdict.is_cured else ""
    )
    yield f"The cause is {' and '.join(verdict.culprits)}. Set {' and '.join(flags(verdict))}{cure}."


def _quantities(verdict: Verdict) -> dict[str, dict[str, Any]]:
    """For each, how many were compared, and the gap that comes closest to its limit or exceeds it first."""
    found, tolerance, close = {}, verdict.tolerance, _close_steps(verdict)
    steps = _steps(verdict)
    last = math.inf if close is None or verdict.faults else max(1, close)
    for quantity in QUANTITIES:
        own = [gap for gap in verdict.gaps if gap.quantity == quantity and tolerance.of(gap) < math.inf]
        own = [gap for gap in own if gap.step <= last or quantity in (SAMPLES, SETTINGS, *OUTPUTS)]
        faults = [gap for gap in verdict.faults if gap.quantity == quantity]
        if own:
            shown = (
                faults[0] if faults else max(own, key=lambda gap: gap.size and gap.size / tolerance.of(gap))
            )
            found[quantity] = {
                "compared": len({(gap.rank, gap.name) for gap in own}),
                "steps": len({min(max(1, gap.latest_step), steps) for gap in own}),
                "same": not faults,
                "difference": shown.size if math.isfinite(shown.size) else None,
                "allowed": tolerance.of(shown),
            }
    return found


def _table(verdict: Verdict) -> Iterator[str]:
    line = "{:<16}{:>9}{:>7}{:>12}{:>9}  {}".format
    yield line("", "compared", "steps", "difference", "allowed", "").rstrip()
    for quantity, row in _quantities(verdict).items():
        difference = {0: "none", None: "unequal"}.get(row["difference"]) or f"{row['difference']:.0e}"
        allowed = f"{row['allowed']:.0e}" if row["difference"] else ""
        mark = "" if row["same"] else "differs"
        yield line(quantity, row["compared"], row["steps"], difference, allowed, mark).rstrip()


def _figures(verdict: Verdict) -> Iterator[str]:
    stock, accelerated, speed = verdict.timed.stock, verdict.timed.accelerated, verdict.speed
    if accelerated.failure:
        return
    if speed is None:
        yield "Speed-up     not measured, because the job or --steps leaves too few steps to time"
    else:
        rough = f", from only {speed.turns} turns" if speed.turns < LEAST_TURNS else ""
        times = f"{1000 * speed.step:,.1f} ms a step against {1000 * speed.stock_step:,.1f}"
        is_clear = speed.speedup.is_gain(speed.noise) or speed.speedup.is_loss(speed.noise)
        yield f"Speed-up     {speed.speedup}, {times}{rough}{'' if is_clear else ', within the noise'}"
        repaid = (
            f"repaid from step {speed.repaid_from:,}" if speed.repaid_from else "never repaid without a gain"
        )
        yield f"Start-up     {speed.start_up:.1f} s longer, {repaid}"
    if stock.memory:
        ours, theirs = accelerated.memory / _MB, stock.memory / _MB
        yield f"Peak memory  {ours:,.0f} MB against {theirs:,.0f} ({round(100 * (ours / theirs - 1)):+d}%)"
    yield f"Acted        {', '.join(accelerated.applied) or 'nothing'}"


def _notes(verdict: Verdict) -> Iterator[str]:
    yield from coverage.notes(verdict, _steps(verdict))
    yield from verdict.notes


def text(verdict: Verdict, warnings: list[str]) -> str:
    def filled(lines: Iterator[str] | list[str], indent: int = 0) -> str:
        wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent=" " * indent, break_long_words=False)
        return "\n".join(map(wrapper.fill, lines))

    parts = [filled(_headline(verdict)), "\n".join(_table(verdict)), filled(_figures(verdict), 13)]
    parts.append(filled([*warnings, *_notes(verdict)]))
    if verdict.name == DIFFERS and verdict.timed.accelerated.failure:
        parts.append(f"The accelerated run's output ends with:\n{verdict.timed.accelerated.output}")
    return "\n\n".join(filter(None, parts))


def _first_difference(verdict: Verdict) -> dict[str, Any] | None:
    if not verdict.faults:
        return None
    gap = verdict.faults[0]
    return {
        "quantity": gap.quantity,
        "name": gap.name,
        "step": gap.latest_step,
        "rank": gap.rank,
    }


def to_dict(verdict: Verdict, warnings: list[str]) -> dict[str, Any]:
    stock, accelerated, speed = verdict.timed.stock, verdict.timed.accelerated, verdict.speed
    return {
        "verdict": verdict.name,
        "reason": _describe(verdict, verdict.faults[0]) if verdict.faults else None,
        "culprits": verdict.culprits,
        "flags": flags(verdict),
        "steps": _steps(verdict),
        "only_gross_errors_after_step": _close_steps(verdict),
        "ranks": len(stock.traces),
        "quantities": _quantities(verdict),
        "first_difference": _first_difference(verdict),
        "not_compared": coverage.not_compared(verdict, _steps(verdict)),
        "differs_between_stock_runs": coverage.unsteady(verdict),
        "workers_draw_other_numbers": verdict.workers_redraw,
        "speedup": speed and asdict(speed.speedup) | {"turns": speed.turns, "noise": speed.noise},
        "step_seconds": speed and {"stock": speed.stock_step, "accelerated": speed.step},
        "start_up": speed and {"extra_seconds": speed.start_up, "repaid_from_step": speed.repaid_from},
        "peak_memory_mb": {"stock": stock.memory / _MB, "accelerated": accelerated.memory / _MB},
        "acted": accelerated.applied,
        "notes": [*warnings, *_notes(verdict)],
    }
