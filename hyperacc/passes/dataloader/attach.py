"""Connects a loader, and every loader that is built from its attributes, to the added workers.

Accelerate and Fabric do not iterate the loader that they are given. They build a new one from its
`num_workers` and other attributes, and Accelerate does so again to resume. So the worker count itself
carries the plan, and one wrapper on DataLoader looks for it.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from hyperacc.compat.torch import dataloader as private
from hyperacc.passes.dataloader.lookahead import Lookahead, Plan
from hyperacc.runtime.edits import Edits, Shared


class _Link:
    def __init__(self, plan: Plan, tuned: Any) -> None:
        self.plan = plan
        #: The engine takes the pass back when its target dies, which must wait for the rebuilt loaders.
        self.tuned = tuned
        self.loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary({id(tuned): tuned})


class _WorkerCount(int):
    """`num_workers` of a loader that has none in stock, nor in a pickle or a deep copy."""

    link: _Link

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return int, (0,)


class _Prefetch(int):
    """`prefetch_factor` of such a loader. DataLoader refuses one without workers."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(None), ()


def has_added_workers(loader: Any) -> bool:
    return isinstance(loader.num_workers, _WorkerCount)


def add_workers(loader: Any, plan: Plan, edits: Edits) -> None:
    count = _WorkerCount(plan.workers)
    count.link = _Link(plan, loader)
    _wrapper.acquire(edits)
    vars(loader).update(num_workers=count, prefetch_factor=_Prefetch(plan.prefetch))
    link = weakref.ref(count.link)
    edits.on_undo(lambda: _remove_workers(link))


def _remove_workers(reference: weakref.ref[_Link]) -> None:
    if (link := reference()) is None:
        return
    link.plan.stop()
    for loader in list(link.loaders.values()):
        _restore(vars(loader), link)
    del link
    if link := reference():  # perhaps held by a rebuilt loader that was never iterated
        for value in gc.get_objects():
            if issubclass(type(value), DataLoader):
                _restore(vars(value), link)


def _restore(attributes: dict[str, Any], link: _Link) -> None:
    count = attributes.get("num_workers")
    if isinstance(count, _WorkerCount) and count.link is link:
        attributes.update(num_workers=0, prefetch_factor=None)


def _iterate(original: Callable[[Any], Any], loader: Any) -> Any:
    count = loader.num_workers
    if not isinstance(count, _WorkerCount):
        return original(loader)
    count.link.loaders[id(loader)] = loader
    attributes = vars(loader)
    before = {name: attributes[name] for name in ("num_workers", "timeout")}
    attributes.update(num_workers=0, timeout=0)
    try:
        iterator = original(loader)
    finally:
        attributes.update(before)
    if fetcher := private.fetcher_of(iterator):
        private.set_fetcher(iterator, Lookahead(count.link.plan, fetcher, iterator))
    return iterator


_wrapper = Shared(lambda edits: private.wrap_iterator_factory(edits.wrap, _iterate))
