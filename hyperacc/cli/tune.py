"""Find the options that are right and fastest for a training command, in short trials of it."""

from __future__ import annotations

import argparse
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from hyperacc.cli.run import command_of, startup_hook
from hyperacc.errors import ConfigError
from hyperacc.options import resolve

if TYPE_CHECKING:
    from hyperacc.tools.tune.findings import Findings
    from hyperacc.tools.tune.runner import Job


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", type=_seconds, default=300.0, metavar="SECONDS", help="for all trials (default: 300)")
    add("--out", default="hyperacc.yaml", metavar="FILE", help="the config to write (default: %(default)s)")
    add("--html", metavar="FILE", help="also save a page with the table and charts")
    add("--steps", type=int, metavar="N", help="the most steps of a trial (default: from stock)")
    add(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="silence that counts as a hang (default: from stock)",
    )
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def _job(arguments: argparse.Namespace) -> Job:
    """Refuse whatever would otherwise fail only after the trials."""
    from hyperacc.tools.harness import protocol
    from hyperacc.tools.tune import config, saving
    from hyperacc.tools.tune.runner import Job
    from hyperacc.tools.tune.schedule import LEAST_STEPS

    if not (command := command_of(arguments)):
        raise ConfigError(
            "nothing to tune. Usage: hyperacc tune [--budget SECONDS] [--out FILE] -- COMMAND..."
        )
    if arguments.steps is not None and arguments.steps < LEAST_STEPS:
        raise ConfigError(f"--steps cannot be {arguments.steps}. A trial needs at least {LEAST_STEPS}.")
    if (hook := startup_hook()) is None or protocol.VARIABLE not in Path(hook).read_text():
        raise ConfigError(
            "trials need hyperacc's start-up hook, which is missing or old. Install hyperacc again."
        )
    resolve()
    config.check(arguments.out)
    out = os.path.realpath(os.path.expanduser(arguments.out))
    if arguments.html is not None:
        saving.check_writable(arguments.html)
        if os.path.realpath(os.path.expanduser(arguments.html)) == out:
            raise ConfigError(f"{arguments.html}: --html and --out name the same file.")
    return Job(command, arguments.budget, arguments.steps, arguments.timeout, out)


def _deliver(findings: Findings, arguments: argparse.Namespace) -> None:
    from hyperacc.tools.tune import config, page, saving, summary

    done = []
    try:  # the files come first, because the terminal may be gone
        config.write(arguments.out, findings)
        done.append(f"Wrote {arguments.out}" + ("." if findings.plan else ", with the default set off."))
        done += [f"Train with: {summary.usage(findings, arguments.out)}"] * bool(findings.plan)
        if arguments.html:
            saving.write(arguments.html, page.render(findings, arguments.out))
            done.insert(1, f"Wrote {arguments.html}.")
    finally:
        print("\n".join(["", summary.text(findings), *done]).encode(errors="backslashreplace").decode())


def main(arguments: argparse.Namespace) -> int:
    from hyperacc.tools.tune import session
    from hyperacc.tools.tune.results import TuneError

    job = _job(arguments)
    with session.noting_signals() as signals:
        try:
            findings = session.tune(job, signals)
            if not findings.has_evidence:
                raise TuneError(
                    f"{findings.cut_short} before any change had been measured. Nothing was written."
                )
        except TuneError as error:
            print(f"hyperacc: {error}", file=sys.stderr)
            return 128 + signals[0] if signals else 1
        _deliver(findings, arguments)
    return 128 + signals[0] if signals else 0
