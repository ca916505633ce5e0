"""Sample calls of BatchNorm."""

import torch

from hyperacc.ops.core.samples import Sample

_F32 = torch.float32

SAMPLES = (
    Sample("planes", lambda make: (make(3, 16, 16, 16), make(16, dtype=_F32), make(16, dtype=_F32), 1e-5)),
    Sample("channels-last", lambda make: (make(2, 9, 7, 83).movedim(-1, 1), make(83), make(83), 1e-3)),
    Sample("rows", lambda make: (make(531, 35), make(35), None, 1e-5)),
    Sample("long-planes", lambda make: (make(2, 3, 5, 21, 41), None, None, 1e-5)),
    Sample("empty", lambda make: (make(0, 4, 3), make(4), make(4), 1e-5)),
)
