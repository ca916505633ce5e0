"""What the tuner and a trial tell each other, through files in the trial's folder."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

#: Names the folder. It loads `inside` through the start-up hook, and marks the trial's processes.
VARIABLE = "HYPERACC_TRIAL"
#: Losses and gradients are compared over this many steps, which are never timed.
CHECKED_STEPS = 5


@dataclass(frozen=True)
class Spec:
    options: dict[str, Any] = field(default_factory=dict)
    #: A file whose other settings apply too.
    config: str = ""
    #: Steps are recorded one by one up to `warm_up`, and from then on `turn` at a time.
    warm_up: int = CHECKED_STEPS
    turn: int = 1
    #: Stop the loaders' workers too while waiting, because another trial has its turn.
    freeze: bool = False
    #: Watch the whole first step, to learn its precision.
    survey: bool = False
    #: Let the guard admit kernels without timing them, so that a check sees all that a run could choose.
    untimed: bool = False
    #: Move the initial weights by a rounding error.
    nudge: bool = False
    #: Turn randomness off.
    calm: bool = False


class Channel:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._spec, self._allowed, self._records = (self.folder / n for n in ("spec", "allowed", "records"))
        self._position = 0

    def create(self, spec: Spec) -> None:
        self.folder.mkdir()
        self._spec.write_text(json.dumps(asdict(spec)))
        self._records.touch()
        self.allow(0)

    def spec(self) -> Spec:
        return Spec(**json.loads(self._spec.read_text()))

    def allow(self, steps: int) -> None:
        """Let the trial run until it has made this many steps."""
        partial = self._allowed.with_suffix(".new")
        partial.write_text(str(steps))
        partial.replace(self._allowed)

    def allowed(self) -> int:
        return int(self._allowed.read_text())

    def send(self, kind: str, **content: Any) -> None:
        line = json.dumps({"kind": kind, "pid": os.getpid(), **content}, default=str) + "\n"
        with self._records.open("ab", buffering=0) as file:
            file.write(line.encode())

    def receive(self) -> list[dict[str, Any]]:
        """The whole records that have arrived since the last call."""
        with self._records.open("rb") as file:
            file.seek(self._position)
            lines = file.read().split(b"\n")[:-1]
        self._position += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]
