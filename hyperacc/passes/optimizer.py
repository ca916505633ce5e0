"""`optimizer`: torch's fused step, switched on only inside `step()`.

With `fused=True` showing, Lightning refuses gradient clipping under mixed precision, and the flag
travels into checkpoints.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from hyperacc.errors import summary
from hyperacc.ops import probe
from hyperacc.ops.sample import Maker
from hyperacc.passes.base import Pass, Phase

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_FLAGS = ("amsgrad", "maximize", "nesterov", "decoupled_weight_decay")


def _user_chose(group: dict[str, Any]) -> bool:
    chose = group.get("fused") is not None or group.get("foreach") is not None
    return chose or bool(group.get("capturable") or group.get("differentiable"))


def _steps_to_cpu(state: dict[Any, dict[str, Any]]) -> None:
    """The fused step counts on the parameter's device, and the others on the CPU."""
    for key, entry in state.items():
        if isinstance(entry.get("step"), Tensor) and entry["step"].device.type != "cpu":
            state[key] = entry | {"step": entry["step"].cpu()}


class FusedStep(Pass):
    name = "optimizer"
    phase = Phase.OPTIMIZER

    def declines(self, target: Optimizer) -> str | None:
        if type(target) not in (Adam, AdamW, SGD):
            return f"torch has no fused step for {type(target).__name__}"
        if all(map(_user_chose, target.param_groups)):
            return "the optimizer's own arguments choose its implementation"
        return None

    def apply(self, target: Optimizer) -> None:
        self._verdicts: dict[tuple[Any, ...], bool] = {}
        self._active = True
        patched = vars(target).get("step")  # by a scheduler
        reference = weakref.ref(target)

        @functools.wraps(patched or type(target).step)
        def step(_: Any, closure: Callable[[], Any] | None = None) -> Any:
            optimizer: Any = reference()
            inner = patched or functools.partial(type(optimizer).step, optimizer)
            if not self._active or torch.compiler.is_compiling():
                return inner(closure)
            return self._step(optimizer, inner, closure)

        # A bound method, which schedulers expect, but without a cycle that would keep the state alive.
        self.edits.set_attribute(target, "step", types.MethodType(step, weakref.proxy(target)))
        self.edits.on_undo(lambda: setattr(self, "_active", False))
        if self.job.device != "cpu":
            hook = target.register_state_dict_post_hook(lambda _, saved: _steps_to_cpu(saved["state"]))
            self.edits.on_undo(hook.remove)
            self.edits.on_undo_with(target, lambda optimizer: _steps_to_cpu(optimizer.state))
        self.outcome.note(type(target).__name__)
        self.outcome.waiting = True

    def _step(
        self, optimizer: Optimizer, inner: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        engaged: list[dict[str, Any]] = []

        def engage() -> None:
            engaged.extend(group for group in optimizer.param_groups if self._prepare(optimizer, group))
            for group in engaged:
                group["fused"] = True
            self.outcome.calls += bool(engaged)
            self.outcome.waiting = False

        def closure_then_engage() -> Any:
            # The closure holds the user's training step, which must not see the flag.
            loss = closure() if closure else None
            engage()
            return loss

        try:
            if closure is None:
                engage()
                return inner()
            return inner(closure=closure_then_engage)
        finally:
            for group in engaged:
                group["fused"] = None

    def _prepare(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        """Whether this group can take the fused step now."""
        if _user_chose(group) or any(isinstance(v, Tensor) for v in (group["lr"], *group.get("betas", ()))):
            return False
        live = [p for p in group["params"] if p.grad is not None]
        kinds, with_state = set(), 0
        for p in live:
            # The kernel walks all of a parameter's tensors in memory order, without looking at strides.
            dense = p.is_contiguous() or p.is_contiguous(memory_format=torch.channels_last)
            if type(p) not in (nn.Parameter, Tensor) or p.grad.is_sparse or not dense:
                return self._unfused("sparse, sharded or strided parameters take the usual step")
            if p.grad.dtype != p.dtype or not _same_order(p.grad, p):
                return self._unfused("gradients laid out unlike their parameters take the usual step")
            state = optimizer.state.get(p, {})
            for key, value in state.items():
                if not isinstance(value, Tensor):
                    continue
                if key == "step":
                    if value.device != p.device or value.dtype != torch.float32:
                        state[key] = value.to(p.device, torch.float32)
                elif value.shape != p.shape or value.dtype != p.dtype or value.device != p.device:
                    return False  # the usual step raises the user's error
                elif not _same_order(value, p):
                    state[key] = torch.empty_like(p).copy_(value)
            with_state += state.get("momentum_buffer") is not None
            kinds.add((p.device, p.dtype))
        if 0 < with_state < len(live):
            return False  # fused SGD cannot start some momentum buffers while it continues others
        settings = tuple(bool(group.get(key)) for key in (*_FLAGS, "momentum", "dampening", "weight_decay"))
        return bool(live) and all(self._agrees(optimizer, group, (*kind, settings)) for kind in kinds)

    def _unfused(self, reason: str) -> bool:
        self.outcome.note(reason)
        return False

    def _agrees(self, optimizer: Optimizer, group: dict[str, Any], key: tuple[Any, ...]) -> bool:
        if key not in self._verdicts:
            device, dtype, _ = key
            self._verdicts[key] = False
            if dtype not in _DTYPES or device.type not in ("cpu", "cuda"):
                return self._unfused(f"torch has no fused step for {dtype} on {device.type}")
            if problem := _try_fused(type(optimizer), group, device, dtype):
                self.fault(f"kept the usual step for {dtype} on {device.type}: {problem}")
            self._verdicts[key] = problem is None
        return self._verdicts[key]


def _same_order(a: Tensor, b: Tensor) -> bool:
    if a.stride() == b.stride():
        return True
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def _try_fused(cls: Any, group: dict[str, Any], device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare three fused steps with three usual ones, on a tensor with a vectorised part and a tail."""
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    # The unwrapped function, so that global step hooks do not see these steps.
    step = getattr(cls.step, "__wrapped__", cls.step) if getattr(cls.step, "hooked", False) else cls.step
    results = []
    with probe.aside():
        for fused in (None, True):
            make = Maker(dtype, device)
            parameter = make(131)
            trial = cls([parameter], lr=0.1)
            trial.param_groups[0].update(settings, lr=0.1, fused=fused)
            try:
                for _ in range(3):
                    parameter.grad = make(131, grad=False).sign()
                    step(trial)
            except Exception as error:
                return summary(error)
            results.append([parameter])
        return probe.disagreement(results[0], results[1], probe.TOLERANCE[dtype])
