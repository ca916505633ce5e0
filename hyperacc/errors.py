"""The exceptions that hyperacc raises on purpose."""


class ConfigError(ValueError):
    """An option, an `HA_*` variable or a config file is not valid.

    The message names the cause, and for a file the line.
    """


class StrictError(RuntimeError):
    """Raised under `strict=True` instead of falling back to the original code.

    It is also raised when a feature that you turned on did nothing.
    """


class CheckpointError(OSError):
    """The feature `async_checkpoint` could not write a checkpoint in the background, as on a full disk.

    It is raised at the end of a later step, or when the job next waits for the write.
    """


def summary(error: BaseException) -> str:
    """One line about an exception, for the report."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
