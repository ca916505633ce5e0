"""The private names of torch's DataLoader that added workers need. Where one is missing, none is added."""

import copy
import functools
import queue
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from hyperacc.compat import Private, missing

_LOADER = "torch.utils.data.dataloader"
#: The method, of `(loader)`, that chooses between loading in this process and in workers.
GET_ITERATOR = Private(_LOADER, "DataLoader._get_iterator", "dataloader").name
_WORKER_INFO = Private("torch.utils.data._utils.worker", "_worker_info", "dataloader")
#: The function that pins a batch, and that calls itself for each of the batch's parts.
PIN = Private("torch.utils.data._utils.pin_memory", "pin_memory", "dataloader")
_COLLATORS = Private("torch.utils.data._utils.collate", "default_collate_fn_map", "dataloader")
_HOOKS = [
    Private("torch.nn.modules.module", name, "dataloader")
    for name in ("_global_forward_pre_hooks", "_global_forward_hooks")
]
_STOP_WATCHING = Private("torch.utils.data._utils.signal_handling", "_remove_worker_pids", "dataloader")
_WAITS = [
    Private(_LOADER, "_BaseDataLoaderIter.__next__", "step_times"),
    Private(_LOADER, "_MultiProcessingDataLoaderIter.__init__", "step_times"),
]
#: The sampler that yields the indices of each batch, and its running iterator.
SAMPLER = Private(_LOADER, "_SingleProcessDataLoaderIter._index_sampler", "dataloader")
INDICES = Private(_LOADER, "_SingleProcessDataLoaderIter._sampler_iter", "dataloader")
#: The seed for workers, which every iterator draws, even one without workers.
BASE_SEED = Private(_LOADER, "_SingleProcessDataLoaderIter._base_seed", "dataloader")
PINS_MEMORY = Private(_LOADER, "_SingleProcessDataLoaderIter._pin_memory", "dataloader")
FETCHER = Private(_LOADER, "_SingleProcessDataLoaderIter._dataset_fetcher", "dataloader")
Private(_LOADER, "DataLoader._iterator", "dataloader")
for _name in ("_worker_pids_set", "_shutdown_workers"):
    Private(_LOADER, f"_MultiProcessingDataLoaderIter.{_name}", "dataloader")
_NEXT_DATA = Private(_LOADER, "_MultiProcessingDataLoaderIter._next_data", "device_prefetch", "dataloader")
_QUEUE, _ARRIVED, _NEXT_INDEX = (
    Private(_LOADER, f"_MultiProcessingDataLoaderIter.{_name}", "device_prefetch")
    for _name in ("_data_queue", "_task_info", "_rcvd_idx")
)

#: Gives the class whose `fetch(indices)` loads a batch of a map-style dataset, in whichever process.
map_fetcher = Private("torch.utils.data._utils.fetch", "_MapDatasetFetcher", "dataloader").get


def is_supported() -> bool:
    return missing("dataloader") is None


def makes_own_iterator(loader: Any) -> bool:
    name = GET_ITERATOR
    return name in vars(loader) or getattr(type(loader), name, None) is not getattr(DataLoader, name, None)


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


def default_collate_functions() -> list[Any]:
    """Those to which `default_collate` hands each type. torch invites users to add their own."""
    return list(_COLLATORS.get().values())


def hooks_on_every_module() -> list[Any]:
    """Most transforms are modules, so these run as a batch is loaded."""
    return [hook for table in _HOOKS for hook in table.get().values()]


def fetch(dataset: Any, collate_fn: Callable[..., Any], indices: list[Any]) -> Any:
    """Load and collate a batch as a DataLoader does."""
    return map_fetcher()(dataset, True, collate_fn, False).fetch(indices)


def hand_to_workers(iterator: Any, loader: Any, count: int) -> None:
    """Have torch's workers serve a single-process iterator, with its running sampler and from its seed.

    They start at the first batch. Lightning makes its first iterator before the epoch's hooks have run.
    """
    twin, indices = copy.copy(loader), (index for index in iterator._sampler_iter)
    vars(twin).update(num_workers=count, generator=torch.Generator().manual_seed(iterator._base_seed))
    vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    workers = functools.cache(twin._get_iterator)
    iterator._next_data = lambda: workers()._next_data()


def start_workers(loader: Any) -> Any:
    """An iterator for `next_batch`. Neither passes the hooks that count and time a job's own batches.

    A worker's death raises only in `next_batch`. torch's signal handler would raise it anywhere in the loop.
    """
    iterator = loader._get_iterator()
    _STOP_WATCHING.get()(id(iterator))
    iterator._worker_pids_set = False
    return iterator


def next_batch(iterator: Any) -> Any:
    return iterator._next_data()


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def forget_worker_info() -> None:
    """Make `get_worker_info()` answer in this worker as it does in the training process."""
    setattr(_WORKER_INFO.owner(), _WORKER_INFO.name, None)


def loader_waits() -> list[tuple[type, str]]:
    """The methods in which a loop waits for its DataLoader: for a batch, and for workers to start."""
    return [(wait.owner(), wait.name) for wait in _WAITS if wait.owner()]


def batch_size_of(iterator: Any) -> int | None:
    size = getattr(SAMPLER.of(iterator), "batch_size", None)
    return size if isinstance(size, int) else None
