"""Tries a Triton kernel in a subprocess first: a bad memory access on a GPU cannot be caught."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from pathlib import Path

import torch

from hyperacc.guard.cache import Cache
from hyperacc.hardware import devices
from hyperacc.log import logger
from hyperacc.ops import probe
from hyperacc.ops.operator import OPERATORS, TRITON, use_backend
from hyperacc.ops.sample import Maker

_TIMEOUT = 240


def _sources(name: str) -> list[bytes]:
    folder = Path(str(OPERATORS[name].module("reference").__file__)).parent
    return [file.read_bytes() for file in sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])]


@functools.cache
def problem(name: str, device: torch.device, cache: Cache) -> str | None:
    """None if the operator passes on this kind of device, otherwise what went wrong."""
    try:
        key = _sources(name), devices.triton_version()
    except ImportError as error:
        return f"Triton does not import ({error})"
    if cache.get(name, key, device):
        return None
    logger.info("Testing the %s kernel on this kind of device, once.", name)
    command = [sys.executable, "-m", "hyperacc.guard", name, str(device)]
    environment = os.environ | {"HA_DISABLE": "1"}
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its self-test did not finish ({type(error).__name__})"
    if run.returncode:
        last = (run.stderr.strip().splitlines() or [f"exit status {run.returncode}"])[-1]
        return f"its self-test failed ({last[:200]})"
    # Only a pass is kept: a failure may come from a busy device or a missing compiler.
    cache.put(name, key, device, True)
    return None


def run_samples(name: str, device: str) -> str | None:
    """Compare the Triton kernel with the reference on the operator's samples, in this process."""
    operator = OPERATORS[name]
    for sample in operator.module("samples").SAMPLES:
        for dtype in (d for d in (torch.float32, torch.float16) if d in operator.dtypes):
            arguments = sample.arguments(Maker(dtype, device))
            expected = probe.evaluate(operator.module("reference").forward, arguments)
            with use_backend(TRITON):
                actual = probe.evaluate(operator, arguments)
            if found := probe.disagreement(expected, actual, probe.TOLERANCE[dtype]):
                return f"{name} on {sample.name} in {dtype}: {found}"
    return None
