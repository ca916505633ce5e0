"""Puts MKL on its fast code path while the benchmarks run.

torch's matrix products come from MKL, which picks slower kernels on any x86 processor that is not Intel's.
hyperacc's `matmul` avoids those, so it would look better there than it is. A preloaded library can answer
MKL's questions about the vendor instead, for every contender alike.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from hyperacc.hardware import topology

_PRELOAD, _LIBRARY = "LD_PRELOAD", "hyperacc_mkl_fast_path.so"
_SOURCE = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""


def has_slow_path() -> bool:
    return any(vendor in topology.cpu_identity() for vendor in ("AuthenticAMD", "HygonGenuine"))


def is_preloaded() -> bool:
    return _LIBRARY in os.environ.get(_PRELOAD, "")


def describe() -> str:
    if not has_slow_path():
        return "as installed"
    return "fast path" if is_preloaded() else "slow path"


def as_installed(variables: Mapping[str, str]) -> dict[str, str]:
    """The environment of a process that is to keep the slow path."""
    others = [path for path in variables.get(_PRELOAD, "").split() if not path.endswith(_LIBRARY)]
    return {**variables, _PRELOAD: " ".join(others)}


@contextlib.contextmanager
def fast_path() -> Iterator[None]:
    """For this process and those that it starts. Once torch is imported, it is too late for this one."""
    if not has_slow_path() or "torch" in sys.modules:
        yield
        return
    before = os.environ.get(_PRELOAD, "")
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, _LIBRARY))
        try:
            command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
            subprocess.run(command, input=_SOURCE, text=True, check=True)
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
            os.environ[_PRELOAD] = f"{library} {before}"
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"MKL stays on its slow path, which flatters hyperacc: {error}", file=sys.stderr)
        try:
            yield
        finally:
            os.environ[_PRELOAD] = before
