"""Merges keywords, variables and a file into the effective options."""

from __future__ import annotations

import os
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hyperacc.errors import ConfigError
from hyperacc.options.kinds import AUTO, BOOLEAN, OFF, ON, Kind, suggestion
from hyperacc.options.sections import SECTIONS, check_window, recorder_entries
from hyperacc.options.table import FEATURES, OPTIONS, SETTINGS, Feature

DISABLE, CONFIG = "HA_DISABLE", "HA_CONFIG"
#: Set by `hyperacc run` and `accelerate launch --config`: load the shim, with the default set on auto.
LAUNCHED = "HYPERACC_LAUNCHED"
#: Set by `accelerate launch --config` when the user has not chosen a number of CPU threads.
THREADS_UNSET = "HYPERACC_THREADS_UNSET"
_DEFAULT = "default"
_MASTER_SOURCES = ("HA_USE_ALL", "all (", "all_hooks (")

#: For each option that one source sets: its value, and where that came from.
Layer = dict[str, tuple[Any, str]]


@dataclass(frozen=True)
class Options:
    values: Mapping[str, Any]
    sources: Mapping[str, str]
    warnings: tuple[str, ...] = ()
    #: Auto admits every kernel that is right, so that a check sees all that a run could choose.
    skips_timing: bool = False

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def enabled(self, feature: str) -> bool:
        return self.values[feature] != OFF

    def is_on(self, feature: str) -> bool:
        return self.values[feature] == ON

    def was_set(self, setting: str) -> bool:
        return self.sources[setting] != _DEFAULT

    @property
    def any_enabled(self) -> bool:
        return any(self.enabled(feature.name) for feature in FEATURES)

    @property
    def diagnoses(self) -> bool:
        """True if a diagnostic was asked for by name."""
        switches = ("profiling.enable_profiling", "profiling.enable_memory_snapshot")
        timeouts = ("comm.init_timeout_seconds", "comm.train_timeout_seconds")
        timed = self["step_times"] and self.was_set("step_times")
        return timed or recorder_entries(self.values) > 0 or any(self[name] for name in switches + timeouts)

    @property
    def active(self) -> bool:
        """True if there is anything to do."""
        return self.any_enabled or self.diagnoses


def is_disabled(environ: Mapping[str, str] = os.environ) -> bool:
    return bool(_parse(BOOLEAN, DISABLE, environ.get(DISABLE), "variable"))


def is_launched() -> bool:
    return bool(os.environ.get(LAUNCHED))


def resolve(
    keywords: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    *,
    default_set: bool = True,
    environ: Mapping[str, str] = os.environ,
) -> Options:
    """The effective options. `default_set` is the entry point's own default for the default set."""
    given = _layer((name, value, "keyword") for name, value in (keywords or {}).items())
    if is_disabled(environ):
        # The way out must work even when a variable or the file is broken.
        off: Layer = {feature.name: (OFF, DISABLE) for feature in FEATURES}
        return _options(_defaults() | off, ())
    variables = _variables(environ)
    file, warnings = _file(config if config is not None else environ.get(CONFIG, "").strip())
    chosen = _defaults() | file | variables | given
    for feature in FEATURES:
        if feature.name not in chosen:
            chosen[feature.name] = _inherit(feature, (given, file, variables), default_set)
    options = _options(chosen, (*warnings, *_near_misses(environ)))
    check_window(options.values, options.sources)
    return options


def for_framework(feature: str) -> Options | None:
    """The options with which flags attach to a framework, or None if they do not.

    The shim attaches unless told not to, so that each flag takes effect through the framework's events.
    """
    options = resolve(default_set=is_launched())
    if options.is_on(feature):
        return resolve()
    through_shim = "hyperacc.auto" in sys.modules and options.active
    turned_off = options.was_set(feature) and not options.sources[feature].startswith(_MASTER_SOURCES)
    return options if options.enabled(feature) or (through_shim and not turned_off) else None


def _defaults() -> Layer:
    return {setting.name: (setting.default, _DEFAULT) for setting in SETTINGS}


def _options(chosen: Layer, warnings: tuple[str, ...]) -> Options:
    names = [option.name for group in (FEATURES, SETTINGS) for option in group]
    return Options({n: chosen[n][0] for n in names}, {n: chosen[n][1] for n in names}, warnings)


