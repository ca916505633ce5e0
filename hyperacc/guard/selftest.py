"""Tries a Triton kernel in a subprocess first: a bad memory access on a GPU cannot be caught."""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from hyperacc.guard.cache import Cache
from hyperacc.hardware import devices
from hyperacc.runtime.log import logger

_TIMEOUT = 240


@functools.cache
def _sources() -> str:
    """A digest of the operators' code, since kernels share parts across folders."""
    files = sorted((Path(__file__).parents[1] / "ops").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def problem(name: str, device: torch.device, cache: Cache) -> str | None:
    """None if the operator passes on this kind of device, otherwise what went wrong."""
    try:
        key = _sources(), devices.triton_version()
    except ImportError as error:
        return f"Triton does not import ({error})"
    if cache.get(name, key, device):
        return None
    logger.info("Testing the %s kernel on this kind of device, once.", name)
    command = [sys.executable, "-m", "hyperacc.ops.core.selftest", name, str(device)]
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
