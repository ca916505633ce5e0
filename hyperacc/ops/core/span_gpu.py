"""The kernel's side of `launch.spans`."""

import triton
import triton.language as tl


@triton.jit
def own_span(width, SPAN: tl.constexpr):
    """This program's row, and the first of its columns."""
    program, spans = tl.program_id(0), tl.cast(tl.cdiv(width, SPAN), tl.int32)
    return (program // spans).to(tl.int64), (program % spans).to(tl.int64) * SPAN
