"""Stands in for a job's processes and for the clock, so that the search can meet any job in no time."""

import io
import math
import random
import signal
import types
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from hyperacc.hardware import limits
from hyperacc.options import FEATURES
from hyperacc.tools.harness.protocol import Facts, Result
from hyperacc.tools.harness.sandbox import Sandbox
from hyperacc.tools.tune import runner
from hyperacc.tools.tune.findings import Findings
from hyperacc.tools.tune.search import search
from hyperacc.tools.tune.summary import Progress


@dataclass
class World:
    #: The features that act, each with its speed-up of the computation. A tuple of them pays only together.
    gains: dict = field(default_factory=dict)
    #: Features that do something else: "wrong", "random", "crashed", "hung", "out of memory", "reverted".
    faults: dict = field(default_factory=dict)
    #: Features that auto declines.
    only_on: tuple = ()
    compute: float = 0.1
    loading: float = 0.001
    most_workers: int = 99
    compiling: float = 20.0
    length: int | None = None
    device: str = "cpu"
    jitter: float = 0.02
    seed: int = 0
    interrupt_at: float = math.inf
    now: float = 0.0
    #: The plan of every trial, and the most that were alive at once.
    started: list = field(default_factory=list)
    alive: int = 0
    most_alive: int = 0

    def tune(self, budget=600.0):
        self.random, self.signals = random.Random(self.seed), []
        findings = Findings(["train"])
        progress = Progress(findings, budget, io.StringIO())
        with (
            mock.patch.object(
                runner, "Trial", lambda command, variables, plan, spec, *_: Trial(self, plan, spec)
            ),
            mock.patch.object(runner, "time", types.SimpleNamespace(monotonic=lambda: self.now)),
            mock.patch.object(limits, "memory", lambda: (2**36, 2**36)),
            mock.patch.object(limits, "allowed_cpus", lambda: {0, 1}),
        ):
            request = runner.Request(["train"], budget, 96)
            try:
                search(runner.TrialRunner(request, Sandbox(Path()), progress, self.signals), findings)
            except runner.Interrupted:
                findings.cut_short = "the search was interrupted"
        findings.reconcile()
        return findings

    def acting(self, plan):
        known = {"dataloader", *self.faults}.union(*([n] if isinstance(n, str) else n for n in self.gains))
        return {name for name in known & plan.keys() if plan[name] == "on" or name not in self.only_on}

    def step(self, plan):
        present = self.acting(plan) | {f"compile_mode={plan.get('compile_mode')}"}
        gains = [gain for n, gain in self.gains.items() if present >= ({n} if isinstance(n, str) else set(n))]
        compute, workers = self.compute / math.prod(gains), plan.get("dataloader_workers")
        return max(compute, self.loading / workers) if workers else compute + self.loading


class Trial:
    def __init__(self, world, plan, spec):
        self.world, self.spec, self.result, self.is_live = world, spec, Result(plan, start_up=3.0), True
        self.faults = {world.faults.get(name) for name in world.acting(plan)}
        if plan.get("dataloader_workers", 0) > world.most_workers:
            self.faults.add("out of memory")
        self.luck = math.exp(world.random.gauss(0, 0.004))
        world.started.append(plan)
        world.alive += 1
        world.most_alive = max(world.most_alive, world.alive)
        world.now += 1.5

    @property
    def steps(self):
        return len(self.result.losses)

    def advance(self, steps, tick, timeout):
        world, result = self.world, self.result
        while self.is_live and self.steps < steps:
            if failure := self.faults & {"crashed", "hung", "out of memory"}:
                result.failure, result.cause = min(failure), "planted"
                return self.close()
            warm = self.steps < self.spec.warm_up
            seconds = world.step(result.plan) * self.luck * math.exp(world.random.gauss(0, world.jitter))
            seconds *= 3 if world.random.random() < 0.03 else 1  # the host was busy
            seconds += world.compiling * ("compile" in result.plan and not self.steps)
            (result.warm_up if warm else result.turns).append(seconds)
            for _ in range(1 if warm else self.spec.turn):
                self._step()
                world.now += seconds
            if world.now > world.interrupt_at:
                world.signals.append(signal.SIGINT)
            tick()

    def _step(self):
        drawn = "random" in self.faults and not self.spec.derandomize
        self.result.losses.append((1.05 if drawn else 1.0) * 5 / (1 + self.steps))
        if self.steps <= 5:
            self.result.norms.append([10.0, 0.55 if "wrong" in self.faults else 0.5])
        world, plan = self.world, self.result.plan

        def status(name):
            if name not in world.acting(plan):
                return "skipped" if name in plan else "off"
            return "reverted" if world.faults.get(name) == "reverted" else "applied"

        data = world.loading / world.step({})
        shares = {"data": data, "forward": 0.8 * (1 - data), "optimizer": 0.2 * (1 - data), "gc": 0.001}
        features = {f.name: {"status": status(f.name), "reason": "simulated"} for f in FEATURES}
        self.result.memory = 2**30
        self.result.facts = Facts(
            device=world.device,
            is_host=world.device == "cpu",
            has_graphs=world.device == "cuda",
            workers=0,
            length=world.length,
            draws_random_numbers="random" in world.faults.values(),
            report={"features": features, "steps": {"shares": shares}},
        )

    def close(self):
        self.world.alive -= self.is_live
        self.is_live = False


def verdicts(findings):
    return {row.name: row.verdict for row in findings.rows}


def row(findings, name):
    return next(found for found in findings.rows if found.name == name)
