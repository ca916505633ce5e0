"""`optimizer`: torch's fused kernel, in place of the arithmetic inside its usual `step()`.

The optimizer is not changed and its `fused` flag is never set. torch runs its hooks and the closure, makes
the state and lists each group's tensors. We then update those that the kernel can serve, and take them
off the lists. torch updates the rest.
"""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adam, AdamW, Optimizer

from hyperacc.compat.torch import optim
from hyperacc.compat.torch.modes import is_transformed
from hyperacc.compat.torch.optim import Algorithm, Group, Lists
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.errors import summary
from hyperacc.guard import probe
from hyperacc.ops.core.samples import Maker
from hyperacc.outcomes import Report
from hyperacc.passes.base import Pass
from hyperacc.runtime.edits import Shared

#: A parameter, its gradient and its state, one entry for each of the lists. None stands for a role that
#: is not in use, and for a momentum buffer that SGD has yet to make.
Row = tuple[Any, ...]

_NUMBERS = (int, float)
#: In a trial these stand for the group's non-zero values, which may be too small to show a fault.
_TRIAL_VALUES = {"weight_decay": 0.1, "momentum": 0.8, "dampening": 0.3}


@dataclass(frozen=True)
class _Verdict:
    """What a trial found for one class, device, dtype and set of switches."""

    #: Why the usual step stays, and whether that is because the fused one is wrong.
    obstacle: str | None = None
    is_fault: bool = False
    #: For each role, how much further the usual step raises the version counter than the kernel does.
    missed_versions: tuple[int, ...] = ()


#: The optimizers that are served, each with the function that takes its groups.
_served: weakref.WeakKeyDictionary[Optimizer, Callable[[Optimizer, Group, Lists], None]]
_served = weakref.WeakKeyDictionary()
#: All optimizers of a run share their trials.
_verdicts: weakref.WeakKeyDictionary[Report, dict[tuple[Any, ...], _Verdict]] = weakref.WeakKeyDictionary()


def _offer(optimizer: Optimizer, group: Group, lists: Lists) -> None:
    if type(optimizer) in (Adam, AdamW, SGD) and (take := _served.get(optimizer)):
        take(optimizer, group, lists)


_interception = Shared(lambda edits: optim.intercept_groups(edits.set_attribute, _offer))


def _user_chose(group: Group) -> bool:
    chose = group.get("fused") is not None or group.get("foreach") is not None
    return chose or bool(group.get("capturable") or group.get("differentiable"))


class FusedStep(Pass):
    def declines(self, target: Optimizer) -> str | None:
        if type(target) not in (Adam, AdamW, SGD):
            return f"torch has no fused step for {type(target).__name__}"
        if all(map(_user_chose, target.param_groups)):
            return "the optimizer's own arguments choose its implementation"
        if optim.algorithm(type(target)) is None:
            return f"{type(target).__name__} steps in a way that hyperacc does not know"
        return None

    def apply(self, target: Optimizer) -> None:
        algorithm = optim.algorithm(type(target))
        assert algorithm
        self._algorithm = algorithm
        self._verdicts = _verdicts.setdefault(self.report, {})
        self._counted = False
        _interception.acquire(self.edits)
        _served[target] = self._take
        self.edits.on_undo_with(target, _served.pop)
        self.outcome.note(type(target).__name__)
        self.outcome.waiting = True

    def _take(self, optimizer: Optimizer, group: Group, lists: Lists) -> None:
        """Update the parameters that the kernel can serve, and leave the others in the lists."""
        self.outcome.waiting = False
        if group is optimizer.param_groups[0]:
            self._counted = False  # a step is one call, however many groups it has
        if not lists[0] or _user_chose(group):
            return
        settings = self._algorithm.settings(group)
        rows = list(itertools.zip_longest(*lists))
        if obstacle := _step_obstacle(optimizer, settings) or _memory_obstacle(lists):
            self.outcome.note(f"{obstacle} take the usual step")
            return
        batches: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
        for row in rows:
            if obstacle := _parameter_obstacle(row, self._algorithm):
                self.outcome.note(f"{obstacle} take the usual step")
            else:
                # The SGD kernel cannot start some momentum buffers while it continues others.
                batches[row[0].device, row[0].dtype, row[2] is None].append(row)
        done: set[int] = set()
        for (device, dtype, _), batch in batches.items():
            verdict = self._verdict(optimizer, group, settings, device, dtype)
            if verdict.obstacle is None:
                _fused_update(self._algorithm, optimizer, settings, batch)
                _raise_versions(batch, verdict.missed_versions)
                done.update(id(row[0]) for row in batch)
        if done:
            self.outcome.calls += not self._counted
            self._counted = True
            _keep_only([index for index, row in enumerate(rows) if id(row[0]) not in done], lists)

    def _verdict(
        self,
        optimizer: Optimizer,
        group: Group,
        settings: dict[str, Any],
        device: torch.device,
        dtype: torch.dtype,
    ) -> _Verdict:
        key = (type(optimizer), device, dtype, *(name for name, value in settings.items() if value))
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self._verdicts[key] = _try_fused(self._algorithm, optimizer, group, device, dtype)
        if verdict.obstacle:
            tell = self.fault if verdict.is_fault else self.outcome.note
            tell(f"kept the usual step for {dtype} on {device.type}: {verdict.obstacle}")
        return verdict


def _step_obstacle(optimizer: Optimizer, settings: dict[str, Any]) -> str | None:
    for value in settings.values():
        if value is not None and not (isinstance(value, _NUMBERS) and value >= 0):
            return "settings that are tensors or negative"
    if torch.is_grad_enabled() or is_transformed() or optim.is_under_a_mode():
        return "steps that are traced or run under a torch mode"
    if (
        getattr(optimizer, "grad_scale", None) is not None
        or getattr(optimizer, "found_inf", None) is not None
    ):
        return "steps that unscale their own gradients"
    return None


