"""Plans: the options that a trial runs with. The empty plan is stock."""

from collections.abc import Iterable

from hyperacc.options import FEATURES
from hyperacc.options.kinds import AUTO, OFF
from hyperacc.tools.harness.protocol import NOT_IN_TRIALS, WAYS_IN, Plan

#: A plan as a key of a dict.
Key = frozenset[tuple[str, object]]

LOADER, WORKERS = "dataloader", "dataloader_workers"
COMPILE, MODE = "compile", "compile_mode"

_TUNABLE = [feature for feature in FEATURES if feature.name not in (*WAYS_IN, *NOT_IN_TRIALS)]
DEFAULT_SET = tuple(feature.name for feature in _TUNABLE if feature.in_default_set)
OPT_IN = tuple(feature.name for feature in _TUNABLE if not feature.in_default_set)
#: Another name for `ignored_labels`. Files may name it, but no trial does.
UNTRIED = ("linear_cross_entropy",)
#: Features that act within the process. Forcing the others on may change the host. `recompute` only slows.
HOOKS = tuple(feature.name for feature in _TUNABLE if feature.hook and feature.name != "recompute")
#: Where the user has turned one of these on, the job may need it, so it stays on throughout.
ENABLING = tuple(feature.name for feature in _TUNABLE if feature.enables)


def options_of(plan: Plan) -> Plan:
    """The plan in full, as a trial and the config file have it: whatever it does not name is off."""
    ways_in = dict.fromkeys(WAYS_IN, AUTO) if plan else {}
    return {"all": OFF} | ways_in | plan


def without(plan: Plan, names: Iterable[str]) -> Plan:
    dropped = set(names)
    return {name: value for name, value in plan.items() if name not in dropped}


def tried(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in UNTRIED]


def loader_part(plan: Plan) -> Plan:
    return {name: value for name, value in plan.items() if name in (LOADER, WORKERS)}


def key(plan: Plan) -> Key:
    return frozenset(plan.items())
