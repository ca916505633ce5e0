"""Where diagnostics are written, and writing that cannot end a run."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from hyperacc.errors import ConfigError, summary
from hyperacc.options import Options
from hyperacc.runtime.files import write_atomically
from hyperacc.runtime.log import logger

DUMPS, TRACES = "comm.save_traces_folder", "profiling.save_traces_folder"
SNAPSHOTS = "profiling.save_memory_snapshot_folder"


def make(options: Options, key: str) -> Path:
    """The folder that a setting names, created and shown to be writable."""
    folder = Path(options["job.dump_folder"], options[key]).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return folder
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {folder}: {error.strerror}. Set job.dump_folder or {key} to a writable folder."
        ) from None


def save(path: Path, content: bytes | Callable[[Path], object]) -> bool:
    """`write_atomically`, into a folder that may be new. A failure costs a warning."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except Exception as error:
        logger.warning("Could not write %s (%s). Training goes on.", path, summary(error))
        return False
    return True
