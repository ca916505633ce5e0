"""Compiles every Triton launch that the samples make, for one target, and prints facts about the code.

Run as `python -m tests.ops.compile_kernels sm_90`, without TRITON_INTERPRET. Nothing is executed.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hyperacc.guard import probe
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import OPERATORS
from hyperacc.ops.core.samples import Maker

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.int64: "*i64"}
POINTERS |= {torch.int32: "*i32", torch.uint8: "*u8", torch.bool: "*i1", torch.float64: "*fp64"}


def source(kernel, arguments, constants):
    """Specialised as Triton's launcher would: on alignment, and on integers that divide by 16 or are 1."""
    signature, attributes, constants = {}, {}, dict(constants)
    for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[name], aligned = POINTERS[value.dtype], True
        elif isinstance(value, float):
            signature[name], aligned = "fp32", False
        elif value == 1:
            signature[name], aligned, constants[name] = "constexpr", False, 1
        else:
            signature[name], aligned = "i32" if abs(value) < 2**31 else "i64", value % 16 == 0
        if aligned:
            attributes[(index,)] = [["tt.divisibility", 16]]
    signature |= dict.fromkeys(kernel.arg_names[len(arguments) :], "constexpr")
    return ASTSource(kernel, signature, constants, attributes)


def facts(compiled):
    if "cubin" not in compiled.asm:
        return {"bytes": len(compiled.asm["hsaco"])}
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.run(
            [tool, "-res-usage", file.name], capture_output=True, text=True, check=True
        ).stdout
    ptx = compiled.asm["ptx"]
    return {
        "bytes": len(compiled.asm["cubin"]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx)),
    }


def main(target):
    rows, seen = [], set()
    for name, operator in OPERATORS.items():
        for index, sample in enumerate(() if operator.library else operator.module("samples").SAMPLES):

            def compile_instead(
                kernel, grid, *arguments, num_warps=4, label=(name, sample.name), **constants
            ):
                # Beside sm_90, whose code is inspected, each branch of each kernel is compiled once.
                branch = kernel, tuple(value for value in constants.values() if isinstance(value, bool))
                if target != "sm_90" and (label[0], branch) in seen:
                    return
                seen.add((label[0], branch))
                options = {"num_warps": num_warps}
                compiled = triton.compile(source(kernel, arguments, constants), TARGETS[target], options)
                rows.append(
                    {"operator": label[0], "sample": label[1], "kernel": kernel.__name__} | facts(compiled)
                )

            launch.run = compile_instead
            dtypes = [d for d in (torch.bfloat16, torch.float32, torch.float16) if d in operator.dtypes]
            for dtype in dtypes[: 1 if index else 3]:
                with use_backend("triton"):
                    probe.evaluate(operator, sample.arguments(Maker(dtype)))
    print("\n".join(map(json.dumps, rows)))


if __name__ == "__main__":
    main(sys.argv[1])
