"""The samples and tokens in a batch, for each kind of loader that the loop is watched through."""

from typing import Any

from torch.utils.data import DataLoader

from hyperacc.compat.torch.dataloader import SAMPLER, batch_size_of
from hyperacc.compat.torch.loader_position import batches_yielded
from hyperacc.runtime import batches, nested

#: Samples and tokens. 0 for what is not known.
Size = tuple[int, int]

#: Accelerate's loaders. They read ahead of the loop and may split a batch among ranks, so the DataLoader
#: inside them tells neither when the loop gets a batch nor how large it is.
ACCELERATE, ACCELERATE_CLASSES = "accelerate.data_loader", ("DataLoaderShard", "DataLoaderDispatcher")


def size_from_torch(iterator: Any, batch: Any) -> Size:
    if yielded := batches_yielded(iterator):
        return batches.size_by_sampler(batch, SAMPLER.of(iterator), yielded - 1)
    return batches.size_of(batch, batch_size_of(iterator))


def size_from_accelerate(loader: Any, index: int, batch: Any) -> Size:
    sampler = loader.batch_sampler
    if hasattr(loader, "split_batches"):  # one rank loads, and hands each of the others a slice
        return batches.size_of(batch, None if loader.split_batches else getattr(sampler, "batch_size", None))
    if getattr(sampler, "even_batches", False) and sampler.batch_size:  # a short batch is filled up
        ranks = sampler.num_processes if sampler.split_batches else 1
        return sampler.batch_size // ranks, batches.size_of(batch)[1]
    return batches.size_by_sampler(batch, sampler, loader.skip_batches + index)


def size_from_lightning(loader: Any, index: int, batch: Any) -> Size:
    """Where `loader` is a list or a dict of DataLoaders, the batch has one part from each."""
    if isinstance(loader, DataLoader):
        return batches.size_by_sampler(batch, loader.batch_sampler, index)
    several = nested.parts(loader, enters_objects=False)
    if not (several and all(isinstance(each, DataLoader) for each in several)):
        return batches.size_of(batch, getattr(loader, "batch_size", None))
    parts = zip(several, nested.parts(batch), strict=True)
    samples, tokens = zip(*(size_from_lightning(each, index, part) for each, part in parts), strict=True)
    return sum(samples) if all(samples) else 0, sum(tokens)
