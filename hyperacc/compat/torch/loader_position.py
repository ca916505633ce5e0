"""Where a DataLoader's iterator is in its epoch."""

from typing import Any

from hyperacc.compat import Private

_YIELDED = Private("torch.utils.data.dataloader", "_BaseDataLoaderIter._num_yielded")


def batches_yielded(iterator: Any) -> int | None:
    return _YIELDED.of(iterator)
