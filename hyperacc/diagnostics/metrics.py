"""The figures that `log_metrics` sends to a job's loggers."""

from hyperacc.outcomes import Report

PREFIX = "hyperacc/"


def metrics(report: Report) -> dict[str, float]:
    skipped = {
        f"{name}_share_skipped": outcome.details["share_skipped"]
        for name, outcome in report.features.items()
        if outcome.details.get("share_skipped")
    }
    return {PREFIX + name: float(value) for name, value in (report.steps.latest() | skipped).items()}
