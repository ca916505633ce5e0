"""The `Cuda` adapter acts on its own device, which need not be the current one."""

import pytest
import torch

from hyperacc.hardware import devices
from tests.second_device import KIND, watch

pytestmark = pytest.mark.second_device
#: So long that no pause of the host's can be taken for it.
A_DAY = 86400


def by_timer(device, work):
    stop = device.start_timer()
    work()
    with watch() as seen:
        seconds = stop()
    assert not seen.waits
    return seconds()


@pytest.mark.parametrize("seconds", [by_timer, lambda device, work: device.seconds(work)])
@pytest.mark.parametrize("busy", [0, 1])
def test_a_timer_sees_the_work_of_its_own_device_only(seconds, busy):
    found = seconds(devices.adapter(KIND, 1), lambda: torch.sim.occupy(busy, A_DAY))
    assert (found >= A_DAY) == (busy == 1) and torch.sim.current_device() == 0


def test_it_waits_for_its_own_device():
    with watch() as seen:
        devices.adapter(KIND, 1).synchronize()
    assert [wait.what for wait in seen.waits] == [f"synchronize {KIND}:1"]
