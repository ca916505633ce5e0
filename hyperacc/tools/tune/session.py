"""One run of the tuner, from its arguments to the files that it writes, however it ends."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from hyperacc.errors import ConfigError
from hyperacc.options import is_disabled, resolve
from hyperacc.options.resolve import DISABLE
from hyperacc.tools.harness import sandbox, saving
from hyperacc.tools.harness.protocol import TrialError, ended_note
from hyperacc.tools.harness.schedule import LEAST_STEPS
from hyperacc.tools.tune import config, page, plans, summary
from hyperacc.tools.tune.findings import NOT_TRIED, Findings
from hyperacc.tools.tune.runner import Interrupted, Request, TrialRunner
from hyperacc.tools.tune.search import search

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Collect the signals that ask us to end, so that none can cut into a clean-up or a write."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)

    # One that is ignored, as under nohup, stays so.
    before = {n: signal.signal(n, note) for n in _SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run(command: list[str], arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    request = _request(command, arguments)
    with _noting_signals() as signals:
        try:
            findings = _tune(request, signals)
        except TrialError as error:
            print(f"hyperacc: {error}", file=sys.stderr)
            return 128 + signals[0] if signals else 1
        _deliver(findings, arguments.out, arguments.html)
    return 128 + signals[0] if signals else 0


def _request(command: list[str], arguments: argparse.Namespace) -> Request:
    """Refuse whatever would otherwise fail only after the trials."""
    if arguments.steps is not None and arguments.steps < LEAST_STEPS:
        raise ConfigError(f"--steps cannot be {arguments.steps}. A trial needs at least {LEAST_STEPS}.")
    resolve()
    config.check(arguments.out)
    out = os.path.realpath(os.path.expanduser(arguments.out))
    if arguments.html is not None:
        saving.check_writable(arguments.html)
        if os.path.realpath(os.path.expanduser(arguments.html)) == out:
            raise ConfigError(f"{arguments.html}: --html and --out name the same file.")
    return Request(command, arguments.budget, arguments.steps, arguments.timeout, out, arguments.allow_writes)


def _tune(request: Request, signals: list[int]) -> Findings:
    findings = Findings(request.command)
    progress = summary.Progress(findings, request.budget, sys.stderr)
    with sandbox.best(request.allow_writes) as chosen, contextlib.closing(progress):
        progress.say(chosen.description)
        runner = TrialRunner(request, chosen, progress, signals)
        try:
            search(runner, findings)
        except Interrupted:
            findings.cut_short = "the search was interrupted"
    if all(row.verdict == NOT_TRIED for row in findings.rows):
        raise TrialError(f"{findings.cut_short} before any change had been measured. Nothing was written.")
    findings.trials, findings.seconds = runner.trials, progress.elapsed
    findings.reconcile()
    findings.warnings = runner.load.warnings(findings.noise)
    if runner.finished and not (findings.stock and findings.stock.facts.length):
        findings.notes.append(ended_note(runner.steps))
    findings.notes += _obstacles(findings, request.out)
    return findings


def _obstacles(findings: Findings, out: str) -> Iterator[str]:
    """What would make a real run differ from the plan's trials."""
    if is_disabled():
        yield f"{DISABLE} is set. Trials ignored it, and the plan has no effect until you unset it."
    overrides = findings.stock.facts.overrides if findings.stock else {}
    own, _ = overrides.get("config", (None, None))
    if own and os.path.realpath(str(own)) != out:
        yield f"The script names {own} as its config and reads no other. Put the plan there with --out."
    existing = resolve(config=out if config.holds_options(out) else "", environ={})
    for name in filter(existing.enabled, plans.OPT_IN):
        yield f"The file turns `{name}` on. That stays, and is not part of the plan's figure."


def _deliver(findings: Findings, out: str, html: str | None) -> None:
    written, usage = [], []
    try:  # the files come first, because the terminal may be gone
        config.write(out, findings)
        written.append(f"Wrote {out}." if findings.plan else f"Wrote {out}, with the default set off.")
        if findings.plan:
            usage.append(f"Train with: {summary.usage(findings, out)}")
        if html:
            saving.write(html, page.render(findings, out))
            written.append(f"Wrote {html}.")
    finally:
        text = "\n".join(["", summary.text(findings), *written, *usage])
        print(text.encode(errors="backslashreplace").decode())
