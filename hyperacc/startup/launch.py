"""Teaches `accelerate launch` the flag `--config` and the `hyperacc:` section of its config file."""

import atexit
import contextlib
import importlib
import io
import os
import shutil
import sys
import tempfile

from hyperacc.errors import ConfigError
from hyperacc.options import files, resolve, yaml11
from hyperacc.options.resolve import CONFIG, LAUNCHED, THREADS_UNSET
from hyperacc.options.sections import SECTIONS
from hyperacc.options.sources import plain_key

_OURS, _THEIRS = "--config", "--config_file"
_FLAGS = (_OURS, _THEIRS, "--config-file")
_LAUNCH = "accelerate.commands.launch"


def rewrite(program: str) -> None:
    """Edit `sys.argv` before Accelerate parses it. A launch without our section stays as it is."""
    start = 1 if program.endswith("launch") else 2
    if start == 2 and sys.argv[1:2] != ["launch"]:
        return
    arguments = sys.argv[start:]
    found = _find_flag(arguments)
    if found is None:
        return
    span, flag, path = found
    try:
        replacement = _take_section(path, must_be_ours=flag == _OURS)
    except ConfigError as error:
        raise SystemExit(f"hyperacc: {error}") from None
    if replacement is not None:
        arguments[span] = replacement
        sys.argv[start:] = arguments
        os.environ.update({CONFIG: os.path.abspath(os.path.expanduser(path)), LAUNCHED: "1"})
        said = " ".join([*arguments, files.read_text(path)]).lower().replace("-", "_")
        if "OMP_NUM_THREADS" not in os.environ and "num_cpu_threads_per_process" not in said:
            os.environ[THREADS_UNSET] = "1"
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


def _take_section(path: str, must_be_ours: bool) -> list[str] | None:
    """Check our options, and return the arguments that give Accelerate the rest of the file."""
    try:
        text = files.read_text(path)
    except ConfigError:
        if must_be_ours or os.path.isfile(path):
            raise
        return None
    if not must_be_ours and files.SECTION not in text.lower():
        return None
    if files.is_toml(path):
        resolve(config=path)
        return []
    root = yaml11.compose(path, text)
    pairs = [(plain_key(str(key.value)), key, value) for key, value in root.value]
    names, ours = {name for name, _, _ in pairs}, {files.SECTION, *SECTIONS}
    if not (files.SECTION in names or (must_be_ours and names and names <= ours)):
        return None
    resolve(config=path)
    if names <= ours:
        return []
    root.value = []
    for name, key, value in pairs:
        if name not in ours:
            key.value = name
            root.value.append((key, value))
    folder = tempfile.mkdtemp(prefix="hyperacc-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = os.path.join(folder, os.path.splitext(os.path.basename(path))[0] + ".yaml")
    with open(copy, "w", encoding="utf-8") as file:
        yaml11.Yaml().serialize(root, file)
    return [_THEIRS, copy]
