"""Huawei's recommended HCCL settings for Atlas A2 and A3. Nothing here imports torch by itself."""

import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from hyperacc.errors import ConfigError
from hyperacc.hardware import limits

CONNECT, EXEC, MODE = "HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT", "HCCL_OP_EXPANSION_MODE"
DETERMINISTIC, ROCE, PCIE = "HCCL_DETERMINISTIC", "HCCL_INTRA_ROCE_ENABLE", "HCCL_INTRA_PCIE_ENABLE"

PRESETS = {
    "A3": {
        "training": {CONNECT: "1200", MODE: "AI_CPU"},
        "inference": {MODE: "AIV", DETERMINISTIC: "false"},
        "inference_split": {MODE: "AIV", DETERMINISTIC: "false", ROCE: "1"},
        "rl": {CONNECT: "1200", MODE: "AI_CPU", DETERMINISTIC: "false"},
    },
    "A2": {
        "training": {CONNECT: "1200", MODE: "HOST", DETERMINISTIC: "false"},
        "inference": {MODE: "HOST", DETERMINISTIC: "false"},
        "inference_split": {MODE: "HOST", DETERMINISTIC: "false"},
        "rl": {CONNECT: "1200", MODE: "HOST", DETERMINISTIC: "false"},
    },
}
_MODES = {"A3": ("AI_CPU", "AICPU_CacheDisable", "AIV"), "A2": ("HOST", "HOST_TS", "AI_CPU", "AIV")}
#: A group's `hccl_op_expansion_mode` is the position here.
_GROUP_MODES = ("DEFAULT", "HOST", "AI_CPU", "AIV")
# Plain "Ascend910B" is an older product.
_SOCS = {"A2": r"Ascend910B\d", "A3": r"Ascend910_93\d\d"}
_PCI_IDS = {"0xd802": "A2", "0xd803": "A3"}


def is_present() -> bool:
    return "torch_npu" in sys.modules or (limits.ROOT / "dev/davinci_manager").exists()


def product() -> str | None:
    """A2, A3, or None for anything else. The NPU runtime is not initialised."""
    if not is_present():
        return None
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    if npu is not None:
        name = npu.get_device_name(0) if npu.device_count() else ""
        return next((known for known, pattern in _SOCS.items() if re.match(pattern, name)), None)
    devices = (limits.ROOT / "sys/bus/pci/devices").glob("*")
    ids = [limits.read(device / "device") for device in devices if limits.read(device / "vendor") == "0x19e5"]
    return next((_PCI_IDS[found] for found in ids if found in _PCI_IDS), None)


def problems(product: str, variables: Mapping[str, str]) -> Iterator[str]:
    """The values that HCCL would reject on this product."""
    longest = 1091 if variables.get(MODE) == "AIV" else 2**31 - 1
    for name, least, most in ((CONNECT, 120, 7200), (EXEC, 0, longest)):
        value = variables.get(name)
        if value and not (re.fullmatch(r"\d{1,10}(\.\d+)?", value) and least <= float(value) <= most):
            yield f"{name} cannot be {value!r}. Allowed: {least} to {most} seconds."
    words = {MODE: _MODES[product], DETERMINISTIC: ("false", "true", "strict"), ROCE: ("0", "1")}
    for name, allowed in words.items():
        value = variables.get(name)
        if value and (value.lower() if name == DETERMINISTIC else value) not in allowed:
            yield f"{name} cannot be {value!r} on Atlas {product}. Allowed: {', '.join(allowed)}."
    if product == "A2" and variables.get(ROCE) == variables.get(PCIE) == "1":
        yield f"{ROCE} and {PCIE} cannot both be 1 on Atlas A2."


def hccl_options(mode: str | int = "AIV", **config: Any) -> Any:
    """Returns `pg_options` for `torch.distributed.new_group` on Ascend NPUs. Needs `torch_npu`.

    For that process group, they override HCCL's environment variables.

    - `mode`: which unit expands (schedules) the group's collectives: "DEFAULT", "HOST", "AI_CPU" or "AIV"
      (the vector cores), or their numbers 0 to 3.
    - `config`: further entries for the group's `hccl_config`, which are passed on unchanged.
    """
    word = str(mode).upper()
    number = _GROUP_MODES.index(word) if word in _GROUP_MODES else mode
    if type(number) is not int or not 0 <= number < len(_GROUP_MODES):
        raise ConfigError(f"mode cannot be {mode!r}. Allowed: {', '.join(_GROUP_MODES)}, or 0 to 3.")
    importlib.import_module("torch_npu")
    from hyperacc.compat.torch_npu import hccl_group_options

    options = hccl_group_options()
    # Assigned whole: reading the attribute gives a copy.
    options.hccl_config = {"hccl_op_expansion_mode": number, **config}
    return options
