"""Makes every way in see the trial's options, whatever the script, the variables and their files say."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from hyperacc.options import FEATURES, Options
from hyperacc.runtime.edits import Edits
from hyperacc.tools.harness.protocol import Spec
from hyperacc.tools.tune.plans import ENABLING

#: The job's own choices that would beat a config file: for each option, its value and its source.
overrides: dict[str, tuple[Any, str]] = {}

_FEATURES = {feature.name for feature in FEATURES}


def _shapes_a_feature(name: str) -> bool:
    """True for settings such as `compile_backend`, and false for diagnostics."""
    return name not in _FEATURES and (name.split("_")[0] in _FEATURES or name in ("comm.preset", "cache_dir"))


def _beats_a_file(source: str) -> bool:
    return source.endswith(("keyword", "(keyword)")) or (source[:3] == "HA_" and "USE_ALL" not in source)


def pin(spec: Spec) -> None:
    def resolve(
        real: Callable[..., Options], keywords: Any = None, config: Any = None, **rest: Any
    ) -> Options:
        theirs = real(keywords, config, **rest)
        overrides.update(
            {n: (theirs[n], source) for n, source in theirs.sources.items() if _beats_a_file(source)}
        )
        if config:
            overrides["config"] = os.path.abspath(config), "keyword"
        ours = real(spec.options, environ={})
        values, sources = dict(ours.values), dict(ours.sources)
        for layer in (real(config=spec.config, environ={}), theirs):
            for name in filter(_shapes_a_feature, values.keys() - spec.options.keys()):
                if layer.was_set(name):
                    values[name], sources[name] = layer[name], layer.sources[name]
            for name in filter(layer.is_on, ENABLING):
                values[name], sources[name] = layer[name], layer.sources[name]
                overrides.pop(name, None)
        return Options(values, sources, skips_timing=spec.untimed)

    # The ways in import the function by name, and none of them is loaded yet.
    for module in ("hyperacc.options.resolve", "hyperacc.options"):
        Edits().wrap(importlib.import_module(module), "resolve", resolve)
