"""A DDP strategy that brings the callback."""

import functools
import inspect
import os
from abc import ABCMeta
from datetime import timedelta
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from typing_extensions import Unpack

from hyperacc.callbacks import flavours
from hyperacc.callbacks.lightning import BY_STRATEGY, AddedCallback
from hyperacc.options import resolve
from hyperacc.options.keywords import Keywords
from hyperacc.runtime.imports import when_imported


class _AnyDDPStrategy(flavours.Flavourless, metaclass=ABCMeta):
    """Derives from the `DDPStrategy` of each of Lightning's two packages that the program imports."""


flavours.inherit(_AnyDDPStrategy, "strategies", "DDPStrategy")


class _Keywords(Keywords, total=False):
    """With the usual arguments of `DDPStrategy` and of DDP. It takes their others too."""

    process_group_backend: str | None
    timeout: timedelta | None
    start_method: str
    ddp_comm_state: Any
    ddp_comm_hook: Any
    ddp_comm_wrapper: Any
    broadcast_buffers: bool
    bucket_cap_mb: int | None
    find_unused_parameters: bool
    gradient_as_bucket_view: bool
    static_graph: bool


def _ddp_arguments() -> set[str]:
    takers = (*flavours.classes("strategies", "DDPStrategy"), DistributedDataParallel)
    return {name for taker in takers for name in inspect.signature(taker).parameters}


@functools.cache
def _flavoured(cls: type, bases: tuple[type, ...]) -> type:
    return type(cls.__name__, (cls, *bases), {"_plain": cls, "__module__": cls.__module__})


def _rebuild(cls: type, bases: tuple[type, ...]) -> Any:
    return object.__new__(_flavoured(cls, bases))


class HyperAccStrategy:
    """Lightning's `DDPStrategy` with a `HyperAccCallback`. Also available as `strategy="hyperacc"`.

    - `config`: the path of a YAML or TOML file of options.
    - `options`: any hyperacc option as a keyword, and any keyword argument of `DDPStrategy`.

    Gradients are views into DDP's buckets, which saves a copy and its memory. Pass
    `gradient_as_bucket_view=False` if your code calls `detach_()` on gradients.
    """

    _plain: type

    # `LightningCLI` reads this signature, and not that of `__init__`.
    def __new__(
        cls, *args: Any, config: str | os.PathLike[str] | None = None, **options: Unpack[_Keywords]
    ) -> Any:
        # Until a Trainer takes the instance, it belongs to either package.
        return _rebuild(vars(cls).get("_plain", cls), (_AnyDDPStrategy,))

    def __init__(self, config: str | os.PathLike[str] | None = None, **options: Unpack[_Keywords]) -> None:
        ours: dict[str, Any] = dict(options)
        ddp = {name: ours.pop(name) for name in _ddp_arguments() & ours.keys()}
        self.options = resolve(ours, config)
        if self.options.any_enabled:
            ddp.setdefault("gradient_as_bucket_view", True)
        super().__init__(**ddp)

    def __setattr__(self, name: str, value: Any) -> None:
        # The accelerator that a Trainer hands over shows which package it comes from.
        if name == "accelerator" and value is not None:
            packages = {cls.__module__.split(".")[0] for cls in type(value).__mro__}
            known = _AnyDDPStrategy.__bases__
            bases = tuple(base for base in known if base.__module__.split(".")[0] in packages)
            self.__class__ = _flavoured(self._plain, bases[:1] or (_AnyDDPStrategy,))
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        getstate = getattr(self, "__getstate__", lambda: vars(self))
        return _rebuild, (self._plain, type(self).__bases__[1:]), getstate()

    def connect(self, model: Any) -> None:
        super().connect(model)  # type: ignore[misc]
        callbacks = model.trainer.callbacks
        if BY_STRATEGY not in [known.precedence for known in callbacks if isinstance(known, AddedCallback)]:
            callbacks.insert(0, AddedCallback(self.options, BY_STRATEGY))


# `LightningCLI` takes only a subclass of `Strategy`, and this class gets its bases with each instance.
for _package in flavours.PACKAGES:
    when_imported(f"{_package}.strategies", lambda module: module.Strategy.register(HyperAccStrategy))
