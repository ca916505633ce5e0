"""One run of the tuner, from the first trial to the findings, however it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

from hyperacc.options import is_disabled, resolve
from hyperacc.options.resolve import DISABLE
from hyperacc.tools.harness import processes
from hyperacc.tools.tune import config, plans
from hyperacc.tools.tune.findings import Findings
from hyperacc.tools.tune.lab import Lab
from hyperacc.tools.tune.progress import Progress
from hyperacc.tools.tune.results import Interrupted
from hyperacc.tools.tune.runner import Job, Runner
from hyperacc.tools.tune.search import search

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Collect the signals that ask us to end, so that none can cut into a clean-up or a write."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        received.append(number)

    # One that is ignored, as under nohup, stays so.
    before = {n: signal.signal(n, note) for n in _SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def tune(job: Job, signals: list[int]) -> Findings:
    findings = Findings(job.command)
    progress = Progress(findings, job.budget, sys.stderr)
    with processes.workspace() as folder, contextlib.closing(progress):
        lab = Lab(Runner(job, folder, progress, lambda: bool(signals)))
        try:
            search(lab, findings, progress)
        except Interrupted:
            findings.cut_short = "the search was interrupted"
    findings.trials, findings.seconds = lab.runner.trials, progress.elapsed
    findings.reconcile()
    if lab.finished and not (findings.stock and findings.stock.facts.get("length")):
        findings.notes.append(
            f"The job ended by itself after {lab.steps} steps in a trial, so the script's last lines ran. "
            f"`--steps {lab.steps}` prevents that."
        )
    findings.notes += _obstacles(findings, job.out)
    return findings


def _obstacles(findings: Findings, out: str) -> Iterator[str]:
    """What would make a real run differ from the plan's trials."""
    if is_disabled():
        yield f"{DISABLE} is set. Trials ignored it, and the plan has no effect until you unset it."
    own, _ = (findings.stock.facts.get("overrides", {}) if findings.stock else {}).get("config", (None, None))
    if own and os.path.realpath(own) != out:
        yield f"The script names {own} as its config and reads no other. Put the plan there with --out."
    existing = resolve(config=out if config.holds_options(out) else "", environ={})
    for name in filter(existing.enabled, plans.OPT_IN):
        yield f"The file turns `{name}` on. That stays, and is not part of the plan's figure."