def _memory_obstacle(lists: Lists) -> str | None:
    """Where tensors share memory the order of the updates matters, so the whole group stays with torch."""
    spans = []
    for tensor in itertools.chain(*lists):
        if tensor is None:
            continue
        if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return "groups with sparse or sharded tensors"
        if tensor.is_inference():
            return "groups with inference tensors"
        if size := tensor.nbytes if tensor.is_contiguous() else _reach(tensor):
            spans.append((tensor.data_ptr(), size))
    spans.sort()
    if any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans)):
        return "groups whose tensors share memory"
    return None


def _reach(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _parameter_obstacle(row: Row, algorithm: Algorithm) -> str | None:
    parameter, *others = row
    dtype, device, shape = parameter.dtype, parameter.device, parameter.shape
    if dtype in (torch.float16, torch.bfloat16):
        # The usual step rounds after each operation, which can erase weight decay. The kernel rounds once.
        return "16-bit parameters, which the fused step rounds differently,"
    if dtype not in (torch.float32, torch.float64) or not (parameter.is_cpu or parameter.is_cuda):
        return f"parameters of {dtype} on {device.type}"
    if algorithm.owner is not SGD:
        counter = others.pop()
        if counter is None or not counter.is_cpu or counter.dim():
            return "parameters whose step count is not a scalar on the CPU"
    # The kernel walks all of a parameter's tensors in memory order, without looking at strides.
    if not (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)):
        return "strided parameters"
    for other in others:
        if other is None:
            continue
        if other.dtype != dtype or other.device != device or other.shape != shape:
            return "parameters whose gradient or state has another shape, dtype or device"
        if not _same_order(other, parameter):
            return "parameters whose gradient or state has another layout"
    return None


def _same_order(a: Tensor, b: Tensor) -> bool:
    if a.stride() == b.stride():
        return True
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def _keep_only(indices: Sequence[int], lists: Lists) -> None:
    for tensors in filter(None, lists):
        tensors[:] = [tensors[index] for index in indices]


def _fused_update(
    algorithm: Algorithm, optimizer: Optimizer, settings: dict[str, Any], rows: list[Row]
) -> None:
    """Update parameters of one device and dtype, and leave their state as the usual step would."""
    lists = [list(role) for role in zip(*rows, strict=True)]
    keywords = settings | {"fused": True}
    if algorithm.owner is SGD:
        algorithm.function(*lists, **keywords)
        if settings["momentum"]:
            for parameter, buffer in zip(lists[0], lists[2], strict=True):
                optimizer.state[parameter]["momentum_buffer"] = buffer
        return
    *tensors, maxima, counters = lists
    tensors.append(maxima if settings["amsgrad"] else [])
    if lists[0][0].is_cpu and all(counter.dtype == torch.float32 for counter in counters):
        algorithm.function(*tensors, counters, **keywords)
        return
    # The kernel counts steps in float32 on the parameters' device. It gets copies, because the usual step
    # counts on the CPU and checkpoints show that.
    copies = torch.stack(counters).to(lists[0][0].device, torch.float32, non_blocking=True).unbind()
    algorithm.function(*tensors, list(copies), **keywords)
    optim.count_up(counters)


def _raise_versions(rows: list[Row], amounts: Sequence[int]) -> None:
    """The kernel writes behind autograd's back. Caches and its check of saved tensors read these counters."""
    for role, amount in enumerate(amounts):
        for row in rows * amount:
            if row[role] is not None:
                increment_version(row[role])


def _try_fused(
    algorithm: Algorithm, optimizer: Optimizer, group: Group, device: torch.device, dtype: torch.dtype
) -> _Verdict:
    """Compare three fused steps with three usual ones."""
    if (step := algorithm.bare_step()) is None:
        return _Verdict("other code has replaced the optimizer class's `step`")
    values: Group = {name: value for name, value in _TRIAL_VALUES.items() if group.get(name)}
    values |= {"lr": 0.1} | ({"betas": (0.8, 0.9), "eps": 0.01} if "betas" in group else {})

    def run(fused: bool) -> tuple[Row, list[int]]:
        """The tensors after the last step, and how far that step raised their version counters."""
        make = Maker(dtype, device)  # it has a generator of its own
        parameter = make(131)  # a vectorised part and a tail
        twin = optim.bare_optimizer(optimizer, group | values | {"params": [parameter]})
        seen: list[tuple[Row, list[int]]] = []

        def take(twin: Optimizer, group: Group, lists: Lists) -> None:
            (row,) = itertools.zip_longest(*lists)
            seen.append((row, _versions(row)))
            if fused:
                _fused_update(algorithm, twin, algorithm.settings(group), [row])
                _keep_only([], lists)

        _served[twin] = take
        for _ in range(3):
            parameter.grad = make(131, grad=False)
            step(twin)
        row, before = seen[-1]
        return row, [now - then for now, then in zip(_versions(row), before, strict=True)]

    try:
        with probe.isolated(), torch.no_grad():
            (expected, usual_rises), (actual, fused_rises) = run(fused=False), run(fused=True)
            if usual_rises[1]:  # on a GPU, Nesterov momentum without weight decay does
                return _Verdict("with these settings it also changes the gradients")
            problem = probe.disagreement(expected, actual, probe.TOLERANCE[dtype])
    except Exception as error:
        problem = summary(error)
    if problem:
        return _Verdict(problem, is_fault=True)
    return _Verdict(missed_versions=tuple(a - b for a, b in zip(usual_rises, fused_rises, strict=True)))


def _versions(row: Row) -> list[int]:
    return [0 if tensor is None else version_counter(tensor) for tensor in row]


PASS = FusedStep
