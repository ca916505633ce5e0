"""Run a command, torchrun included, with the default set applied to every training process in it."""

import argparse
import os
import signal
import site
import sys

from hyperacc.options import resolve
from hyperacc.options.resolve import CONFIG, LAUNCHED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML or TOML file of options")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def startup_hook() -> str | None:
    """The installed hyperacc_startup.pth, through which the command's processes load hyperacc."""
    folders = (*site.getsitepackages(), site.getusersitepackages())
    paths = (os.path.join(folder, "hyperacc_startup.pth") for folder in folders)
    return next(filter(os.path.exists, paths), None)


def command_of(arguments: argparse.Namespace) -> list[str]:
    """What follows `--`, or nothing if that names no program."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    return command if command and command[0] else []


def main(arguments: argparse.Namespace) -> int:
    if not (command := command_of(arguments)):
        print("hyperacc: nothing to run. Usage: hyperacc run [--config FILE] -- COMMAND...", file=sys.stderr)
        return 2
    resolve(config=arguments.config)  # a bad option stops here, before any rank starts
    if startup_hook() is None:
        print(
            "hyperacc: no start-up hook is installed; add `import hyperacc.auto` to the script.",
            file=sys.stderr,
        )
    variables = os.environ | {LAUNCHED: "1"}
    if config := arguments.config or os.environ.get(CONFIG, "").strip():
        variables[CONFIG] = os.path.abspath(os.path.expanduser(config))
    # Becoming the command passes on signals and the exit code. It must not inherit that Python
    # ignores these two.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        print(f"hyperacc: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
