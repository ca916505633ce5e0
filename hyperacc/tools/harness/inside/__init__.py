"""What runs in a trial's own processes. hyperacc_startup.pth calls `start` before anything else."""

import functools
import importlib
import os

from hyperacc.runtime.imports import when_imported
from hyperacc.tools.harness.inside import logs, patches, pinning
from hyperacc.tools.harness.inside.frameworks import Frameworks
from hyperacc.tools.harness.inside.saves import Saves
from hyperacc.tools.harness.inside.witness import Witness
from hyperacc.tools.harness.protocol import CACHES_VARIABLE, FOLDER_VARIABLE, Channel


@functools.cache  # a virtual environment runs .pth lines twice
def start() -> None:
    channel = Channel(os.environ[FOLDER_VARIABLE])
    spec = channel.spec
    pinning.pin(spec)
    patches.seed(batches=spec.seed_batches)
    Frameworks(channel).silence()
    witness = Witness(channel)
    if spec.trace:
        logs.watch(witness)
        Saves(witness).watch()
    if caches := os.environ.get(CACHES_VARIABLE):
        patches.share_verdicts(caches)
    recorder = f"{__name__}.recorder"
    when_imported("torch", lambda _: importlib.import_module(recorder).Recorder(channel, witness))
    channel.send("started")
