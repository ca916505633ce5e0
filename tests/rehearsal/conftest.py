import pytest

from hyperacc.guard import timing
from tests.rehearsal import gpu


@pytest.fixture(autouse=True)
def fresh_counts(monkeypatch, fresh_compiler):
    """On a real GPU too, every timing is a win, so that what runs does not depend on the hardware."""
    monkeypatch.setattr(timing, "time_share", lambda *_: 0.5)
    gpu.runs.clear()
    gpu.graphs.clear()
