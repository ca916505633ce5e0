"""torch's own checkpoint, which `recompute=True` puts around a block that cannot be captured."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from torch.utils.checkpoint import checkpoint

from hyperacc.compat import transformers
from hyperacc.compat.torch.state import ComputeState
from hyperacc.passes.model.capture import Call, Proceed
from hyperacc.runtime import nested


def _with_own_caches(call: Call) -> Call:
    """The call with a copy of any of transformers' caches. The copy shares its tensors."""

    def copied(value: Any) -> Any:
        if not transformers.is_cache(value):
            return value
        return copy.deepcopy(value, {id(t): t for t in nested.tensors(value, enters_objects=True)})

    kwargs = {name: copied(value) for name, value in call.kwargs.items()}
    return dataclasses.replace(call, args=tuple(map(copied, call.args)), kwargs=kwargs)


def checkpointed(proceed: Proceed, call: Call) -> Any:
    """The block's Python runs twice. The second run writes into a copy of the cache as it was before."""
    first, before = [call], _with_own_caches(call)
    # torch restores autocast, but not a choice of kernels that the job makes around its forward pass.
    kernels = ComputeState.now(())._replace(autocast=())

    def forward(*_: object) -> Any:
        if first:
            return proceed(first.pop())
        with kernels.restored():
            return proceed(_with_own_caches(before))

    # From the tensors, torch learns which generators to rewind, and which inputs must not be written to.
    return checkpoint(forward, *nested.tensors((call.args, call.kwargs)), use_reentrant=False)
