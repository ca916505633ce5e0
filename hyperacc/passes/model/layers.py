"""Counts a model's layers by the features that could serve them, so that the report can name the rest."""

from collections.abc import Iterator

from torch import nn

from hyperacc.options import FEATURES
from hyperacc.outcomes import Report
from hyperacc.passes.model import norm_act
from hyperacc.passes.model.blocks import CONTAINERS, has_children
from hyperacc.passes.model.fuse import fusion_of
from hyperacc.runtime.interception import is_intercepted

_NO_WORK = (*CONTAINERS, nn.Sequential, nn.ParameterList, nn.ParameterDict, nn.Identity, nn.Flatten)


def survey(model: nn.Module, report: Report) -> None:
    """Call it once the passes have been applied."""
    fusions = {f.name: found for f in FEATURES if f.package.startswith("ops.") and (found := fusion_of(f))}
    near_misses = {layer for outcome in report.features.values() for layer in outcome.left_alone}

    def walk(module: nn.Module, around: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
        """`around` are the features that replace the parent's `forward`, its activation included."""
        if module in report.surveyed:  # it is shared, or `test` follows `fit`
            return
        report.surveyed.add(module)
        name, replacing = type(module).__name__, tuple(f for f in fusions if is_intercepted(module, f))
        has_weights = next(module.parameters(recurse=False), None) is not None
        is_layer = has_weights or not has_children(module) or name in near_misses
        if is_layer and not isinstance(module, _NO_WORK):
            routes = [feature for feature, fusion in fusions.items() if fusion.serves(module)]
            routes += ["norm_act"] if isinstance(module, (*norm_act.NORMS, *norm_act.ACTIVATIONS)) else []
            yield name, tuple(dict.fromkeys([*replacing, *routes, *(() if has_weights else around)]))
        for child in module.children():
            yield from walk(child, replacing)

    report.layers.update(walk(model, ()))
