"""What a trial is told and what it reports, and the files in its folder through which both pass.

Neither side polls the files, which would take time from the trial that is being measured. The harness
sleeps on a named pipe, the doorbell, into which a trial writes after each record. A trial sleeps on
another, its gate, which the harness closes to wake all ranks at once.
"""

import contextlib
import json
import os
import select
import signal
import statistics
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from hyperacc.runtime import timing
from hyperacc.runtime.files import write_atomically

#: Names the trial's folder, and so marks its processes.
FOLDER_VARIABLE = "HYPERACC_TRIAL_FOLDER"
#: Makes the start-up hook load the recorder, for a command that does not report its steps itself.
RECORDER_VARIABLE = "HYPERACC_TRIAL"
#: Names the folder that all trials share for their caches, because they cannot write the real ones.
CACHES_VARIABLE = "HYPERACC_TRIAL_CACHES"
#: Losses and gradients are compared over this many steps, which are never timed.
CHECKED_STEPS = 5
#: The options that set a trial apart from stock.
Plan = dict[str, Any]
#: Features that only attach to a framework, so that the others can act.
WAYS_IN = ("lightning", "accelerate")
CRASHED, HUNG, OUT_OF_MEMORY = "crashed", "hung", "out of memory"
#: Features that have nothing to do in a trial that does not save.
NOT_IN_TRIALS = ("async_checkpoint",)

#: What `Trace` holds of a step.
SAMPLES, SETTINGS, INITIAL, INPUTS = "samples", "settings", "initial values", "inputs"
LOSSES, GRADIENTS, UPDATES, BUFFERS = "losses", "gradients", "weight updates", "buffers"
#: What it holds of the job's own output.
FIGURES, VALIDATION, CHECKPOINTS = "logged figures", "validation", "checkpoints"
#: A traced Lightning job validates on at most this many batches of each loader.
VALIDATION_BATCHES = 32
#: What a trial may tell of itself in `Result.marks`.
BEGAN_SAVING, REMOTE_SAVE = "a framework began to save", "a save that may leave this host was skipped"
PAST_TRAINING, CUT_VALIDATION = "the script went on after training", "validation was cut short"


class TrialError(Exception):
    """The command cannot be measured."""


def ended_note(steps: int) -> str:
    return (
        f"The job ended by itself after {steps} steps in a trial, so the script's last lines ran. "
        f"`--steps {steps}` prevents that."
    )


@dataclass(frozen=True)
class Spec:
    """How a trial is to run."""

    options: dict[str, Any] = field(default_factory=dict)
    #: A file whose other settings apply too.
    config: str = ""
    #: The job's own keywords, variables and files hold for all that `options` does not name.
    own_options: bool = False
    #: Features that the job has turned on, and may not run without, stay on.
    keep_enabling: bool = True
    #: Steps are recorded one by one up to `warm_up`, and from then on `turn` at a time. 0: all allowed.
    warm_up: int = CHECKED_STEPS
    turn: int = 1
    #: Stop the loaders' workers too while waiting, because another trial has its turn.
    freeze: bool = False
    #: Watch every module in the first step, to learn which number formats it uses.
    watch_precision: bool = False
    #: Let the guard admit kernels without timing them, so that a check sees all that a run could choose.
    untimed: bool = False
    #: Move the initial weights by this many rounding errors.
    perturb: int = 0
    #: Have every rank send a `Trace`.
    trace: bool = False
    #: Turn dropout off.
    derandomize: bool = False
    #: Seed each batch by its indices, so that its augmentation is the same in whichever process loads it.
    seed_batches: bool = False
    #: Let the frameworks save their checkpoints. Only an overlay makes that harmless.
    saves: bool = False
    #: The process ends with Lightning's `fit` or the Trainer's `train`, unless at most this many steps are
    #: allowed by then.
    past_training_within: float = 0


