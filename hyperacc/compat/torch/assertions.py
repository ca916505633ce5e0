"""Checks of a tensor's values that do not make the host wait for its device."""

import torch
from torch import Tensor

from hyperacc.compat import Private

_HAS_ASYNC = Private("torch", "_assert_async").exists


def assert_on_device(holds: Tensor, message: str) -> None:
    """Fails as torch's own index checks do on a GPU: by a device-side assertion, which a later call reports.

    `holds` has one element. On CPU it raises RuntimeError at once.
    """
    if _HAS_ASYNC:
        torch._assert_async(holds, message)
    elif not holds:
        raise RuntimeError(message)