def _inherit(feature: Feature, layers: Iterable[Layer], default_set: bool) -> tuple[str, str]:
    if not feature.in_default_set:
        return OFF, _DEFAULT
    for layer in layers:
        for master in ("all_hooks", "all") if feature.hook else ("all",):
            if master in layer:
                value, source = layer[master]
                label = source if source.startswith("HA_") else f"{master} ({source})"
                return (OFF if value == OFF else AUTO), label
    return (AUTO if default_set else OFF), _DEFAULT


def _parse(kind: Kind, name: str, value: Any, place: str) -> Any:
    """The value, or None when it is empty."""
    if isinstance(value, str):
        value = value.strip() or None
    if value is None:
        return None
    try:
        return kind.parse(value)
    except ValueError:
        shown = "a section" if isinstance(value, dict) else reprlib.repr(value)
        hint = suggestion(value, kind.words) if isinstance(value, str) else ""
        raise ConfigError(f"{place}: {name} cannot be {shown}. Allowed: {kind.allowed}.{hint}") from None


def _flat(entries: Iterable[tuple[str, Any, str]]) -> Iterator[tuple[str, Any, str]]:
    """Opens each section into entries named "section.key"."""
    for name, value, place in entries:
        if name not in SECTIONS:
            yield name, value, place
        elif isinstance(value, Mapping):
            for key, inner in value.items():
                # A file's entries know their own line.
                content, where = (inner.value, inner.place) if hasattr(inner, "place") else (inner, place)
                yield f"{name}.{key}", content, where
        elif value is not None:
            raise ConfigError(f"{place}: {name} cannot be {reprlib.repr(value)}. Allowed: a section of keys.")


def _hint(name: str) -> str:
    section, dot, key = name.partition(".")
    if dot and section in SECTIONS:
        keys = [known.partition(".")[2] for known in OPTIONS if known.startswith(f"{section}.")]
        return suggestion(key, keys) or f" The keys of `{section}` are: {', '.join(keys)}."
    if homes := [known.partition(".")[0] for known in OPTIONS if known.endswith(f".{name}")]:
        return f" It belongs in the section `{'` or `'.join(homes)}`."
    names = [*(known for known in OPTIONS if "." not in known), *SECTIONS]
    return suggestion(name, names) or f" The options are: {', '.join(names)}."


def _layer(entries: Iterable[tuple[str, Any, str]]) -> Layer:
    layer: Layer = {}
    for name, value, place in _flat(entries):
        if name not in OPTIONS:
            raise ConfigError(f"{place}: unknown option {name[:80]!r}.{_hint(name)}")
        if (parsed := _parse(OPTIONS[name].kind, name, value, place)) is not None:
            layer[name] = parsed, place
    return layer


def _variables(environ: Mapping[str, str]) -> Layer:
    layer: Layer = {}
    for option in OPTIONS.values():
        parsed = _parse(option.kind, option.variable, environ.get(option.variable), "variable")
        if parsed is not None:
            layer[option.name] = parsed, option.variable
    return layer


def _file(path: str | os.PathLike[str]) -> tuple[Layer, list[str]]:
    """What the file sets, and warnings about it."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"keyword: config cannot be {reprlib.repr(path)}. Allowed: a YAML or TOML path.")
    if not path:
        return {}, []
    from hyperacc.options.files import read_options  # PyYAML is slow to import

    ours, warnings = [], []
    for entry in read_options(path):
        if entry.key in OPTIONS or not entry.shared:
            ours.append((entry.key, entry.value, entry.place))
        elif hint := suggestion(entry.key, OPTIONS, cutoff=0.93):
            warnings.append(f"{entry.place}: {entry.key} is not a hyperacc option and has no effect.{hint}")
    return _layer(ours), warnings


def _near_misses(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Warnings about variables that look like mistyped ones of ours. Other software uses HA_ too."""
    ours = {DISABLE, CONFIG, *(option.variable for option in OPTIONS.values())}
    warnings = []
    for name in sorted(environ):
        if name.upper().startswith("HA_") and name not in ours:
            with_use = f"HA_USE_{name[3:].upper()}"
            hint = suggestion(with_use if with_use in ours else name, ours, cutoff=0.88)
            if hint:
                warnings.append(f"{name} is not a hyperacc variable and has no effect.{hint}")
    return tuple(warnings)