@dataclass
class Facts:
    """What a trial has found out about its job."""

    #: From the device's adapter, which the harness cannot ask without importing torch.
    device: str = ""
    is_host: bool = True
    has_graphs: bool = False
    is_distributed: bool = False
    precisions: list[str] = field(default_factory=list)
    #: The training loader's workers, and its batches in an epoch. None without a loader or a length.
    workers: int | None = None
    epoch: int | None = None
    batches_per_step: int = 1
    #: The job's steps, where its framework knows them.
    length: int | None = None
    draws_random_numbers: bool = False
    peak_bytes: int = 0
    #: hyperacc's report, and the job's own choices of options that the trial ignored.
    report: dict[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, tuple[object, str]] = field(default_factory=dict)


class Figure(NamedTuple):
    """One value that the job has logged."""

    #: The next step to end, and whether that step's own computation logged the value.
    step: int
    in_step: bool
    #: `VALIDATION` if the framework says so, otherwise `FIGURES`.
    kind: str
    #: The function that it was logged through.
    source: str
    name: str
    value: float


class Save(NamedTuple):
    """One file that the job has saved."""

    #: The next step to end.
    step: int
    #: Without its folder. Empty if it is not known.
    file: str
    #: By name: each tensor's dtype and shape in words, and its sketch.
    tensors: dict[str, tuple[str, list[float]]]


@dataclass
class Trace:
    """What one rank trained on, and what became of its model."""

    #: One for each step.
    losses: list[float] = field(default_factory=list)
    #: For each batch that a loader gave: the step in which it did, and a checksum.
    batches: list[tuple[int, int]] = field(default_factory=list)
    #: For each warm-up step, by quantity and then by name: a setting's value, or a tensor's sketch and by
    #: how much its own number format may have rounded that.
    states: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    #: The rank has come to its end, so this also holds what followed its last step.
    ended: bool = False

    def extend(self, record: Mapping[str, Any]) -> None:
        self.losses += record["losses"]
        self.batches += record["batches"]
        self.states += record["states"]
        self.figures += map(Figure._make, record["figures"])
        self.saves += map(Save._make, record["saves"])
        self.ended = record["ended"]


@dataclass
class Result:
    plan: Plan
    #: `CRASHED`, `HUNG`, `OUT_OF_MEMORY` or nothing, then its cause in a line, and the end of the output.
    failure: str = ""
    cause: str = ""
    output: str = ""
    #: If the sandbox refused it a write: what the user can do about that.
    advice: str = ""
    #: It failed in this step or before. The steps of a turn are reported only at its end.
    failed_by: int = 0
    #: The job came to its own end.
    ended: bool = False
    #: One for each step.
    losses: list[float] = field(default_factory=list)
    #: For each checked step, the norm of each parameter's gradient.
    norms: list[list[float]] = field(default_factory=list)
    #: Seconds until the model's first call, of each warm-up step, and of a step in each timed turn.
    start_up: float = 0.0
    warm_up: list[float] = field(default_factory=list)
    turns: list[float] = field(default_factory=list)
    #: Peak bytes.
    memory: int = 0
    facts: Facts = field(default_factory=Facts)
    #: By rank, if the spec asked for them.
    traces: dict[int, Trace] = field(default_factory=dict)
    #: Events such as `BEGAN_SAVING`.
    marks: set[str] = field(default_factory=set)

    @property
    def step_seconds(self) -> float:
        """The mean of the timed turns, or before those the quickest step."""
        return statistics.fmean(self.turns) if self.turns else min(self.warm_up)

    @property
    def what_failed(self) -> str:
        return "ran out of memory" if self.failure == OUT_OF_MEMORY else self.failure

    def raise_if_failed(self, when: str) -> None:
        if self.failure:
            what = f"the command {self.what_failed} {when} ({self.cause})."
            output = f"Its output ends with:\n{self.output}"
            raise TrialError(" ".join(filter(None, [what, self.advice, output])))

    @property
    def traced_steps(self) -> int:
        """The steps that every rank in `traces` has made."""
        return min((len(trace.losses) for trace in self.traces.values()), default=0)

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        return self.facts.report.get("features", {})

    @property
    def applied(self) -> list[str]:
        return [n for n, found in self.features.items() if found["status"] == "applied" and n not in WAYS_IN]

    @property
    def shares(self) -> dict[str, float]:
        """Where the step goes. Known only under `step_times`, and not of a step that is compiled whole."""
        shares = (self.facts.report.get("steps") or {}).get("shares") or {}
        return shares if any(shares.values()) else {}


