import pytest

from hyperacc.guard import timing
from hyperacc.ops.batchnorm import route as batchnorm
from hyperacc.ops.layers import bernoulli, conv, matmul
from hyperacc.ops.layers.attention import flash
from hyperacc.ops.layers.matmul import gemm


@pytest.fixture(autouse=True)
def everything_wins():
    """At the sizes of these tests, auto would otherwise keep most originals."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "time_share", lambda *_: 0.5)
        patch.setattr(gemm, "torch_is_at_its_best", lambda: False)
        for module, name in [
            (matmul, "_FEWEST"),
            (conv, "_SMALLEST"),
            (batchnorm, "_FEWEST"),
            (bernoulli, "_FEWEST"),
            (flash, "FEWEST"),
        ]:
            patch.setattr(module, name, 1)
        yield
