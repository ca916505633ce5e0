"""The table of options and its readers. Nothing here imports torch."""

from hyperacc.options.resolve import Options, is_disabled, pin_options, resolve
from hyperacc.options.table import FEATURES

__all__ = ["FEATURES", "Options", "is_disabled", "pin_options", "resolve"]
