"""Tries Triton kernels in a subprocess first: a bad memory access on a GPU cannot be caught.

One subprocess tests all that a model needs, before its first call. The ranks of a host take turns, so that
only the first has anything to do.
"""

import contextlib
import functools
import hashlib
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from hyperacc.guard import probe
from hyperacc.guard.cache import Cache
from hyperacc.guard.policy import Policy
from hyperacc.hardware import devices
from hyperacc.runtime.log import logger

_RUNNER = "hyperacc.ops.core.selftest"
_TIMEOUT = 480
#: Seconds for which other ranks take a failure as theirs. It may come from a busy device, so it is not kept.
_FAILURE_LIFE = 600
#: What a GPU in exclusive mode tells a second process.
_IS_EXCLUSIVE = "busy or unavailable"

_Place = tuple[torch.device, Cache]
_wanted: dict[_Place, set[str]] = {}
_problems: dict[tuple[str, _Place], str | None] = {}


@functools.cache
def _sources() -> str:
    """A digest of the operators' code, since kernels share parts across folders."""
    files = sorted((Path(__file__).parents[1] / "ops").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def expect(names: Iterable[str], policy: Policy) -> None:
    """These operators join the next test, if the guard will ask for one."""
    device = policy.device
    if policy.auto and not device.is_host and device.backend() == devices.TRITON:
        _wanted.setdefault(_place(device.device, policy.cache), set()).update(names)


def run_expected() -> None:
    while _wanted:
        place, names = _wanted.popitem()
        untested = sorted(name for name in names if (name, place) not in _problems)
        _problems.update(((name, place), found) for name, found in _test(untested, *place).items())


def problem(name: str, device: torch.device, cache: Cache) -> str | None:
    """None if the operator passes on this kind of device, otherwise what went wrong."""
    place = _place(device, cache)
    _wanted.setdefault(place, set()).add(name)
    run_expected()
    return _problems[name, place]


def _place(device: torch.device, cache: Cache) -> _Place:
    return devices.adapter(device).numbered().device, cache


def _test(names: list[str], device: torch.device, cache: Cache) -> dict[str, str | None]:
    try:
        key = _sources(), devices.triton_version()
    except ImportError as error:
        return dict.fromkeys(names, f"Triton does not import ({error})")
    results: dict[str, str | None] = {name: None for name in names if cache.get(name, key, device)}
    if len(results) == len(names):
        return results
    with _turn(cache):
        # The ranks of one launch share these variables.
        launch = key, [os.environ.get(name, os.getpid()) for name in ("MASTER_ADDR", "MASTER_PORT")]
        launch_key = launch, time.time() // _FAILURE_LIFE
        for name in names:
            if cache.get(name, key, device):
                results[name] = None
            elif cache.get(name, launch_key, device) is False:
                results[name] = "its self-test failed for another rank"
        while waiting := [name for name in names if name not in results]:
            for name, found in _in_subprocess(waiting, device).items():
                cache.put(name, launch_key if found else key, device, not found)
                results[name] = found
    return results


@contextlib.contextmanager
def _turn(cache: Cache) -> Iterator[None]:
    """Without a folder to lock in, each rank tests for itself."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            cache.folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((cache.folder / "self-tests.lock").open("a")), fcntl.LOCK_EX)
        yield


def _in_subprocess(names: list[str], device: torch.device) -> dict[str, str | None]:
    """The results up to the first operator that ends the process, and of that one."""
    logger.info("Testing kernels on this kind of device, once: %s.", ", ".join(names))
    command = [sys.executable, "-m", _RUNNER, str(device), *names]
    environment = os.environ | {"HA_DISABLE": "1"}
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        return dict.fromkeys(names, f"its self-test did not finish ({type(error).__name__})")
    found = dict(json.loads(line) for line in run.stdout.splitlines() if line.startswith('["'))
    if not found and _IS_EXCLUSIVE in run.stderr:
        logger.info("The device takes no second process, so the kernels are tested in this one.")
        with probe.isolated():
            found = {name: importlib.import_module(_RUNNER).run_samples(name, str(device)) for name in names}
    if unfinished := [name for name in names if name not in found]:
        found[unfinished[0]] = (run.stderr.strip().splitlines() or [f"exit status {run.returncode}"])[-1]
    return {name: cause and f"its self-test failed ({cause[:200]})" for name, cause in found.items()}
