"""Loads the C++ kernels for this CPU and calls them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hyperacc.runtime.log import logger

Struct = ctypes.Array[ctypes.c_int64]
Argument = Tensor | torch.dtype | float | ctypes.Array | None

#: These mirror `Dtype`, `Status` and `type_letter` in csrc/core/common.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ERRORS = {
    1: (TypeError, "unsupported dtype"),
    2: (RuntimeError, "torch's thread pool failed"),
    3: (IndexError, "index out of bounds"),
    4: (MemoryError, "not enough memory for its working buffers"),
    5: (ValueError, "a size or a setting is beyond its limits"),
}
_CTYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_double}

_BY_CAPABILITY = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}


def _source_hash(folder: Path) -> str:
    files = sorted([*folder.rglob("*.cpp"), *folder.rglob("*.h")], key=str)
    digests = "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    return hashlib.sha256(digests.encode()).hexdigest()


def _lend_pool(library: ctypes.CDLL) -> None:
    # Symbols are also looked up in a library's dependencies, which gives us torch's own OpenMP runtime.
    core = next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"), None)
    handle = ctypes.CDLL(str(core)) if core else None
    names = ("torch_parallel_for", "GOMP_parallel", "omp_get_max_threads")
    library.ha_lend_pool(*(getattr(handle, name, None) for name in names))


@functools.cache
def _load() -> tuple[ctypes.CDLL | None, str]:
    # An editable install has two folders: the checkout, and one in site-packages with the libraries.
    folders = [Path(folder) for folder in sys.modules["hyperacc"].__path__]
    variants = _BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))
    candidates = ((name, folder / "_native" / f"lib{name}.so") for name in variants for folder in folders)
    variant, path = next(((name, path) for name, path in candidates if path.exists()), ("", None))
    if path is None:
        return _without("hyperacc was installed without a C++ compiler")
    try:
        library = ctypes.CDLL(str(path))
        _lend_pool(library)
    except OSError as error:
        return _without(f"the C++ kernels do not load ({error})")
    library.ha_source_hash.restype = ctypes.c_char_p
    sources = Path(__file__).parents[2] / "csrc"
    if (sources / "core/runtime.cpp").exists() and _source_hash(sources) != library.ha_source_hash().decode():
        return _without("csrc/ has changed since the kernels were built; run `make setup`")
    return library, variant


def _without(reason: str) -> tuple[None, str]:
    logger.warning("CPU operators run on their PyTorch references: %s.", reason)
    return None, reason


def available() -> bool:
    return _load()[0] is not None


def describe() -> str:
    """The instruction set in use, or why there are no kernels."""
    return _load()[1]


def build() -> str:
    """Differs between any two builds of the kernels that may compute or perform differently."""
    library, variant = _load()
    return f"{variant} {library.ha_source_hash().decode()}" if library else ""


def is_tuned() -> bool:
    """True for the instruction sets on which our GEMM keeps up with a vendor's library."""
    return describe() in ("avx2", "avx512")


def lanes() -> int:
    """The float32 values in one of the kernels' vectors."""
    return {"avx512": 16, "avx2": 8}.get(describe(), 4)


def struct(*fields: int) -> Struct:
    """A C struct of 64-bit integers, to pass as a pointer."""
    return (ctypes.c_int64 * len(fields))(*fields)


class Kernel:
    """A function that csrc/ defines with `HA_KERNEL`. The library itself gives its argument types.

    Tensors are passed as pointers and dtypes as their codes. The caller vouches for shapes and strides.
    `bad_index` says what is wrong when the kernel refuses an index that it read from the data.
    """

    def __init__(self, name: str, bad_index: str = "") -> None:
        self.name, self._bad_index = name, bad_index

    @functools.cached_property
    def signature(self) -> str:
        """A letter for each argument of the C prototype: p for a pointer, i for an i64, f for a double."""
        read = getattr(_load()[0], f"{self.name}_signature")
        read.restype = ctypes.c_char_p
        return read().decode()

    @functools.cached_property
    def _function(self) -> Callable[..., int]:
        function = getattr(_load()[0], self.name)
        function.argtypes = [_CTYPES[letter] for letter in self.signature]
        return function

    def __call__(self, *arguments: Argument) -> None:
        if len(arguments) != len(self.signature):  # ctypes would accept too many
            raise TypeError(f"{self.name} takes {len(self.signature)} arguments, got {len(arguments)}")
        raw = [
            a.data_ptr() if isinstance(a, Tensor) else DTYPES[a] if type(a) is torch.dtype else a
            for a in arguments
        ]
        if status := self._function(*raw):
            error, message = _ERRORS[status]
            if error is IndexError and self._bad_index:
                message = self._bad_index
            raise error(f"{self.name.removeprefix('ha_')}: {message}")
