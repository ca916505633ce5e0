"""`optimizer`: torch's fused kernel, in place of the arithmetic inside its usual `step()`.

The optimizer is not changed and its `fused` flag is never set. torch runs its hooks and the closure, makes
the state and lists each group's tensors. We then update those that the kernel can serve, and take them
off the lists. torch updates the rest.
"""

from __future__ import annotations

import functools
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
from hyperacc.hardware.devices import adapter
from hyperacc.ops.core.samples import Maker
from hyperacc.outcomes import Report
from hyperacc.passes.base import Pass
from hyperacc.runtime.edits import Shared

#: A parameter, its gradient and its state, one entry for each of the lists. None stands for a role that
#: is not in use, and for a momentum buffer that SGD has yet to make.
Row = tuple[Any, ...]
#: Positions in a row and among the lists. The third holds momentum in Adam as in SGD.
_PARAMETER, _GRADIENT, _MOMENTUM = range(3)

_CLASSES = (Adam, AdamW, SGD)
_NUMBERS = (int, float)
#: In the self-test these stand for the group's non-zero values, which may be too small to show a fault.
_SELF_TEST_VALUES = {"weight_decay": 0.1, "momentum": 0.8, "dampening": 0.3}


@dataclass(frozen=True)
class _SelfTest:
    """What the self-test found for one class, device, dtype and set of switches."""

    #: Why the usual step stays, and whether that is because the fused one is wrong.
    obstacle: str | None = None
    is_fault: bool = False
    #: For each role, how much further the usual step raises the version counter than the kernel does.
    missed_versions: tuple[int, ...] = ()


#: The optimizers that are served, each with the function that updates its groups.
_updaters: weakref.WeakKeyDictionary[Optimizer, Callable[[Optimizer, Group, Lists], None]]
_updaters = weakref.WeakKeyDictionary()
#: All optimizers of a run share their self-tests.
_self_tests: weakref.WeakKeyDictionary[Report, dict[tuple[Any, ...], _SelfTest]] = weakref.WeakKeyDictionary()


def _on_group(optimizer: Optimizer, group: Group, lists: Lists) -> None:
    if type(optimizer) in _CLASSES and (update := _updaters.get(optimizer)):
        update(optimizer, group, lists)


_interception = Shared(lambda edits: optim.intercept_groups(edits.set_attribute, _on_group))


def _user_chose_kernel(group: Group) -> bool:
    chose = group.get("fused") is not None or group.get("foreach") is not None
    return chose or bool(group.get("capturable") or group.get("differentiable"))


class FusedStep(Pass):
    def declines(self, target: Optimizer) -> str | None:
        if type(target) not in _CLASSES:
            return f"torch has no fused step for {type(target).__name__}"
        if all(map(_user_chose_kernel, target.param_groups)):
            return "the optimizer's own arguments choose its implementation"
        if optim.algorithm(type(target)) is None:
            return f"{type(target).__name__} steps in a way that hyperacc does not know"
        return None

    def apply(self, target: Optimizer) -> None:
        algorithm = optim.algorithm(type(target))
        assert algorithm
        self._algorithm = algorithm
        self._self_tests = _self_tests.setdefault(self.report, {})
        self._type_obstacle = functools.cache(_type_obstacle)  # each step asks it for every parameter
        self._counted = False
        _interception.acquire(self.edits)
        _updaters[target] = self._update_group
        self.edits.on_undo_with(target, _updaters.pop)
        self.outcome.note(type(target).__name__)
        self.outcome.waiting = True

    def _update_group(self, optimizer: Optimizer, group: Group, lists: Lists) -> None:
        """Update the parameters that the kernel can serve, and leave the others in the lists."""
        self.outcome.waiting = False
        if group is optimizer.param_groups[0]:
            self._counted = False  # a step is one call, however many groups it has
        if not lists[_PARAMETER] or _user_chose_kernel(group):
            return
        settings = self._algorithm.settings(group)
        rows = list(itertools.zip_longest(*lists))
        if obstacle := _step_obstacle(optimizer, settings) or _memory_obstacle(lists):
            self.outcome.note(f"{obstacle} take the usual step")
            return
        batches: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
        is_adam = self._algorithm.owner is not SGD
        for row in rows:
            device, dtype = row[_PARAMETER].device, row[_PARAMETER].dtype
            obstacle = self._type_obstacle(device, dtype) or _parameter_obstacle(row, device, dtype, is_adam)
            if obstacle:
                self.outcome.note(f"{obstacle} take the usual step")
            else:
                # The SGD kernel cannot start some momentum buffers while it continues others.
                batches[device, dtype, row[_MOMENTUM] is None].append(row)
        done: set[int] = set()
        for batch in batches.values():
            result = self._self_test(optimizer, group, settings, like=batch[0][_PARAMETER])
            if result.obstacle is None:
                _fused_update(self._algorithm, optimizer, settings, batch)
                _raise_versions(batch, result.missed_versions)
                done.update(id(row[_PARAMETER]) for row in batch)
        if done:
            if not self._counted:
                self.outcome.calls += 1
            self._counted = True
            _keep_only([index for index, row in enumerate(rows) if id(row[_PARAMETER]) not in done], lists)

    def _self_test(self, optimizer: Optimizer, group: Group, settings: Group, like: Tensor) -> _SelfTest:
        device, dtype = like.device, like.dtype
        key = (type(optimizer), device, dtype, *(name for name, value in settings.items() if value))
        if (result := self._self_tests.get(key)) is None:
            result = self._self_tests[key] = _compare_steps(self._algorithm, optimizer, group, device, dtype)
        if result.obstacle:
            tell = self.fault if result.is_fault else self.outcome.note
            tell(f"kept the usual step for {dtype} on {device.type}: {result.obstacle}")
        return result


