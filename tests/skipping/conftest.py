import pytest

from hyperacc.passes.model.padding import zero_rows

# Without it, auto would leave these small tensors to torch's own kernels.
from tests.invisible.conftest import everything_wins  # noqa: F401


@pytest.fixture(autouse=True)
def small_products_are_served(monkeypatch):
    monkeypatch.setattr(zero_rows, "_LEAST_MULTIPLIES", 1)
