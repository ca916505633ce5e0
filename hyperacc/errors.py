"""The exceptions that hyperacc raises on purpose."""


class ConfigError(ValueError):
    """An option, variable or config file that cannot be used as given."""


class StrictError(RuntimeError):
    """Raised under `strict=True` where hyperacc would have fallen back or done nothing."""


class CheckpointError(OSError):
    """`async_checkpoint` could not write a checkpoint in the background."""


def summary(error: BaseException) -> str:
    """One line about an exception, for the report."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
