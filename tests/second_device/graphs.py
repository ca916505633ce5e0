"""CUDA graphs: a replay repeats the recorded operators on the recorded tensors, without any Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import ledger

#: How often any graph has been recorded, and replayed.
counts = {"recorded": 0, "replayed": 0}


class Graph(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with ledger.watch() as activity:
            result = op(*args, **kwargs or {})
        if activity.waits or activity.uploads:
            raise AssertionError(f"{op} waits or uploads, which would spoil a real recording")
        if not op.is_view:
            self._calls.append((op, args, kwargs or {}, result))
        return result

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        counts["recorded"] += 1

    def pool(self):
        return 0, 1

    def replay(self):
        counts["replayed"] += 1
        for op, args, kwargs, recorded in self._calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)