def _step_obstacle(optimizer: Optimizer, settings: Group) -> str | None:
    for value in settings.values():
        if value is not None and not (isinstance(value, _NUMBERS) and value >= 0):
            return "settings that are tensors or negative"
    if torch.is_grad_enabled() or is_transformed() or optim.is_under_a_mode():
        return "steps that are traced or run under a torch mode"
    grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if grad_scale is not None or found_inf is not None:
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
        size = tensor.nbytes if tensor.is_contiguous() else _span_bytes(tensor)
        if size:
            spans.append((tensor.data_ptr(), size))
    spans.sort()
    if any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans)):
        return "groups whose tensors share memory"
    return None


def _span_bytes(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _type_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype in (torch.float16, torch.bfloat16):
        # The usual step rounds after each operation, which can erase weight decay. The kernel rounds once.
        return "16-bit parameters, which the fused step rounds differently,"
    if dtype not in (torch.float32, torch.float64) or not adapter(device).has_fused_optimizers:
        return f"parameters of {dtype} on {device.type}"
    return None


def _parameter_obstacle(row: Row, device: torch.device, dtype: torch.dtype, is_adam: bool) -> str | None:
    parameter, *others = row
    shape = parameter.shape
    if is_adam:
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
        if not _same_memory_order(other, parameter):
            return "parameters whose gradient or state has another layout"
    return None


def _same_memory_order(a: Tensor, b: Tensor) -> bool:
    if a.stride() == b.stride():
        return True
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def _keep_only(indices: Sequence[int], lists: Lists) -> None:
    for tensors in filter(None, lists):
        tensors[:] = [tensors[index] for index in indices]


def _fused_update(algorithm: Algorithm, optimizer: Optimizer, settings: Group, rows: list[Row]) -> None:
    """Update parameters of one device and dtype, and leave their state as the usual step would."""
    lists = [list(role) for role in zip(*rows, strict=True)]
    keywords = settings | {"fused": True}
    if algorithm.owner is SGD:
        algorithm.function(*lists, **keywords)
        if settings["momentum"]:
            for parameter, buffer in zip(lists[_PARAMETER], lists[_MOMENTUM], strict=True):
                optimizer.state[parameter]["momentum_buffer"] = buffer
        return
    first = lists[_PARAMETER][0]
    *tensors, maxima, counters = lists
    tensors.append(maxima if settings["amsgrad"] else [])
    if first.is_cpu and all(counter.dtype == torch.float32 for counter in counters):
        algorithm.function(*tensors, counters, **keywords)
        return
    # The kernel counts steps in float32 on the parameters' device. It gets copies, because the usual step
    # counts on the CPU and checkpoints show that.
    copies = torch.stack(counters).to(first.device, torch.float32, non_blocking=True).unbind()
    algorithm.function(*tensors, list(copies), **keywords)
    optim.count_up(counters)


def _raise_versions(rows: list[Row], amounts: Sequence[int]) -> None:
    """The kernel writes behind autograd's back. Caches and its check of saved tensors read these counters."""
    for role, amount in enumerate(amounts):
        for _ in range(amount):
            for row in rows:
                if row[role] is not None:
                    increment_version(row[role])


def _compare_steps(
    algorithm: Algorithm, optimizer: Optimizer, group: Group, device: torch.device, dtype: torch.dtype
) -> _SelfTest:
    """Compare three fused steps with three usual ones."""
    if (step := algorithm.bare_step()) is None:
        return _SelfTest("other code has replaced the optimizer class's `step`")
    values: Group = {name: value for name, value in _SELF_TEST_VALUES.items() if group.get(name)}
    values["lr"] = 0.1
    if "betas" in group:
        values |= {"betas": (0.8, 0.9), "eps": 0.01}

    def run(fused: bool) -> tuple[Row, list[int]]:
        """The tensors after the last step, and how far that step raised their version counters."""
        make = Maker(dtype, device)  # it has a generator of its own
        parameter = make(131)  # a vectorised part and a tail
        twin = optim.bare_optimizer(optimizer, group | values | {"params": [parameter]})
        seen: list[tuple[Row, list[int]]] = []

        def update(twin: Optimizer, group: Group, lists: Lists) -> None:
            (row,) = itertools.zip_longest(*lists)
            seen.append((row, _versions(row)))
            if fused:
                _fused_update(algorithm, twin, algorithm.settings(group), [row])
                _keep_only([], lists)

        _updaters[twin] = update
        for _ in range(3):
            parameter.grad = make(131, grad=False)
            step(twin)
        row, before = seen[-1]
        return row, [now - then for now, then in zip(_versions(row), before, strict=True)]

    try:
        with probe.isolated(), torch.no_grad():
            (expected, usual_rises), (actual, fused_rises) = run(fused=False), run(fused=True)
            if usual_rises[_GRADIENT]:  # on a GPU, Nesterov momentum without weight decay does
                return _SelfTest("with these settings it also changes the gradients")
            problem = probe.disagreement(expected, actual, probe.TOLERANCE[dtype])
    except Exception as error:
        problem = summary(error)
    if problem:
        return _SelfTest(problem, is_fault=True)
    return _SelfTest(missed_versions=tuple(a - b for a, b in zip(usual_rises, fused_rises, strict=True)))


def _versions(row: Row) -> list[int]:
    return [0 if tensor is None else version_counter(tensor) for tensor in row]


PASS = FusedStep
