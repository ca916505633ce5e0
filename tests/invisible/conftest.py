import pytest

from hyperacc.guard import route, timing
from hyperacc.ops.layers.attention import flash
from hyperacc.ops.layers.batchnorm import targets as batchnorm
from hyperacc.ops.layers.bernoulli import targets as bernoulli
from hyperacc.ops.layers.conv import targets as conv
from hyperacc.ops.layers.gelu import targets as gelu
from hyperacc.ops.layers.groupnorm import targets as groupnorm
from hyperacc.ops.layers.layernorm import targets as layernorm
from hyperacc.ops.layers.matmul import gemm
from hyperacc.ops.layers.matmul import targets as matmul
from hyperacc.passes.model import norm_act
from hyperacc.passes.model.padding import zero_rows


def serve_small_tensors(monkeypatch):
    """At the sizes of these tests, auto would otherwise keep most originals."""
    monkeypatch.setattr(timing, "time_share", lambda *_: 0.5)
    monkeypatch.setattr(gemm, "torch_is_at_its_best", lambda: False)
    monkeypatch.setattr(route.Router, "_must_wait", lambda *_: False)
    for module, name in [
        (matmul, "_MIN_MULTIPLIES"),
        (conv, "_MIN_VALUES"),
        (batchnorm, "_MIN_VALUES"),
        *((module, "_MIN_VALUES") for module in (gelu, groupnorm, layernorm, norm_act)),
        (bernoulli, "_MIN_VALUES"),
        (flash, "MIN_SCORES"),
        (zero_rows, "_LEAST_MULTIPLIES"),
    ]:
        monkeypatch.setattr(module, name, 1)


@pytest.fixture(autouse=True)
def everything_wins(monkeypatch):
    serve_small_tensors(monkeypatch)
