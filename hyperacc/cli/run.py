"""Run an unchanged command, such as python or torchrun, with hyperacc in each of its training processes."""

import argparse
import os
import signal
import sys
from pathlib import Path

from hyperacc.errors import ConfigError
from hyperacc.options import resolve
from hyperacc.options.resolve import CONFIG, LAUNCHED
from hyperacc.runtime import startup_hook

#: What the start-up hook must import in a trial. An old one has no such line, or names a module that is gone.
_HOOKED_MODULE = "hyperacc.tools.harness.inside"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML or TOML file of options")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def _command_of(arguments: argparse.Namespace, usage: str) -> list[str]:
    """What follows `--`, which must name a program."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not (command and command[0]):
        raise ConfigError(usage)
    return command


def trial_command(arguments: argparse.Namespace, usage: str) -> list[str]:
    command = _command_of(arguments, usage)
    if (hook := startup_hook.find()) is None or _HOOKED_MODULE not in Path(hook).read_text():
        raise ConfigError(
            "trials need hyperacc's start-up hook, which is missing or old. Install hyperacc again."
        )
    return command


def main(arguments: argparse.Namespace) -> int:
    command = _command_of(arguments, "nothing to run. Usage: hyperacc run [--config FILE] -- COMMAND...")
    resolve(config=arguments.config)  # a bad option stops here, before any rank starts
    if startup_hook.find() is None:
        print(
            "hyperacc: no start-up hook is installed; add `import hyperacc.auto` to the script.",
            file=sys.stderr,
        )
    variables = os.environ | {LAUNCHED: "1"} | startup_hook.variables()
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
