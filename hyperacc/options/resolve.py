"""Merges keywords, variables and a file into the effective options."""

import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hyperacc.errors import ConfigError
from hyperacc.options.kinds import AUTO, BOOLEAN, OFF, ON, Kind, suggestion
from hyperacc.options.sections import SECTIONS, check_window, recorder_entries
from hyperacc.options.sources import DEFAULT, KEYWORD, Entry, Origin, Source
from hyperacc.options.table import ALIASES, FEATURES, OPTIONS, PERCEPTION, SETTINGS, Feature

DISABLE, CONFIG = "HA_DISABLE", "HA_CONFIG"
#: Set by `hyperacc run`, and by an `accelerate launch` that has our options: apply the default set.
LAUNCHED = "HYPERACC_LAUNCHED"
#: Set by such an `accelerate launch` when the user has not chosen a number of CPU threads.
THREADS_UNSET = "HYPERACC_THREADS_UNSET"
#: How many of another program's keys are compared with our names to find typing mistakes, which is slow.
MAX_SPELL_CHECKS = 100

ConfigPath = str | os.PathLike[str]
#: For each option that one source sets: its value, and where that came from.
Layer = dict[str, tuple[Any, Source]]


@dataclass(frozen=True)
class Options:
    values: Mapping[str, Any]
    sources: Mapping[str, Source]
    warnings: tuple[str, ...] = ()
    #: Auto admits every kernel that is right, so that a check sees all that a run could choose.
    skips_timing: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An older release pickled its sources as plain text, and lacked some options. Those stay off.
        older = _options(_defaults() | {feature.name: (OFF, DEFAULT) for feature in FEATURES})
        vars(self).update(state)
        aliased = {feature: self.values.get(alias, OFF) for alias, feature in ALIASES.items()}
        vars(self).update(
            values={**older.values, **aliased, **self.values}, sources={**older.sources, **self.sources}
        )

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def enabled(self, feature: str) -> bool:
        return self.values[feature] != OFF

    def is_on(self, feature: str) -> bool:
        return self.values[feature] == ON

    def must_act(self, feature: str) -> bool:
        """On by its own name. No job uses all that `perception` turns on."""
        # An older release's pickle has plain text as its sources.
        return self.is_on(feature) and not getattr(self.sources[feature], "grouped", False)

    def was_set(self, setting: str) -> bool:
        return self.sources[setting] != DEFAULT

    @property
    def any_enabled(self) -> bool:
        return any(self.enabled(feature.name) for feature in FEATURES)

    @property
    def diagnoses(self) -> bool:
        """True if a diagnostic was asked for by name."""
        switches = ("profiling.enable_profiling", "profiling.enable_memory_snapshot", "log_metrics")
        timeouts = ("comm.init_timeout_seconds", "comm.train_timeout_seconds")
        timed = self["step_times"] and self.was_set("step_times")
        return timed or recorder_entries(self.values) > 0 or any(self[name] for name in switches + timeouts)

    @property
    def active(self) -> bool:
        """True if there is anything to do."""
        return self.any_enabled or self.diagnoses


#: Given what a caller asked for, and the `config` that it named, returns the options to use instead.
Pin = Callable[[Options, ConfigPath | None], Options]
_pin: Pin | None = None


def pin_options(pin: Pin | None) -> None:
    """Let `pin` have the last word on every `resolve` in this process, as a trial needs. None ends that."""
    global _pin
    _pin = pin


def is_disabled(environ: Mapping[str, str] = os.environ) -> bool:
    return bool(_parse(BOOLEAN, DISABLE, environ.get(DISABLE), "variable"))


def is_launched() -> bool:
    return bool(os.environ.get(LAUNCHED))


def resolve(
    keywords: Mapping[str, Any] | None = None,
    config: ConfigPath | None = None,
    *,
    default_set: bool = True,
    environ: Mapping[str, str] = os.environ,
    pinned: bool = True,
) -> Options:
    """The effective options. `default_set` is the entry point's own default for the default set.

    `pinned=False` ignores `pin_options`.
    """
    given = _layer(Entry(name, value, KEYWORD) for name, value in (keywords or {}).items())
    if is_disabled(environ):
        # The way out must work even when a variable or the file is broken.
        off = OFF, Source(DISABLE, Origin.VARIABLE)
        options = _options(_defaults() | {feature.name: off for feature in FEATURES})
    else:
        variables = _variables(environ)
        file, warnings = _file(config if config is not None else environ.get(CONFIG, "").strip())
        inherited = {f.name: _inherit(f, (given, file, variables), default_set) for f in FEATURES}
        chosen = _with_aliases(_defaults() | inherited, file, variables, given)
        options = _options(chosen, *warnings, *_typos(environ))
        check_window(options.values, options.sources)
    return _pin(options, config) if _pin and pinned else options


def for_framework(feature: str) -> Options | None:
    """The options with which flags attach to a framework, or None if they do not.

    The shim attaches unless told not to, so that each flag takes effect through the framework's events.
    """
    options = resolve(default_set=is_launched())
    if options.is_on(feature):
        return resolve()
    through_shim = "hyperacc.auto" in sys.modules and options.active
    turned_off = options.was_set(feature) and not options.sources[feature].inherited
    return options if options.enabled(feature) or (through_shim and not turned_off) else None


def _defaults() -> Layer:
    return {setting.name: (setting.default, DEFAULT) for setting in SETTINGS}


