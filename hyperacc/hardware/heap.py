"""glibc's heap and the kernel's huge pages."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path

from hyperacc.hardware import limits

_M_MXFAST, _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -2, -3, -4
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 14, 15
_PR_GET_THP_DISABLE = 42
_LARGEST_THRESHOLD = 32 << 20
_SMALLEST_HOLE = 1 << 20
#: glibc's defaults.
_MOST_MAPPINGS, _TOP_PAD = 65536, 128 << 10
#: A heap with huge pages grows by this much address space at a time. Advice for a new part comes up to 10 ms
#: late, and what has been touched by then has small pages.
_HUGE_TOP_PAD = 256 << 20

#: Whether the heap has been asked to use huge pages.
_is_huge = False


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_size_t, [ctypes.c_size_t]
    libc.free.argtypes = libc.malloc_trim.argtypes = [ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    return libc


@functools.cache
def foreign_allocator() -> str | None:
    """Why this process's memory does not come from glibc's malloc, or None if it does."""
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        return "this system does not use glibc"
    addresses = {ctypes.cast(c.malloc, ctypes.c_void_p).value for c in (_libc(), ctypes.CDLL("libc.so.6"))}
    return "another allocator is preloaded" if len(addresses) > 1 else None


def user_tuning() -> str | None:
    """The variable through which the user has tuned what we would tune."""
    if re.search(r"malloc\.(mmap|trim)", os.environ.get("GLIBC_TUNABLES", "")):
        return "GLIBC_TUNABLES"
    names = ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
    return next((name for name in names if name in os.environ), None)


def keep_mapped(largest: bool = True) -> bool:
    """Serve large blocks from the heap, and never shrink it. The `largest` are those above 32 MB."""
    # Aligning a tensor cuts small pieces off its block. In a fast bin they would keep its hole from merging.
    _libc().mallopt(_M_MXFAST, 0)
    _libc().mallopt(_M_MMAP_THRESHOLD, _LARGEST_THRESHOLD)
    _libc().mallopt(_M_TOP_PAD, _HUGE_TOP_PAD if _is_huge and not limits.has_address_limit() else _TOP_PAD)
    return bool(
        _libc().mallopt(_M_MMAP_MAX, 0 if largest else _MOST_MAPPINGS)
        and _libc().mallopt(_M_TRIM_THRESHOLD, -1)
    )


def stop_keeping_mapped() -> None:
    # Any mallopt call ends glibc's self-adjusting thresholds for good. These are the values that they
    # settle on in a process that frees large blocks.
    _libc().mallopt(_M_MXFAST, 128)
    _libc().mallopt(_M_TOP_PAD, _TOP_PAD)
    _libc().mallopt(_M_MMAP_MAX, _MOST_MAPPINGS)
    _libc().mallopt(_M_MMAP_THRESHOLD, _LARGEST_THRESHOLD)
    _libc().mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    _libc().malloc_trim(0)


def release_holes() -> None:
    """Give the pages of free blocks back, except those of the last, which would shrink the heap."""
    _libc().malloc_trim(1 << 40)


def releaser() -> Callable[[], int]:
    """A C function that gives the last free block back too."""
    return functools.partial(_libc().malloc_trim, 0)


def fill_holes() -> None:
    """Allocate the heap's large free blocks for good, which takes address space but hardly any memory.

    glibc prefers a hole to a new mapping, and never gives a hole's pages back by itself.
    """
    if _is_huge:
        advise_heap(huge=False)  # or each block's header would bring in a huge page
    libc, size, start, end = _libc(), 1 << 30, _heap_start(), heap_end()
    while size >= _SMALLEST_HOLE:
        block = libc.malloc(size)
        if not start <= block < end - size:
            libc.free(block)
            size //= 2


def resident() -> int:
    """The bytes of this process's own memory that are in RAM, without files and shared memory."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, pages, shared, *_ = file.read(128).split()
    return (int(pages) - int(shared)) * mmap.PAGESIZE


class _MallocInfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


def allocated() -> int | None:
    """The bytes that malloc has handed out. None before glibc 2.33, and under another allocator."""
    if foreign_allocator() or not hasattr(_libc(), "mallinfo2"):
        return None
    _libc().mallinfo2.restype = _MallocInfo
    info = _libc().mallinfo2()
    return info.uordblks + info.hblkhd


def heap_end() -> int:
    return _libc().sbrk(0)


@functools.cache
def _heap_start() -> int:
    found = re.search(r"^(\w+)-\w+ .*\[heap\]$", limits.read(Path("/proc/self/maps")), re.M)
    return int(found[1], 16) if found else heap_end()


def advise_heap(huge: bool) -> bool:
    """Ask for huge pages, or stop asking, on the heap as far as it has grown."""
    global _is_huge
    _is_huge, start = huge, _heap_start()
    return not _libc().madvise(start, heap_end() - start, _MADV_HUGEPAGE if huge else _MADV_NOHUGEPAGE)


def renew_advice() -> None:
    """What the heap gains is a new mapping, which earlier advice does not cover."""
    if _is_huge:
        advise_heap(huge=True)


def huge_page_switch() -> Path:
    return limits.ROOT / "sys/kernel/mm/transparent_hugepage/enabled"


def huge_page_mode() -> str | None:
    """`always`, `madvise` or `never`; None without transparent huge pages."""
    found = re.search(r"\[(\w+)\]", limits.read(huge_page_switch()))
    return found[1] if found else None


def huge_pages_forbidden() -> bool:
    return _libc().prctl(_PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1
