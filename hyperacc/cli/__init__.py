"""The `hyperacc` command."""

from __future__ import annotations

import argparse
import os
import sys

from hyperacc import __version__
from hyperacc.cli import doctor, run
from hyperacc.errors import ConfigError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hyperacc", description="Makes PyTorch training jobs faster.")
    parser.add_argument("--version", action="version", version=f"hyperacc {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, doctor):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        command.add_argument("--config", metavar="FILE", help="a YAML or TOML file of options")
        command.set_defaults(main=module.main)
        module.add_arguments(command)
    parsed = parser.parse_args(arguments)
    try:
        return parsed.main(parsed)
    except ConfigError as error:
        print(f"hyperacc: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `hyperacc doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
