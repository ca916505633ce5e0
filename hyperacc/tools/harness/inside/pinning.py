"""Makes every way in see the trial's options, whatever the script, the variables and their files say."""

import os
from typing import Any

from hyperacc.options import FEATURES, Options, pin_options, resolve
from hyperacc.options.resolve import ConfigPath
from hyperacc.options.sources import KEYWORD, Origin, Source
from hyperacc.tools.harness.protocol import NOT_IN_TRIALS, Spec

#: The job's own choices that would beat a config file: for each option, its value and its source.
overrides: dict[str, tuple[Any, str]] = {}

_FEATURES = {feature.name for feature in FEATURES}
_OTHER_SETTINGS = ("comm.preset", "cache_dir", "memory_budget_mb")


def _shapes_a_feature(name: str) -> bool:
    """True for settings such as `compile_backend`, and false for diagnostics."""
    return name not in _FEATURES and (name.split("_")[0] in _FEATURES or name in _OTHER_SETTINGS)


def _beats_a_file(source: Source) -> bool:
    return source.origin is Origin.KEYWORD or (source.origin is Origin.VARIABLE and not source.inherited)


def pin(spec: Spec) -> None:
    def trial_options(theirs: Options, config: ConfigPath | None) -> Options:
        above = {name: source for name, source in theirs.sources.items() if _beats_a_file(source)}
        overrides.update({name: (theirs[name], source) for name, source in above.items()})
        if config:
            overrides["config"] = os.path.abspath(config), KEYWORD
        ours = resolve(spec.options, environ={}, pinned=False)
        values, sources = dict(ours.values), dict(ours.sources)
        if spec.own_options:
            for name in values.keys() - {*spec.options, *(() if spec.saves else NOT_IN_TRIALS)}:
                if name in _FEATURES or _shapes_a_feature(name):
                    values[name], sources[name] = theirs[name], theirs.sources[name]
            return Options(values, sources)
        for layer in (resolve(config=spec.config, environ={}, pinned=False), theirs):
            for name in filter(_shapes_a_feature, values.keys() - spec.options.keys()):
                if layer.was_set(name):
                    values[name], sources[name] = layer[name], layer.sources[name]
            for name in (
                f.name for f in FEATURES if f.enables and spec.keep_enabling and layer.is_on(f.name)
            ):
                values[name], sources[name] = layer[name], layer.sources[name]
                overrides.pop(name, None)
        return Options(values, sources, skips_timing=spec.untimed)

    pin_options(trial_options)
