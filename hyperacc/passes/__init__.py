"""The passes that apply the features, found through the table of options and applied in its order."""

import functools
import importlib

from hyperacc.options.table import FEATURES, Feature
from hyperacc.passes.base import Declined, Job, Pass, Phase, vetoes_under

__all__ = ["Declined", "Job", "Pass", "Phase", "passes_of", "vetoes_under"]

#: The package whose features act in each phase.
_PACKAGES = {Phase.PROCESS: "passes.host", Phase.MODEL: "passes.model"}
#: The phases that have a single feature.
_FEATURES = {Phase.OPTIMIZER: "optimizer", Phase.LOADER: "dataloader"}


def _pass_class(feature: Feature, phase: Phase) -> type[Pass] | None:
    """It imports only this phase's code, because the process passes must load without torch."""
    if feature.package == _PACKAGES.get(phase) or feature.name == _FEATURES.get(phase):
        return importlib.import_module(feature.module).PASS
    if phase is Phase.PROCESS and feature.supplies:
        return importlib.import_module("hyperacc.passes.host.extensions").Extensions
    if phase is Phase.MODEL and feature.package.startswith("ops."):
        fuse = importlib.import_module("hyperacc.passes.model.fuse")
        return fuse.Fuse if fuse.fusion_of(feature) else None
    return None


@functools.cache
def passes_of(phase: Phase) -> list[tuple[Feature, type[Pass]]]:
    return [(feature, cls) for feature in FEATURES if (cls := _pass_class(feature, phase))]
