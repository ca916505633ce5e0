"""The report as the log has it: what acted and what needs attention, on one screen for a whole run."""

import textwrap

from hyperacc.options import Options
from hyperacc.outcomes import Outcome, Report
from hyperacc.runtime.log import logger

_WIDTH = 120
#: The most lines of each part. With the start-up's two, three fallbacks and the synchronisations, that is 25.
_ACTED, _ATTENTION, _LAYERS, _CHANGES, _STEPS = 2, 2, 1, 2, 10
#: The mean of fewer measured steps says little.
_LEAST_STEPS = 10


def _lines(label: str, text: str, most: int) -> list[str]:
    indents = {"initial_indent": f"  {label}", "subsequent_indent": "    "}
    return textwrap.wrap(text, _WIDTH, max_lines=most, placeholder=" ...", **indents)  # type: ignore[arg-type]


def _news(report: Report, options: Options) -> tuple[list[Outcome], list[Outcome]]:
    """The features that have acted, and those that need attention, of which the log has not yet told."""
    acted, attention = [], []
    for outcome in report.features.values():
        name = outcome.name  # an alias has the row of the feature that it stands for
        is_idle = outcome.status != "applied" and not (outcome.delegated or outcome.watching)
        if outcome.status == "applied" and (name, "acted") not in report.logged:
            report.logged.add((name, "acted"))
            acted.append(outcome)
        needs_attention = outcome.faulted or (is_idle and options.must_act(name))
        if needs_attention and (name, "attention") not in report.logged:
            report.logged.add((name, "attention"))
            attention.append(outcome)
    return acted, attention


def _acted(outcome: Outcome) -> str:
    skipped = round(outcome.details.get("share_skipped", 0), 2)
    return f"{outcome.name} ({skipped:.0%} of rows skipped)" if skipped else outcome.name


def _troubles(outcomes: list[Outcome]) -> str:
    """A fallback's reason was a warning of its own."""
    fell_back = ", ".join(outcome.name for outcome in outcomes if outcome.faulted)
    idle = [f"{each.name} is on but idle ({each.reason})" for each in outcomes if not each.faulted]
    return "; ".join([f"{fell_back} fell back", *idle] if fell_back else idle)


def after_first_step(report: Report, options: Options) -> None:
    if "first step" in report.logged:
        return
    report.logged.add("first step")
    acted, attention = _news(report, options)
    lines = ["HyperAcc report after the first step. print(hyperacc.report()) gives the full table."]
    lines += _lines("Acted: ", ", ".join(map(_acted, acted)) or "nothing yet", _ACTED)
    lines += _lines("Needs attention: ", _troubles(attention), _ATTENTION)
    if report.features["compile"].status != "applied":
        lines += _lines("Left alone: ", report.describe_left_alone(), _LAYERS)
    logger.info("%s", "\n".join(lines))


def at_end(report: Report, options: Options) -> None:
    lines = []
    if report.steps not in report.logged and report.steps.to_dict()["count"] >= _LEAST_STEPS:
        report.logged.add(report.steps)
        head, *others = str(report.steps).splitlines()
        lines.append(head)
        for entry in (_lines("", line.strip(), 2) for line in others):
            lines += entry if len(lines) + len(entry) <= _STEPS else []
    if "first step" in report.logged:
        acted, attention = _news(report, options)
        later = [f"also acted: {', '.join(map(_acted, acted))}"] if acted else []
        if changes := "; ".join(filter(None, [_troubles(attention), *later])):
            lines += _lines("Since the first step: ", changes, _CHANGES)
    if lines:
        logger.info("%s", "\n".join(lines).lstrip())
    logger.debug("The full report:\n%s", report)
