"""Rotary embeddings in Triton. The formulas are those of csrc/transformer/rope.cpp."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.transformer.rope import around, geometry


@triton.jit
def _pairs(P, mask, half, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr):
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(P + columns, mask & (columns < 2 * half), other=0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(both, (ROWS, PAIRS, 2)))
    else:
        columns = tl.arange(0, PAIRS)[None, :]
        a = tl.load(P + columns, mask & (columns < half), other=0.0).to(tl.float32)
        b = tl.load(P + half + columns, mask & (columns < half), other=0.0).to(tl.float32)
    return a, b


@triton.jit
def _rotate(
    X, Cos, Sin, Y, rows, size1, size2, x0, x1, x2, table0, table1, table2,
    WIDTH: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    mask = row < rows
    i, j, k = row // size2 // size1, row // size2 % size1, row % size2
    source, result = X + i * x0 + j * x1 + k * x2, Y + row * WIDTH
    table = i * table0 + j * table1 + k * table2
    a, b = _pairs(source, mask, HALF, INTERLEAVED, ROWS, PAIRS)
    cos_a, cos_b = _pairs(Cos + table, mask, HALF, INTERLEAVED, ROWS, PAIRS)
    sin_a, sin_b = _pairs(Sin + table, mask, HALF, INTERLEAVED, ROWS, PAIRS)
    if TRANSPOSED:
        first, second = a * cos_a + b * sin_b, b * cos_b - a * sin_a
    else:
        first, second = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.reshape(tl.join(first, second), (ROWS, 2 * PAIRS))
        tl.store(result + columns, both, mask & (columns < 2 * HALF))
    else:
        columns = tl.arange(0, PAIRS)[None, :]
        tl.store(result + columns, first, mask & (columns < HALF))
        tl.store(result + HALF + columns, second, mask & (columns < HALF))
    if REST > 0:
        rest = 2 * HALF + tl.arange(0, REST)[None, :]
        tl.store(result + rest, tl.load(source + rest, mask & (rest < WIDTH)), mask & (rest < WIDTH))


def _turn(y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool) -> None:
    tensors, (count, *sizes, width, rotated) = geometry(x, cos, sin, y)
    rows, each = count * sizes[0] * sizes[1], max(1, 2048 // launch.next_power_of_2(width))
    launch.run(
        _rotate,
        (launch.cdiv(rows, each),),
        *(*tensors, rows, *sizes),
        WIDTH=width,
        HALF=rotated // 2,
        INTERLEAVED=interleaved,
        TRANSPOSED=transposed,
        ROWS=each,
        PAIRS=launch.next_power_of_2(rotated // 2),
        REST=launch.next_power_of_2(width - rotated) if width > rotated else 0,
    )


_kernels = around(_turn)
forward, backward = _kernels.forward, _kernels.backward
