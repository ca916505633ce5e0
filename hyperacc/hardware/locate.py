"""Finds the CPUs near each visible device, without initialising the device's runtime."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from types import ModuleType
from typing import TypeVar

from hyperacc.errors import summary
from hyperacc.hardware import limits, topology
from hyperacc.hardware.topology import Cpus, Unsure

Item = TypeVar("Item")

_KFD = "sys/class/kfd/kfd/topology/nodes"


def is_host(kind: str) -> bool:
    """`Device.is_host`, for code that runs before torch is imported."""
    return kind == "cpu"


def near_devices(kind: str) -> list[Cpus | None]:
    """For each device in the order in which torch numbers them: its CPUs, or None if it has no node."""
    if kind == "npu":
        return _ascend()
    if kind != "cuda":
        raise Unsure(f"the NUMA node of {kind} devices is not known")
    return [topology.near_pci(address) for address in _amd() or _nvidia()]


def present() -> str:
    """The kind of device that this host has, judged without torch."""
    if shutil.which("npu-smi"):
        return "npu"
    try:
        return "cuda" if _amd() or _nvidia() else "cpu"
    except Unsure:
        return "cuda" if (limits.ROOT / "dev/nvidiactl").exists() or _kfd_gpus() else "cpu"


def _entries(variable: str) -> list[str] | None:
    value = os.environ.get(variable)
    return None if value is None else [entry.strip() for entry in value.split(",")]


def _select(items: Sequence[Item], names: Sequence[str], entries: list[str] | None) -> list[Item]:
    """Applies a visibility list of indices or UUID prefixes. A bad entry ends it, a repeat empties it."""
    if entries is None:
        return list(items)
    chosen: list[int] = []
    for entry in entries:
        by_name = [i for i, name in enumerate(names) if entry.startswith("GPU-") and name.startswith(entry)]
        matches = [int(entry)] if entry.isdecimal() and int(entry) < len(items) else by_name
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return [items[index] for index in chosen]


def _nvidia() -> list[str]:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:
        raise Unsure(f"NVML is not available ({summary(error)})") from None
    try:
        return _visible_to_cuda(pynvml)
    except pynvml.NVMLError as error:
        raise Unsure(f"NVML cannot place the visible devices ({summary(error)})") from None
    finally:
        pynvml.nvmlShutdown()


def computing_processes(uuid: str) -> int | None:
    """How many there are on an NVIDIA GPU. None if NVML does not tell."""
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            return len(pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid)))
        finally:
            pynvml.nvmlShutdown()
    except Exception:
        return None


def _visible_to_cuda(nvml: ModuleType) -> list[str]:
    def text(value: str | bytes) -> str:
        return value.decode() if isinstance(value, bytes) else value

    def address(handle: object) -> str:
        # NVML writes an eight-digit domain in upper case, and sysfs four digits in lower case.
        domain, rest = text(nvml.nvmlDeviceGetPciInfo(handle).busId).lower().split(":", 1)
        return f"{int(domain, 16):04x}:{rest}"

    entries = _entries("CUDA_VISIBLE_DEVICES")
    if entries and entries[0].startswith("MIG-"):
        slices = [nvml.nvmlDeviceGetHandleByUUID(entry) for entry in entries]
        return [address(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)) for handle in slices]
    handles = sorted(map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())), key=address)
    by_index = entries is None or any(entry.isdecimal() for entry in entries)
    mixed = len({text(nvml.nvmlDeviceGetName(handle)) for handle in handles}) > 1
    if by_index and mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise Unsure("CUDA numbers GPUs of different models by speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    names = [text(nvml.nvmlDeviceGetUUID(handle)) for handle in handles]
    return [address(handle) for handle in _select(handles, names, entries)]


def _kfd_gpus() -> list[dict[str, int]]:
    folders = sorted((limits.ROOT / _KFD).glob("[0-9]*"), key=lambda folder: int(folder.name))
    # A device that the container may not use cannot be read, and the runtime does not count it either.
    texts = [limits.read(folder / "properties") for folder in folders]
    properties = [
        {key: int(value) for key, value in re.findall(r"^(\w+) (\d+)$", text, re.M)} for text in texts
    ]
    return [node for node in properties if node.get("simd_count")]


def _amd() -> list[str]:
    """AMD GPUs and Hygon DCUs."""
    gpus = _kfd_gpus()
    # Beside NVIDIA cards, these are an AMD processor's graphics.
    if not gpus or (limits.ROOT / "dev/nvidiactl").exists():
        return []
    hip_variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    for variable in ("ROCR_VISIBLE_DEVICES", hip_variable, "GPU_DEVICE_ORDINAL"):
        gpus = _select(gpus, [f"GPU-{gpu.get('unique_id', 0):016x}" for gpu in gpus], _entries(variable))
    if not gpus:
        raise Unsure("the visibility variables name no device")
    # The low three bits of the location number a partition, not a PCI function.
    places = [(gpu.get("domain", 0), gpu.get("location_id", 0)) for gpu in gpus]
    return [f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0" for domain, location in places]


def _npu_smi(*arguments: str) -> list[str]:
    try:
        command, variables = ["npu-smi", "info", *arguments], os.environ | {"LC_ALL": "C"}
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True, env=variables)
    except (OSError, subprocess.SubprocessError) as error:
        raise Unsure(f"npu-smi failed ({summary(error)})") from None
    return [line.strip() for line in done.stdout.splitlines() if line.strip()]


def _ascend() -> list[Cpus | None]:
    header, *rows = [re.split(r"\s{2,}|\t", line) for line in _npu_smi("-m")] or [[]]
    # Logical ids do not follow PCI order. Management chips have none.
    chips = [dict(zip(header, row, strict=False)) for row in rows]
    logical = {chip.get("Chip Logic ID", chip.get("NPU ID", "")): chip.get("NPU ID") for chip in chips}
    cards = [logical[key] for key in sorted(filter(str.isdecimal, logical), key=int)]
    found = (re.match(r"NPU(\d+)\s.*\s(\d+-\d+(?:,\d+-\d+)*)$", line) for line in _npu_smi("-t", "topo"))
    near = {match[1]: topology.parse_cpus(match[2]) for match in found if match}
    visible = _select(cards, [], _entries("ASCEND_RT_VISIBLE_DEVICES"))
    if len(set(cards)) < len(cards):  # two chips on a card, as on A3, whose CPUs are all equally near
        return [frozenset().union(*topology.nodes().values())] * len(visible)
    return [near.get(card or "") for card in visible]
