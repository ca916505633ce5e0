"""Teaches `accelerate launch` the flag `--config`, and passes our options on to the ranks."""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterator

from hyperacc.errors import ConfigError
from hyperacc.options import files, is_disabled, resolve
from hyperacc.options.resolve import CONFIG, LAUNCHED, THREADS_UNSET
from hyperacc.startup.shared_file import SharedFile

_OURS, _THEIRS = "--config", "--config_file"
_FLAGS = (_OURS, _THEIRS, "--config-file")
_LAUNCH = "accelerate.commands.launch"


@contextlib.contextmanager
def exit_on_config_error() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise SystemExit(f"hyperacc: {error}") from None


def rewrite(program: str) -> None:
    """Edit `sys.argv` before Accelerate parses it. A launch without our section stays as it is."""
    start = 1 if program.endswith("launch") else 2
    if start == 2 and sys.argv[1:2] != ["launch"]:
        return
    arguments = sys.argv[start:]
    with exit_on_config_error():
        if (found := _find_flag(arguments)) is None:
            default = importlib.import_module(
                "accelerate.commands.config.config_args"
            ).default_yaml_config_file
            if SharedFile.if_has_section(default):
                # A file that the user has named outranks the default one.
                _pass_to_ranks(os.environ.get(CONFIG, "").strip() or default, accelerates_file=default)
            return
        span, flag, path = found
        if (replacement := _replacement(path, must_be_ours=flag == _OURS)) is not None:
            _pass_to_ranks(path, accelerates_file=path)
            arguments[span] = replacement
            sys.argv[start:] = arguments
        elif flag == _OURS:
            print(
                f"hyperacc: {path} has no `hyperacc:` section, so --config is left to Accelerate.",
                file=sys.stderr,
            )


def _find_flag(arguments: list[str]) -> tuple[slice, str, str] | None:
    """The launcher's own config flag: where it stands, its spelling and its value."""
    if not any(argument.split("=")[0] in _FLAGS for argument in arguments):
        return None
    # Only Accelerate's parser knows which of its flags take a value, and so where the script begins.
    parser = importlib.import_module(_LAUNCH).launch_command_parser()
    del sys.modules[_LAUNCH]  # `python -m` warns about a module that is already loaded
    spelled = [_THEIRS + a[len(_OURS) :] if a.split("=")[0] == _OURS else a for a in arguments]
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            parsed, _ = parser.parse_known_args(spelled)
    except SystemExit:
        return None
    for index in reversed(range(len(arguments) - len(parsed.training_script_args) - 1)):
        flag, equals, _ = arguments[index].partition("=")
        if flag in _FLAGS:
            return slice(index, index + (1 if equals else 2)), flag, parsed.config_file
    return None


def _replacement(path: str, must_be_ours: bool) -> list[str] | None:
    """The arguments that give Accelerate its part of the file. None if the file has no part for us."""
    if files.is_toml(path):
        is_ours = must_be_ours or (os.path.isfile(path) and files.SECTION in files.read_text(path).lower())
        return [] if is_ours else None
    file = SharedFile(path) if must_be_ours else SharedFile.if_has_section(path)
    if file is None or not (file.has_section or file.is_only_ours):
        return None
    return [] if file.is_only_ours else [_THEIRS, file.copy_for_accelerate()]


def _pass_to_ranks(config: str, accelerates_file: str) -> None:
    """Check the options, and set the variables with which the ranks load hyperacc."""
    if is_disabled(os.environ):
        return
    resolve(config=config)
    os.environ.update({CONFIG: os.path.abspath(os.path.expanduser(config)), LAUNCHED: "1"})
    said = " ".join([*sys.argv, files.read_text(accelerates_file)]).lower().replace("-", "_")
    if "OMP_NUM_THREADS" not in os.environ and "num_cpu_threads_per_process" not in said:
        os.environ[THREADS_UNSET] = "1"
