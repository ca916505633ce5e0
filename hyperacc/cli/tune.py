"""Find the fastest options that keep a command's training the same, in short runs of it (trials)."""

import argparse
import contextlib
import math

from hyperacc.cli.run import trial_command
from hyperacc.cli.verify import add_trial_arguments


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--budget",
        type=_seconds,
        default=300.0,
        metavar="SECONDS",
        help="the time limit for all trials together (default: 300)",
    )
    add("--out", default="hyperacc.yaml", metavar="FILE", help="the config to write (default: %(default)s)")
    add("--html", metavar="FILE", help="also save the results as a web page with charts")
    add(
        "--steps",
        type=int,
        metavar="N",
        help="the most steps of a trial (default: chosen from the job's speed)",
    )
    add(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="a trial that is silent this long counts as hung (default: chosen from the job's speed)",
    )
    add_trial_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from hyperacc.tools.tune import session

    usage = "nothing to tune. Usage: hyperacc tune [--budget SECONDS] [--out FILE] -- COMMAND..."
    return session.run(trial_command(arguments, usage), arguments)
