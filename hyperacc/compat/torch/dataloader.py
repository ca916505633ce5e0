"""The private names of torch's DataLoader that added workers need. Where one is missing, none is added."""

import functools
import queue
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from hyperacc.compat import Private, missing

_LOADER = "torch.utils.data.dataloader"
_GET_ITERATOR = Private(_LOADER, "DataLoader._get_iterator", "dataloader").name
_WORKER_INFO = Private("torch.utils.data._utils.worker", "WorkerInfo", "dataloader")
_WAITS = [
    Private(_LOADER, "_BaseDataLoaderIter.__next__", "step_times"),
    Private(_LOADER, "_MultiProcessingDataLoaderIter.__init__", "step_times"),
]
for _name in ("_dataset_fetcher", "_sampler_iter", "_index_sampler", "_base_seed", "_pin_memory"):
    Private(_LOADER, f"_SingleProcessDataLoaderIter.{_name}", "dataloader")
Private(_LOADER, "DataLoader._iterator", "dataloader")
Private("torch.utils.data._utils.worker", "_worker_info", "dataloader")
Private("torch", "TypedStorage._untyped_storage", "dataloader")
Private("torch", "TypedStorage._internal", "dataloader")
_NEXT_DATA = Private(_LOADER, "_MultiProcessingDataLoaderIter._next_data", "device_prefetch")
_QUEUE, _ARRIVED, _NEXT_INDEX = (
    Private(_LOADER, f"_MultiProcessingDataLoaderIter.{_name}", "device_prefetch")
    for _name in ("_data_queue", "_task_info", "_rcvd_idx")
)

#: Gives the class whose `fetch(indices)` loads a batch of a map-style dataset, in whichever process.
map_fetcher = Private("torch.utils.data._utils.fetch", "_MapDatasetFetcher", "dataloader").get


def is_supported() -> bool:
    return missing("dataloader") is None


def makes_own_iterator(loader: Any) -> bool:
    name = _GET_ITERATOR
    return name in vars(loader) or getattr(type(loader), name, None) is not getattr(DataLoader, name, None)


def wrap_iterator_factory(wrap: Callable[..., None], around: Callable[..., Any]) -> None:
    """Wrap the method, of `(loader)`, that chooses between loading in this process and in workers."""
    wrap(DataLoader, _GET_ITERATOR, around)


def follow_ready_batches(wrap: Callable[..., None]) -> Callable[[], Any]:
    """Gives a function for the batch that the latest loader with workers yields next, if it is there yet."""
    latest: Callable[[], Any] = type(None)

    def next_data(original: Callable[..., Any], iterator: Any, /) -> Any:
        nonlocal latest
        latest = weakref.ref(iterator)
        return original(iterator)

    def upcoming() -> Any:
        iterator = latest()
        index = _NEXT_INDEX.of(iterator)
        if len(out_of_order := _ARRIVED.of(iterator, {}).get(index, ())) == 2:
            return out_of_order[1]
        if not isinstance(pinned := _QUEUE.of(iterator), queue.Queue):
            return None  # it is still in a pipe
        with pinned.mutex:
            return next((batch for number, batch in pinned.queue if number == index), None)

    wrap(_NEXT_DATA.owner(), _NEXT_DATA.name, next_data)
    return upcoming


def forget_persistent_workers(loader: Any) -> None:
    """For a copy, which would otherwise share them with its original."""
    if "_iterator" in vars(loader):
        loader._iterator = None


def new_fetcher(loader: Any) -> Any:
    """An object whose `fetch(index)` loads and collates a batch as this loader does."""
    batched = loader.batch_sampler is not None
    return map_fetcher()(loader.dataset, batched, loader.collate_fn, loader.drop_last)


def fetcher_of(iterator: Any) -> Any:
    """The fetcher of a single-process iterator over a map-style dataset, or None for any other iterator."""
    fetcher = getattr(iterator, "_dataset_fetcher", None)
    known = all(hasattr(iterator, name) for name in ("_sampler_iter", "_index_sampler", "_base_seed"))
    return fetcher if known and type(fetcher) is map_fetcher() else None


def set_fetcher(iterator: Any, fetcher: Any) -> None:
    iterator._dataset_fetcher = fetcher


def sampler_of(iterator: Any) -> tuple[Any, Iterator[Any]]:
    """The sampler that yields an index for each batch, and its running iterator."""
    return iterator._index_sampler, iterator._sampler_iter


def base_seed(iterator: Any) -> int:
    """The seed for workers, which every iterator draws, even one without workers."""
    return iterator._base_seed


def pinning_setup(iterator: Any) -> Callable[[], None] | None:
    """What another thread must call before it pins this iterator's memory. None if it must not pin."""
    accelerator = getattr(torch, "accelerator", None)
    if not getattr(iterator, "_pin_memory", False):
        return None
    if torch.cuda.is_available():
        return functools.partial(torch.cuda.set_device, torch.cuda.current_device())
    if accelerator is not None and hasattr(accelerator, "set_device_index"):
        return functools.partial(accelerator.set_device_index, accelerator.current_device_index())
    return None


def become_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer in this process."""
    info = _WORKER_INFO.get()(id=number, num_workers=count, seed=seed, dataset=dataset)
    _WORKER_INFO.owner()._worker_info = info


def split_storage(value: Any) -> tuple[torch.UntypedStorage, torch.dtype | None] | None:
    """The bytes and the dtype of a storage, as pickling a tensor meets it. None for any other object."""
    if type(value) is torch.UntypedStorage:
        return value, None
    if type(value) is torch.TypedStorage:
        return value._untyped_storage, value.dtype
    return None


def join_storage(storage: torch.UntypedStorage, dtype: torch.dtype | None) -> Any:
    """The inverse of `split_storage`. Unpickling a tensor expects a typed storage in either case."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype or torch.uint8, _internal=True)


def loader_waits() -> list[tuple[type, str]]:
    """The methods in which a loop waits for its DataLoader: for a batch, and for workers to start."""
    return [(wait.owner(), wait.name) for wait in _WAITS if wait.owner()]


def batch_size_of(iterator: Any) -> int | None:
    size = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None
