"""Read flight recorder dumps, and say which rank did not join which collective, or where sizes differ."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="the folder with the dumps, such as outputs/comm_traces"
    )
    parser.add_argument(
        "-p", "--prefix", help="the start of the dumps' file names, if the folder has several sets"
    )


def main(arguments: argparse.Namespace) -> int:
    from hyperacc.diagnostics import analysis, dumps

    found, unusable = dumps.read(arguments.folder, arguments.prefix)
    for line in analysis.explain(found, unusable):
        # Text from a dump must not steer the terminal.
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
    return 0 if found else 1
