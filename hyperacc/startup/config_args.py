"""Lets every `accelerate` command read and rewrite a config file that has a `hyperacc:` section.

Accelerate rejects keys that it does not know. All of its commands go through one module, `config_args`, so
that is patched, in the command's own process only.
"""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hyperacc.errors import ConfigError
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.files import write_atomically
from hyperacc.startup.launch import exit_on_config_error
from hyperacc.startup.shared_file import SharedFile


def patch(module: Any) -> None:
    """Call this as soon as `config_args` is imported, before other modules copy names from it."""
    default = module.default_config_file

    def load(original: Callable[..., Any], config_file: str | None) -> Any:
        with exit_on_config_error():
            file = SharedFile.if_has_section(config_file or default)
            if file is None:
                return original(config_file)
            if file.is_only_ours:
                raise ConfigError(f"{file.path} has hyperacc's options, but none of Accelerate's.")
        return original(file.copy_for_accelerate())

    edits = Edits()
    edits.wrap(module, "load_config_from_file", load)
    edits.wrap(module.BaseConfig, "to_yaml_file", _save)
    edits.wrap(module.BaseConfig, "to_json_file", _save)
    # A broken default file must stop only the commands that load it.
    with contextlib.suppress(ConfigError):
        if (file := SharedFile.if_has_section(default)) and file.is_only_ours:
            module.default_config_file = ""  # Accelerate then acts as if there were no default file


def _save(original: Callable[..., None], config: object, *args: Any, **kwargs: Any) -> None:
    """`accelerate config` and `accelerate config update` replace the whole file. This keeps our part."""
    [path] = [*args, *kwargs.values()]
    try:
        old = SharedFile.if_has_section(str(path))
    except ConfigError as error:
        print(f"hyperacc: {error} The file is replaced, without its `hyperacc:` section.", file=sys.stderr)
        old = None
    if old is None:
        return original(config, path)

    def fill(new: Path) -> None:
        original(config, new)
        new.write_text(old.joined_with(new.read_text(encoding="utf-8")), encoding="utf-8")

    return write_atomically(path, fill)
