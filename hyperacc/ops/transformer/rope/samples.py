"""Sample calls of the rotation."""

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample, liger


def _sample(name: str, x: tuple[int, ...], table: tuple[int, ...], interleaved: bool) -> Sample:
    def arguments(make: Maker) -> tuple[object, ...]:
        return make(*x), make(*table, grad=False), make(*table, grad=False), interleaved, True

    return Sample(name, arguments)


SAMPLES = (
    _sample("llama", (2, 4, 9, 128), (1, 1, 9, 128), False),
    _sample("one-head", (2, 1, 70, 256), (2, 1, 70, 256), False),
    _sample("partial", (2, 5, 3, 81), (2, 5, 1, 20), False),
    _sample("interleaved", (2, 3, 5, 64), (2, 1, 5, 64), True),
    _sample("interleaved-partial", (7, 3, 45), (7, 1, 22), True),
    _sample("empty", (2, 3, 0, 8), (1, 1, 0, 8), False),
)


def rope(make: Maker, scale: int = 1) -> Case:
    from transformers.models.llama import modeling_llama

    projected = (make(4 * scale, 1024, heads, 128, grad=False) for heads in (16, 4))
    q, k = (t.transpose(1, 2).requires_grad_() for t in projected)
    tables = make(1, 1024, 128, grad=False), make(1, 1024, 128, grad=False)
    eager = modeling_llama.apply_rotary_pos_emb
    return Case(
        (q, k, *tables),
        lambda *t: eager(*t),
        ops.rope,
        4 * (q.nbytes + k.nbytes),
        liger("rope"),
    )


BENCHMARKS = {"rope": rope}
