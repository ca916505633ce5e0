"""The `hyperacc` command. Each public module here is a subcommand, and imports torch only when it runs."""

import argparse
import importlib
import os
import pkgutil
import sys

from hyperacc import __version__
from hyperacc.errors import ConfigError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hyperacc", description="Makes PyTorch training jobs faster.")
    parser.add_argument("--version", action="version", version=f"hyperacc {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in (found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")):
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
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