@dataclass(frozen=True)
class Comparison:
    """Two trials that ran the same steps."""

    before: Result
    after: Result

    @property
    def speedup(self) -> timing.Speedup | None:
        """None if either has too few turns."""
        enough = min(len(self.before.turns), len(self.after.turns)) >= timing.LEAST_TURNS
        return timing.compare(self.before.turns, self.after.turns) if enough else None


class Channel:
    """The trial's end."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        #: For whatever a framework insists on writing somewhere.
        self.outputs = self.folder / "outputs"
        self._marks: set[str] = set()
        self.spec = Spec(**json.loads((self.folder / "spec").read_text()))
        #: When the trial last stopped waiting, by `time.perf_counter`.
        self.resumed = 0.0
        #: The steps that were allowed then.
        self.limit = 0

    def allowed(self) -> int:
        return int((self.folder / "allowed").read_text())

    def wait(self, steps: int) -> None:
        """Sleep until more than this many steps are allowed."""
        while steps >= (allowed := self.allowed()):
            if self.spec.freeze:
                # Workers that loaded ahead during another trial's turn would make loading look free.
                os.killpg(0, signal.SIGSTOP)
                continue
            # A blocking open would never return if the harness had closed this gate just now.
            gate = os.open(self.folder / f"gate-{allowed}", os.O_RDONLY | os.O_NONBLOCK)
            os.set_blocking(gate, True)
            os.read(gate, 1)
            os.close(gate)
            if self.allowed() == allowed:
                os._exit(1)  # the gate closed because the harness died
        self.limit, self.resumed = allowed, time.perf_counter()

    def send(self, kind: str, **content: object) -> None:
        record = {"kind": kind, "pid": os.getpid(), "group": os.getpgrp(), **content}
        with (self.folder / "records").open("ab", buffering=0) as file:
            file.write(json.dumps(record, default=str).encode() + b"\n")
        self.ring()

    def mark(self, event: str) -> None:
        if event not in self._marks:
            self._marks.add(event)
            self.send("mark", event=event)

    def ring(self) -> None:
        doorbell = os.open(self.folder / "doorbell", os.O_RDWR | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes the harness just as well
            os.write(doorbell, b".")
        os.close(doorbell)


class ControlChannel(Channel):
    """The harness's end, which creates the folder."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        folder.mkdir()
        for name, text in {"spec": json.dumps(asdict(spec)), "allowed": "0", "records": ""}.items():
            write_atomically(folder / name, text.encode())
        super().__init__(folder)
        self._doorbell, self._gate = self._new_pipe("doorbell"), self._new_pipe("gate-0")
        self._position = 0

    def _new_pipe(self, name: str) -> BinaryIO:
        os.mkfifo(self.folder / name)
        return (self.folder / name).open("r+b", buffering=0)

    def allow(self, steps: int) -> None:
        """Let the trial run until it has made this many steps."""
        if steps > self.allowed():
            with self._gate:
                self._gate = self._new_pipe(f"gate-{steps}")
                write_atomically(self.folder / "allowed", str(steps).encode())

    def sleep(self, seconds: float | None) -> None:
        """Return when the doorbell rings, or after that long."""
        doorbell = select.poll()
        doorbell.register(self._doorbell, select.POLLIN)
        if doorbell.poll(None if seconds is None else 1000 * seconds):
            self._doorbell.read(4096)

    def receive(self) -> list[dict[str, Any]]:
        """The whole records that have arrived since the last call."""
        with (self.folder / "records").open("rb") as file:
            file.seek(self._position)
            lines = file.read().split(b"\n")[:-1]
        self._position += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self._doorbell.close()
        self._gate.close()
