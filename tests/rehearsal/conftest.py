import pytest

from hyperacc.guard import timing
from hyperacc.hardware import devices
from tests.rehearsal import gpu


@pytest.fixture(autouse=True)
def decisions_of_a_gpu(monkeypatch, fresh_compiler):
    """Every timing is a win, so that what runs does not depend on this host."""
    if gpu.DEVICE == "cpu":
        monkeypatch.setitem(devices.ADAPTERS, "cpu", gpu.Gpu)
    monkeypatch.setattr(timing, "time_share", lambda *_: 0.5)
    gpu.runs.clear()
    gpu.graphs.clear()
