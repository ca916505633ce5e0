"""A simulated accelerator, "sim": two devices in host memory that follow CUDA's rules.

docs/gpu.md says what it can and cannot show. `install` changes the whole process for good, so pytest runs
each test that is marked `second_device` in a process apart from the others.

The modules import each other relatively, because `hyperacc bench` loads this folder without the other tests.
"""

import functools

from . import collectives, compiler, operators, runtime
from .build import Unavailable
from .ledger import measure, watch
from .library import KIND

__all__ = ["KIND", "Unavailable", "install", "measure", "watch"]


@functools.cache
def install():
    """Gives torch the device and a compiler backend of the same name, and puts hyperacc's adapter on it.

    Call it before `hyperacc.ops` is imported, since operators register only with the devices known by then.
    """
    runtime.register()
    operators.register()
    collectives.register()
    compiler.register()
    # It acts on whichever release of hyperacc is imported by now.
    from . import adapter

    adapter.register()
