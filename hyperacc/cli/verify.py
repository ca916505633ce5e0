"""Run a training command without and with hyperacc: is it the same, and how much faster?"""

import argparse

from hyperacc.cli.run import trial_command


def steps(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of steps")
    return int(text)


def add_trial_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-writes",
        action="store_true",
        help="where an overlay file system cannot protect your files, let the runs change them",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--steps",
        type=steps,
        metavar="N",
        help="the steps of each run (default: chosen from the job's speed)",
    )
    add("--config", metavar="FILE", help="a YAML or TOML file of options for the accelerated run")
    add("--json", metavar="FILE", help="also save the result as JSON")
    add_trial_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from hyperacc.tools.verify import session

    usage = (
        "nothing to verify. Usage: hyperacc verify [--steps N] [--config FILE] [--json FILE] -- COMMAND..."
    )
    return session.run(trial_command(arguments, usage), arguments)
