"""Compiles csrc/ once for each state of the sources and each build of torch."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "csrc"
CACHE = Path(__file__).parents[2] / "build/second_device"
#: The release of torch in the project's own environment. With it, a failed build is a fault of ours.
TESTED_TORCH = "2.14"
#: The oldest release on which the device has run.
LEAST_TORCH = "2.7"


class Unavailable(ImportError):
    """The device cannot be built for this release of torch."""


def shared_library():
    """The path of the library, which is built first if the cache lacks it."""
    if torch.__version__ < LEAST_TORCH:
        raise Unavailable(f"the simulated device needs torch {LEAST_TORCH}")
    command = _command()
    digest = hashlib.sha256(repr((command, torch.__version__, torch.version.git_version)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    target = CACHE / f"{digest.hexdigest()[:16]}.so"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Another process may have built it while this one waited for the lock.
            if not target.exists():
                _compile(command, target)
    return target


def _command():
    root = Path(torch.__file__).parent
    return [
        os.environ.get("CXX", "c++"),
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-isystem{root}/include",
        str(SOURCES / "library.cpp"),
        *(f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-Wl,--no-undefined"),
    ]


def _compile(command, target):
    partial = target.with_suffix(".partial")
    done = subprocess.run([*command, "-o", partial], capture_output=True, text=True)
    if done.returncode == 0:
        partial.rename(target)
        return
    problem = f"the simulated device does not build with torch {torch.__version__}"
    if torch.__version__.startswith(f"{TESTED_TORCH}."):
        raise RuntimeError(f"{problem}:\n{done.stderr[-4000:]}")
    first_error = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-200:])
    raise Unavailable(f"{problem}: {first_error}")
