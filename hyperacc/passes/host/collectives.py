"""`collectives`: the collective library's recommended settings. Only HCCL's maker publishes any."""

import os
import sys
from collections.abc import Mapping

from hyperacc.errors import ConfigError
from hyperacc.hardware import hccl
from hyperacc.options import Options
from hyperacc.passes.base import Declined, Pass
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.log import logger

#: Variables that stood before the process group was made, which a later run may set again.
_in_time: set[tuple[str, str]] = set()


def set_before_group(wanted: Mapping[str, str], edits: Edits) -> list[str]:
    """Set the variables that the user has not. Returns those that the process group has missed."""
    missing = [name for name in wanted if not os.environ.get(name)]
    for name in missing:
        edits.set_variable(name, wanted[name])
    if not ranks.has_group():
        _in_time.update((name, os.environ[name]) for name in wanted)
    return [name for name in missing if (name, wanted[name]) not in _in_time]


def _is_deterministic() -> bool:
    is_enabled = getattr(sys.modules.get("torch"), "are_deterministic_algorithms_enabled", None)
    return is_enabled is not None and is_enabled()


def _recommended(product: str, options: Options) -> dict[str, str]:
    wanted = dict(hccl.PRESETS[product][options["comm.preset"]])
    if _is_deterministic():
        wanted.pop(hccl.DETERMINISTIC, None)
    # A value of ours must not make one of the user's invalid, as AIV does a long timeout.
    theirs = len(list(hccl.problems(product, os.environ)))
    return {
        name: value
        for name, value in wanted.items()
        if len(list(hccl.problems(product, {name: value, **os.environ}))) == theirs
    }


def preset(options: Options, edits: Edits) -> None:
    """For entry points that are made before the process group and meet their job only after it."""
    if options.enabled("collectives") and not ranks.has_group():
        try:
            product = hccl.product()
        except Exception:
            return  # the pass meets the same error, and reports it
        if product:
            set_before_group(_recommended(product, options), edits)


class Collectives(Pass):
    def can_apply_at_import(self) -> bool:
        return False  # `preset` has acted, and the device will tell whether HCCL is used

    def declines(self, target: object) -> str | None:
        if self.device.collectives != "HCCL":
            return f"{self.device.collectives} keeps its own defaults"
        return None if hccl.product() else "settings are published only for Atlas A2 and A3"

    def apply(self, target: object) -> None:
        product = str(hccl.product())
        for problem in hccl.problems(product, os.environ):
            if not self.auto:
                raise ConfigError(f"variable: {problem}")
            self._warn(problem)  # a later HCCL may allow more than we know
        wanted = _recommended(product, self.options)
        if late := set_before_group(wanted, self.edits):
            reason = (
                f"too late for {', '.join(late)}, because the process group exists. Create hyperacc's "
                "callback or plugin before it, or start the job with `hyperacc run`"
            )
            logger.warning("[collectives] %s.", reason[0].upper() + reason[1:])
            raise Declined(reason)
        if _is_deterministic() and os.environ.get(hccl.DETERMINISTIC) == "false":
            self._warn(f"Deterministic algorithms are on, but HCCL's need {hccl.DETERMINISTIC}=true.")
        shown = [f"{n}={os.environ[n]}{'' if os.environ[n] == v else ' (yours)'}" for n, v in wanted.items()]
        self.outcome.note(f"Atlas {product}, {self.options['comm.preset']}: {', '.join(shown)}")
        self.outcome.done = True

    def _warn(self, problem: str) -> None:
        logger.warning("[collectives] %s", problem)
        self.outcome.note(problem)


PASS = Collectives
