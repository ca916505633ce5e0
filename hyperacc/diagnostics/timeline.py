"""Tensors on the CPU in the format of a memory snapshot. Each is a segment of its own: there is no pool."""

from __future__ import annotations

import gc
import re
import traceback
from collections.abc import Iterable
from typing import Any

import torch

from hyperacc.compat.torch.profiler import profile_as_snapshot

Frames = list[dict[str, Any]]


def _snapshot(tensors: Iterable[tuple[int, int, Frames]], trace: list[Any], covers: str) -> dict[str, Any]:
    common = {"device": 0, "stream": 0, "segment_type": "large", "segment_pool_id": (0, 0)}
    segments = []
    for address, size, frames in tensors:
        block = {"address": address, "size": size, "requested_size": size, "state": "active_allocated"}
        sizes = dict.fromkeys(("total_size", "allocated_size", "active_size"), size)
        segments.append(common | sizes | {"address": address, "blocks": [block | {"frames": frames}]})
    return {"segments": segments, "device_traces": [trace], "hyperacc": {"covers": covers}}


def of_profile(profile: torch.profiler.profile, entries: int) -> dict[str, Any]:
    """The tensors that the profiled steps made, used or freed, with their stacks."""
    converted, alive = profile_as_snapshot(profile), []
    cpu = len(converted["device_traces"]) - 1
    # torch puts them all into one invented segment, with the gaps between them as free memory.
    for segment in (segment for segment in converted["segments"] if segment["device"] == cpu):
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                alive.append((address, block["size"], block["frames"]))
            address += block["size"]
    return _snapshot(alive, converted["device_traces"][cpu][-entries:], "tensors of the profiled steps")


def of_live_tensors(known: list[Any], error: BaseException | None, entries: int) -> dict[str, Any]:
    """The tensors that Python can reach now. `known` adds those that `gc.freeze` hides."""
    found: dict[int, tuple[int, int, Frames]] = {}
    for tensor in (*known, *gc.get_objects()):
        plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
        if plain and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
            try:
                address, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
            except RuntimeError:  # a wrapper without storage, as under vmap
                continue
            label = f"{type(tensor).__name__} {tensor.dtype} {list(tensor.shape)}"
            if size:
                found.setdefault(address, (address, size, [{"filename": "live", "line": 0, "name": label}]))
    tensors = sorted(found.values(), key=lambda tensor: tensor[1], reverse=True)[: max(1, entries - 1)]
    trace = [{"action": "alloc", "addr": a, "size": n, "stream": 0, "frames": f} for a, n, f in tensors]
    if error is not None:
        asked = re.search(r"allocate (\d+) bytes", str(error))
        stack = traceback.extract_tb(error.__traceback__)[::-1]
        frames = [{"filename": frame.filename, "line": frame.lineno, "name": frame.name} for frame in stack]
        size = int(asked[1]) if asked else 0
        trace.append({"action": "oom", "size": size, "device_free": 0, "stream": 0, "frames": frames})
    return _snapshot(tensors, trace[-entries:], "tensors that Python could reach, largest first")
