"""Sample calls of RMSNorm."""

import torch

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample, liger

SAMPLES = (
    Sample("llama", lambda make: (make(2, 5, 384), make(384), 1e-6, 0.0, "input")),
    Sample(
        "llama-mixed", lambda make: (make(2, 3, 2, 81), make(81, dtype=torch.float32), 1e-6, 0.0, "input")
    ),
    Sample("gemma", lambda make: (make(9, 2048), make(2048), 1e-6, 1.0, "output")),
    Sample("t5", lambda make: (make(7, 35, dtype=torch.float32), make(35), 1e-2, 0.0, "weight")),
    Sample("weightless", lambda make: (make(3), None, 1e-5, 0.0, "output")),
    Sample("frozen", lambda make: (make(4, 8192), make(8192, grad=False), 1e-6, 0.0, "input")),
    Sample("wide", lambda make: (make(3, 8272), make(8272), 1e-6, 0.0, "output")),
    Sample("many-rows", lambda make: (make(201, 520), make(520), 1e-6, 0.0, "input")),
    Sample("qwen3-heads", lambda make: (make(3, 25, 2, 128), make(128), 1e-6, 0.0, "input")),
    Sample("empty", lambda make: (make(0, 16), make(16), 1e-6, 0.0, "input")),
)


def rmsnorm(make: Maker, scale: int = 1) -> Case:
    from transformers.models.llama import modeling_llama

    x, norm = make(4096 * scale, 2048), modeling_llama.LlamaRMSNorm(2048).to(make.device, make.dtype)
    return Case(
        (x, norm.weight),
        lambda x, _: norm(x),
        lambda x, weight: ops.rms_norm(x, weight, cast="input"),
        5 * x.nbytes,
        liger("rms_norm", 1e-6),
    )


BENCHMARKS = {"rmsnorm": rmsnorm}
