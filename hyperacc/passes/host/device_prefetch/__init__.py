"""`device_prefetch`: a framework's batches reach the accelerator on a stream of their own, and early."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from hyperacc.passes.base import LIGHTNINGS, Pass
from hyperacc.runtime.imports import module_name

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


def _has_own_hooks(module: Any) -> bool:
    """Those may write to the host's batch in ways that nothing shows, so it is not copied before they run."""
    owners = [owner for owner in (module, getattr(module.trainer, "datamodule", None)) if owner is not None]
    hooks = [getattr(owner, name) for owner in owners for name in _TRANSFER_HOOKS]
    return not all(module_name(hook).startswith(LIGHTNINGS) for hook in hooks)


class DevicePrefetch(Pass):
    def can_apply_at_import(self) -> bool:
        return False

    def declines(self, target: object) -> str | None:
        if not self.device.has_streams:
            return f"batches need no copy, or have no second stream, on {self.device.kind}"
        if self.job.framework is None:
            return "a plain loop copies its batches itself"
        return None

    def apply(self, target: object) -> None:
        from hyperacc.passes.host.device_prefetch.uploads import Uploads

        uploads = Uploads(self.device, self.outcome, self.edits)

        def to_device(transfer: Callable[..., Any], strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
            looks_ahead = strategy.lightning_module is not None and not _has_own_hooks(
                strategy.lightning_module
            )
            return uploads.run(lambda: transfer(strategy, *args, **kwargs), looks_ahead)

        def send(transfer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return uploads.run(lambda: transfer(*args, **kwargs), looks_ahead=True)

        if self.job.framework == "lightning":
            for strategies in filter(None, (sys.modules.get(f"{name}.strategies") for name in LIGHTNINGS)):
                self.edits.wrap(strategies.Strategy, "batch_to_device", to_device)
        if self.job.framework == "accelerate":
            self.edits.wrap(sys.modules["accelerate.data_loader"], "send_to_device", send)
        self.outcome.default_reason = "on a second stream"
        self.outcome.waiting = True

    def after_step(self) -> None:
        if not self.outcome.calls:
            self.outcome.default_reason = "the framework copied no batch"
        self.outcome.waiting = False


PASS = DevicePrefetch
