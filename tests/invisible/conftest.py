import pytest

from hyperacc.guard import timing
from hyperacc.ops.layers.attention import flash
from hyperacc.ops.layers.batchnorm import targets as batchnorm
from hyperacc.ops.layers.bernoulli import targets as bernoulli
from hyperacc.ops.layers.conv import targets as conv
from hyperacc.ops.layers.matmul import gemm
from hyperacc.ops.layers.matmul import targets as matmul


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
