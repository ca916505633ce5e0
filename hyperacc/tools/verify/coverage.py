"""Says what the verdict does not cover: output that no trial reached, and differences that were let pass."""

from collections.abc import Iterable, Iterator

from hyperacc.tools.harness.protocol import (
    CHECKPOINTS,
    CUT_VALIDATION,
    FIGURES,
    PAST_TRAINING,
    REMOTE_SAVE,
    VALIDATION,
    VALIDATION_BATCHES,
)
from hyperacc.tools.verify.checkpoints import FILE
from hyperacc.tools.verify.gap import OUTPUTS
from hyperacc.tools.verify.judge import SAME, Verdict

_MOST_NAMES = 5
_REMOTE = "trials do not save to a URL or through the job's own CheckpointIO"
_PLURALS = {FIGURES: "logged figures", VALIDATION: "validation results", CHECKPOINTS: "checkpoints"}


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MOST_NAMES} more" if len(unique) > _MOST_NAMES else ""
    return ", ".join(unique[:_MOST_NAMES]) + more


def unsteady(verdict: Verdict) -> list[str]:
    return sorted({name for _, name in verdict.tolerance.unsteady})


def not_compared(verdict: Verdict, steps: int) -> dict[str, str]:
    """For each kind of output of which nothing was compared, why."""
    stock, skipped = verdict.first, verdict.tolerance.unsteady
    seen = {gap.quantity for gap in verdict.gaps if (gap.quantity, gap.name) not in skipped}
    when = "in the trials" if stock.ended else f"in the first {steps} steps"
    reasons = {FIGURES: f"the job logged none {when}", VALIDATION: f"the job logged none {when}"}
    reasons[CHECKPOINTS] = verdict.why_unsaved or f"the job saved none {when}"
    if REMOTE_SAVE in stock.marks:
        reasons[CHECKPOINTS] = _REMOTE
    for quantity, _ in skipped:
        reasons[quantity] = "they differ between two stock runs"
    if verdict.timed.accelerated.failure:
        reasons = dict.fromkeys(OUTPUTS, "the accelerated run failed")
    return {quantity: reasons[quantity] for quantity in OUTPUTS if quantity not in seen}


def _missing(verdict: Verdict, steps: int) -> Iterator[str]:
    stock, missing = verdict.first, not_compared(verdict, steps)
    for reason in dict.fromkeys(missing.values()):
        kinds = " and ".join(_PLURALS[quantity] for quantity in missing if missing[quantity] == reason)
        yield f"The {kinds} were not compared, because {reason}."
    if CHECKPOINTS not in missing and (verdict.why_unsaved or REMOTE_SAVE in stock.marks):
        why = verdict.why_unsaved or _REMOTE
        yield f"The framework's own checkpoints were not compared, because {why}."
    if verdict.why_unfinished:
        yield f"{verdict.why_unfinished}, so that part of the job was not compared."
    elif not stock.ended:
        yield f"What the job does after step {steps} was not compared. A larger --steps reaches further."
    elif stock.facts.length and not verdict.why_unsaved and PAST_TRAINING not in stock.marks:
        yield f"The script's lines after training were not compared. They need --steps above {steps}."
    if CUT_VALIDATION in stock.marks:
        yield f"Validation was compared on its first {VALIDATION_BATCHES} batches."


def notes(verdict: Verdict, steps: int) -> Iterator[str]:
    if verdict.workers_redraw:
        yield (
            "The DataLoader workers that hyperacc adds draw other random numbers, so augmentations differ "
            "from stock's, as with any other num_workers. With a seed for each batch, the batches are equal."
            + " The table compares the job without them." * (verdict.name == SAME)
            + " HA_USE_DATALOADER=0 keeps stock's numbers."
        )
    if names := unsteady(verdict):
        yield f"Left out, because two stock runs differ in them too: {_listed(names)}."
    faulty = {(gap.quantity, gap.name) for gap in verdict.faults} | verdict.tolerance.unsteady
    excused = [gap for gap in verdict.gaps if gap.is_excused and (gap.quantity, gap.name) not in faulty]
    if flipped := [gap.name for gap in excused if gap.quantity != CHECKPOINTS]:
        yield f"Taken as the same, because rounding can flip a sample or two: {_listed(flipped)}."
    if files := [gap for gap in excused if gap.name == FILE]:
        ranks = len(verdict.timed.stock.traces)
        yield f"Not compared: {files[0].describe(0.0, ranks)}. Rounding can change which model is the best."
    yield from _missing(verdict, steps)
