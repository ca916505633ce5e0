"""What the operator benchmark runs. The eager side is transformers' or torch's own code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.models.llama import modeling_llama

from hyperacc import ops
from hyperacc.ops.sample import Maker


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Tensor]
    eager: Callable[..., Any]
    ours: Callable[..., Any]
    #: Bytes that forward and backward must read and write.
    least_bytes: int


def rmsnorm(make: Maker) -> Case:
    x, norm = make(4096, 2048), modeling_llama.LlamaRMSNorm(2048).to(make.device, make.dtype)
    return Case(
        (x, norm.weight), lambda x, _: norm(x), lambda x, w: ops.rms_norm(x, w, cast="input"), 5 * x.nbytes
    )


CASES = {case.__name__: case for case in (rmsnorm,)}
