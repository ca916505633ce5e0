"""Ties a tuned loader's settings to its `num_workers`.

Accelerate and Fabric do not iterate the loader that they are given. They build a new one from its
`num_workers` and other attributes, and Accelerate does so again to resume. So the worker count itself says
what was changed, and one wrapper on DataLoader looks for it.
"""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from hyperacc.compat.torch import dataloader as private
from hyperacc.passes.dataloader.read_ahead import ReadAhead
from hyperacc.runtime.edits import Edits, Shared


@dataclass(eq=False)
class _Tuning:
    #: The attributes that were changed, with their values in stock.
    stock: dict[str, Any]
    #: Auto's workers. Without them, the count is one of torch's own.
    read_ahead: ReadAhead | None
    #: The engine takes the pass back when its target dies, which must wait for the rebuilt loaders.
    tuned: DataLoader | None


class _Tuned(int):
    """A tuned loader's `num_workers` or `prefetch_factor`. A pickle or a deep copy has stock's value."""

    tuning: _Tuning
    stock: int | None

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return (type(None), ()) if self.stock is None else (int, (self.stock,))


def is_tuned(loader: DataLoader) -> bool:
    return isinstance(loader.num_workers, _Tuned)


def change(loader: DataLoader, changes: dict[str, Any], read_ahead: ReadAhead | None, edits: Edits) -> None:
    attributes = vars(loader)  # DataLoader refuses to assign some of these
    stock = {name: attributes[name] for name in ("num_workers", "prefetch_factor", *changes)}
    attributes.update(changes)
    if not loader.num_workers:
        edits.on_undo_with(loader, lambda alive: vars(alive).update(stock))
        return
    tuning = _Tuning(stock, read_ahead, loader)
    for name in ("num_workers", "prefetch_factor"):
        attributes[name] = number = _Tuned(attributes[name])
        number.tuning, number.stock = tuning, stock[name]
    _iterators.acquire(edits)
    if changes.get("pin_memory"):
        _pinning.acquire(edits)
    reference = weakref.ref(tuning)
    edits.on_undo(lambda: _restore(reference))


def _restore(reference: weakref.ref[_Tuning]) -> None:
    if (tuning := reference()) is None:
        return
    if tuning.read_ahead:
        tuning.read_ahead.stop()
    _restore_loaders([tuning.tuned], tuning)
    del tuning
    if tuning := reference():  # a copy or a rebuilt loader still has the count
        _restore_loaders(gc.get_objects(), tuning)


def _restore_loaders(candidates: list[Any], tuning: _Tuning) -> None:
    for loader in (candidate for candidate in candidates if issubclass(type(candidate), DataLoader)):
        if getattr(vars(loader).get("num_workers"), "tuning", None) is tuning:
            vars(loader).update(tuning.stock)


def _iterate(original: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
    count, attributes = loader.num_workers, vars(loader)
    if not isinstance(count, _Tuned):
        return original(loader)
    tuning = count.tuning
    if loader.persistent_workers and loader is tuning.tuned:
        tuning.tuned = None  # the cycle would keep a dropped loader's workers until the next collection
    # A script may have given this count to a loader of another dataset.
    is_stream = isinstance(loader.dataset, IterableDataset)
    starts_late = not (count.stock or is_stream or tuning.read_ahead or loader.persistent_workers)
    plain = count.stock if is_stream or tuning.read_ahead or starts_late else int(count)
    before = {name: attributes[name] for name in ("num_workers", "timeout")}
    attributes.update(num_workers=plain, timeout=loader.timeout if plain else 0)
    try:
        iterator = original(loader)
    finally:
        attributes.update(before)
    if starts_late:
        private.hand_to_workers(iterator, loader, int(count))
    elif tuning.read_ahead and loader.batch_sampler is not None:
        tuning.read_ahead.serve(iterator)
    return iterator


def _pin(original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    """torch raises for a tensor that cannot be pinned, which a loader that we pinned may well yield."""
    if isinstance(value, torch.Tensor):
        is_dense = value.is_cpu and value.layout is torch.strided and not value.is_nested
        if not is_dense or 0 in value.stride():
            return value
    return original(value, *args, **kwargs)


_iterators = Shared(lambda edits: edits.wrap(DataLoader, private.GET_ITERATOR, _iterate))
_pinning = Shared(lambda edits: edits.wrap(private.PIN.owner(), private.PIN.name, _pin))
