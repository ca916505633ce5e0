"""Find the options that are right and fastest for a training command, in short trials of it."""

import argparse
import contextlib
import math
from pathlib import Path

from hyperacc.cli.run import command_of, startup_hook
from hyperacc.errors import ConfigError

#: What the start-up hook must import in a trial. An old one has no such line, or names a module that is gone.
_HOOKED_MODULE = "hyperacc.tools.harness.inside"


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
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


def main(arguments: argparse.Namespace) -> int:
    from hyperacc.tools.tune import session

    if not (command := command_of(arguments)):
        raise ConfigError(
            "nothing to tune. Usage: hyperacc tune [--budget SECONDS] [--out FILE] -- COMMAND..."
        )
    if (hook := startup_hook()) is None or _HOOKED_MODULE not in Path(hook).read_text():
        raise ConfigError(
            "trials need hyperacc's start-up hook, which is missing or old. Install hyperacc again."
        )
    return session.run(command, arguments)