def _options(chosen: Layer, *warnings: str) -> Options:
    names = [option.name for group in (FEATURES, SETTINGS) for option in group]
    return Options({n: chosen[n][0] for n in names}, {n: chosen[n][1] for n in names}, warnings)


def _inherit(feature: Feature, layers: Iterable[Layer], default_set: bool) -> tuple[str, Source]:
    if not feature.in_default_set:
        return OFF, DEFAULT
    for layer in layers:
        for master in ("all_hooks", "all") if feature.hook else ("all",):
            if master in layer:
                value, source = layer[master]
                return (OFF if value == OFF else AUTO), source.through(master)
    return (AUTO if default_set else OFF), DEFAULT


def _parse(kind: Kind, name: str, value: object, place: str) -> Any:
    """The value, or None when it is empty."""
    if isinstance(value, str):
        value = value.strip() or None
    if value is None:
        return None
    try:
        return kind.parse(value)
    except (ValueError, OverflowError):
        shown = "a section" if isinstance(value, dict) else reprlib.repr(value)
        hint = suggestion(value, kind.words) if isinstance(value, str) else ""
        raise ConfigError(f"{place}: {name} cannot be {shown}. Allowed: {kind.allowed}.{hint}") from None


def _flat(entries: Iterable[Entry]) -> Iterator[tuple[str, object, Source]]:
    """Opens each section into options named "section.key"."""
    for entry in entries:
        name, value, source = entry.key, entry.value, entry.source
        if name not in SECTIONS:
            yield name, value, source
        elif isinstance(value, Mapping):
            for key, inner in value.items():
                if isinstance(inner, Entry):  # from a file, so it has a line of its own
                    yield f"{name}.{key}", inner.value, inner.source
                else:
                    yield f"{name}.{key}", inner, source
        elif value is not None:
            raise ConfigError(
                f"{source}: {name} cannot be {reprlib.repr(value)}. Allowed: a section of keys."
            )


def _hint(name: str) -> str:
    section, dot, key = name.partition(".")
    if dot and section in SECTIONS:
        keys = [known.partition(".")[2] for known in OPTIONS if known.startswith(f"{section}.")]
        return suggestion(key, keys) or f" The keys of `{section}` are: {', '.join(keys)}."
    if homes := [known.partition(".")[0] for known in OPTIONS if known.endswith(f".{name}")]:
        return f" It belongs in the section `{'` or `'.join(homes)}`."
    names = [*(known for known in OPTIONS if "." not in known), *SECTIONS]
    return suggestion(name, names) or f" The options are: {', '.join(names)}."


def _layer(entries: Iterable[Entry]) -> Layer:
    layer: Layer = {}
    for name, value, source in _flat(entries):
        if name not in OPTIONS:
            raise ConfigError(f"{source}: unknown option {name[:80]!r}.{_hint(name)}")
        if (parsed := _parse(OPTIONS[name].kind, name, value, source)) is not None:
            layer[name] = parsed, source
    return _with_group(layer)


def _variables(environ: Mapping[str, str]) -> Layer:
    layer: Layer = {}
    for option in OPTIONS.values():
        parsed = _parse(option.kind, option.variable, environ.get(option.variable), "variable")
        if parsed is not None:
            layer[option.name] = parsed, Source(option.variable, Origin.VARIABLE)
    return _with_group(layer)


def _with_group(layer: Layer) -> Layer:
    """`perception` stands for each of its features that this layer does not name."""
    if PERCEPTION.name not in layer:
        return layer
    value, source = layer[PERCEPTION.name]
    members = [feature.name for feature in FEATURES if feature.package == PERCEPTION.package]
    return dict.fromkeys(members, (value, source.through(PERCEPTION.name, grouped=True))) | layer


def _with_aliases(*layers: Layer) -> Layer:
    """Merges the layers, weakest first. An alias that is on counts as its feature, in the alias's layer."""
    chosen = {name: entry for layer in layers for name, entry in layer.items()}
    for alias, feature in ALIASES.items():
        value, source = chosen[alias]
        strongest = next(layer for layer in reversed(layers) if alias in layer or feature in layer)
        if value != OFF and feature not in strongest:
            chosen[feature] = value, source.through(alias)
    return chosen


def _file(path: ConfigPath) -> tuple[Layer, list[str]]:
    """What the file sets, and warnings about it."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"keyword: config cannot be {reprlib.repr(path)}. Allowed: a YAML or TOML path.")
    if not path:
        return {}, []
    from hyperacc.options.files import read_options  # the parsers are slow to import

    ours: list[Entry] = []
    others: list[Entry] = []
    for entry in read_options(path):
        (ours if entry.key in OPTIONS or not entry.shared else others).append(entry)
    warnings = []
    for entry in others[:MAX_SPELL_CHECKS]:
        if hint := suggestion(entry.key, OPTIONS, cutoff=0.93):
            warnings.append(f"{entry.source}: {entry.key} is not a hyperacc option and has no effect.{hint}")
    return _layer(ours), warnings


def _typos(environ: Mapping[str, str]) -> list[str]:
    """Warnings about variables that look like mistyped ones of ours. Other software uses HA_ too."""
    ours = {DISABLE, CONFIG, *(option.variable for option in OPTIONS.values())}
    warnings = []
    for name in sorted(environ):
        if name.upper().startswith("HA_") and name not in ours:
            with_use = f"HA_USE_{name[3:].upper()}"
            hint = suggestion(with_use if with_use in ours else name, ours, cutoff=0.88)
            if hint:
                warnings.append(f"{name} is not a hyperacc variable and has no effect.{hint}")
    return warnings
