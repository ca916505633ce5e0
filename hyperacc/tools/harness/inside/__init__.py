"""What runs in a trial's own processes. hyperacc_startup.pth calls `start` before anything else."""

import functools
import importlib
import os

from hyperacc.runtime.imports import when_imported
from hyperacc.tools.harness.inside import patches, pinning
from hyperacc.tools.harness.protocol import CACHES_VARIABLE, FOLDER_VARIABLE, Channel


@functools.cache  # a virtual environment runs .pth lines twice
def start() -> None:
    channel = Channel(os.environ[FOLDER_VARIABLE])
    spec = channel.spec
    pinning.pin(spec)
    patches.seed(batches=spec.derandomize or spec.trace)
    patches.silence(channel.folder / "outputs")
    if caches := os.environ.get(CACHES_VARIABLE):
        patches.share_verdicts(caches)
    when_imported("torch", lambda _: importlib.import_module(f"{__name__}.recorder").Recorder(channel))
    channel.send("started")
