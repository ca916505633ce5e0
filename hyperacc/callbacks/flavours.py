"""Lightning ships twice, as `lightning` and `pytorch_lightning`, and each accepts only its own classes."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from hyperacc.runtime.imports import when_imported

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
#: Each framework's feature, and its top-level packages.
FRAMEWORKS = {"lightning": ("lightning", "pytorch_lightning"), "accelerate": ("accelerate",)}

_MISSING = "This entry point needs Lightning: pip install lightning"


class Flavourless:
    """The first base of a class for `inherit`. Python adds no bases to a direct subclass of `object`."""


def inherit(cls: type, module: str, name: str) -> None:
    """Make `cls` derive from the class `name` in each package's `module`, as the program imports them.

    It imports neither. Their shared `lightning_utilities` takes its logger and its class of deprecation
    warnings from whichever came last, and each adds warning filters and a formatter.
    """
    tops = FRAMEWORKS["lightning"]
    if not any(sys.modules.get(top) or importlib.util.find_spec(top) for top in tops):
        raise ImportError(_MISSING)

    def add(loaded: ModuleType) -> None:
        cls.__bases__ = tuple(dict.fromkeys([*cls.__bases__, getattr(loaded, name)]))

    for package in PACKAGES:
        when_imported(f"{package}.{module}", add)


def classes(module: str, name: str) -> tuple[Any, ...]:
    """The class `name` from `module` of each package in use. If none is yet, the first one that imports."""
    # A package that the program imports later takes over what they share, as it would without ours.
    in_use = [package for package in PACKAGES if sys.modules.get(package)]
    found, errors = [], []
    for package in in_use or PACKAGES:
        try:
            found.append(getattr(importlib.import_module(f"{package}.{module}"), name))
        except Exception as error:  # not installed, or a stale copy
            errors.append(error)
        if found and not in_use:
            break
    if not found:
        raise ImportError(_MISSING) from errors[0]
    return tuple(dict.fromkeys(found))
