"""`optimizer`: torch's fused kernel, in place of the arithmetic inside its usual `step()`.

The optimizer is not changed and its `fused` flag is never set. torch runs its hooks and the closure, makes
the state and lists each group's tensors. We then update those that the kernel can serve, and take them
off the lists. torch updates the rest.
"""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from hyperacc.compat.torch import optim
from hyperacc.compat.torch.modes import foreign_modes, is_transformed
from hyperacc.compat.torch.optim import Algorithm, Group, Lists
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.errors import summary
from hyperacc.guard import probe
from hyperacc.hardware.devices import adapter
from hyperacc.ops.core.samples import Maker
from hyperacc.outcomes import Report
from hyperacc.passes.base import Pass
from hyperacc.runtime.edits import Shared
from hyperacc.runtime.weak import WeakIdDict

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
    #: For each role, how far the usual step raises its version, and how much of that the kernel misses.
    usual_versions: tuple[int, ...] = ()
    missed_versions: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Plan:
    """How a group is updated, for as long as its tensors have this `_signature`."""

    signature: object
    #: The bytes that each tensor spans, and the positions of the parameters that one kernel can serve.
    sizes: list[int]
    batches: list[list[int]]


#: The optimizers that are served, each with the function that updates its groups.
_updaters: WeakIdDict[Optimizer, Callable[[Optimizer, Group, Lists], None]] = WeakIdDict()
#: All optimizers of a run share their self-tests.
_self_tests: WeakIdDict[Report, dict[tuple[Any, ...], _SelfTest]] = WeakIdDict()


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
        if type(target) not in optim.ALGORITHMS:
            return f"{type(target).__name__} steps in a way that hyperacc does not know"
        return None

    def apply(self, target: Optimizer) -> None:
        self._algorithm = optim.ALGORITHMS[type(target)]
        self._self_tests = _self_tests.setdefault(self.report, {})
        #: By the id of the group.
        self._plans: dict[int, _Plan] = {}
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
        local = _local_shards(lists)
        if obstacle := _step_obstacle(optimizer, settings) or _kind_obstacle(local):
            self.outcome.note(f"{obstacle} take the usual step")
            return
        if local is not lists and any(buffer is None for buffer in lists[_MOMENTUM]):
            return  # torch makes SGD's sharded buffers
        tensors = [t for role in local for t in role if t is not None]
        addresses = [t.data_ptr() for t in tensors]
        plan = self._plan(group, local, tensors, addresses)
        if _overlap(addresses, plan.sizes):  # then the order of the updates matters
            self.outcome.note("groups whose tensors share memory take the usual step")
            return
        done: set[int] = set()
        for batch in plan.batches:
            result = self._self_test(optimizer, group, settings, like=local[_PARAMETER][batch[0]])
            if result.obstacle is None:
                _fused_update(self._algorithm, optimizer, settings, _chosen(local, batch))
                _raise_versions(
                    _chosen(lists, batch), result.missed_versions if local is lists else result.usual_versions
                )
                done.update(batch)
        if done:
            if not self._counted:
                self.outcome.calls += 1
            self._counted = True
            _keep_only([index for index in range(len(lists[_PARAMETER])) if index not in done], lists)

    def _plan(self, group: Group, lists: Lists, tensors: list[Tensor], addresses: list[int]) -> _Plan:
        signature = _signature(lists, addresses)
        if (plan := self._plans.get(id(group))) and plan.signature == signature:
            return plan
        batches: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        is_adam = self._algorithm.owner is not SGD
        for index, row in enumerate(itertools.zip_longest(*lists)):
            device, dtype = row[_PARAMETER].device, row[_PARAMETER].dtype
            if obstacle := _type_obstacle(device, dtype) or _parameter_obstacle(row, device, dtype, is_adam):
                self.outcome.note(f"{obstacle} take the usual step")
            else:
                # The SGD kernel cannot start some momentum buffers while it continues others.
                batches[device, dtype, row[_MOMENTUM] is None].append(index)
        plan = self._plans[id(group)] = _Plan(signature, [*map(_span_bytes, tensors)], [*batches.values()])
        return plan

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
    if torch.is_grad_enabled() or is_transformed() or foreign_modes():
        return "steps that are traced or run under a torch mode"
    grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if grad_scale is not None or found_inf is not None:
        return "steps that unscale their own gradients"
    return None


def _local_shards(lists: Lists) -> Lists:
    """This rank's part of each tensor, where all of a parameter's are sharded alike. Else the lists."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if sharded is None or not all(type(parameter) is sharded for parameter in lists[_PARAMETER]):
        return lists
    for parameter, *others in itertools.zip_longest(*lists):
        layout = parameter.placements, parameter.device_mesh
        given = [t for t in others if t is not None and (type(t) is sharded or t.dim())]
        if not all(type(t) is sharded and (t.placements, t.device_mesh) == layout for t in given):
            return lists
        if any(placement.is_partial() for placement in layout[0]):
            return lists
    return [[t.to_local() if type(t) is sharded else t for t in role] for role in lists]


def _kind_obstacle(lists: Lists) -> str | None:
    if not {nn.Parameter, Tensor, type(None)}.issuperset(map(type, itertools.chain(*lists))):
        return "groups with tensor subclasses or unevenly sharded tensors"
    for tensor in itertools.chain(lists[_PARAMETER], lists[_GRADIENT]):
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "groups with sparse tensors"
    if any(t is not None and t.is_inference() for t in itertools.chain(*lists)):
        return "groups with inference tensors"
    return None


def _signature(lists: Lists, addresses: list[int]) -> object:
    """Parameters and state last, and count by their identity and address. Each step has new gradients."""
    count = len(lists[_PARAMETER])
    lasting = [id(t) for role in (lists[_PARAMETER], *lists[_MOMENTUM:]) for t in role]
    layouts = [(t.stride(), t.dtype) for t in lists[_GRADIENT]], [t.stride() for t in lists[_PARAMETER]]
    return lasting, addresses[:count], addresses[2 * count :], layouts


def _overlap(addresses: list[int], sizes: list[int]) -> bool:
    spans = sorted(itertools.compress(zip(addresses, sizes, strict=True), sizes))
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))


def _span_bytes(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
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


def _chosen(lists: Lists, indices: Sequence[int]) -> Lists:
    return [[role[index] for index in indices] if role else [None] * len(indices) for role in lists]


def _keep_only(indices: Sequence[int], lists: Lists) -> None:
    for tensors in filter(None, lists):
        tensors[:] = [tensors[index] for index in indices]


def _fused_update(algorithm: Algorithm, optimizer: Optimizer, settings: Group, lists: Lists) -> None:
    """Update parameters of one device and dtype, and leave their state as the usual step would."""
    keywords = settings | {"fused": True}
    if algorithm.owner is SGD:
        is_new = lists[_MOMENTUM][0] is None
        algorithm.function(*lists, **keywords)
        if settings["momentum"] and is_new:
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
    optim.add_to_each(counters, 1)


def _raise_versions(lists: Lists, amounts: Sequence[int]) -> None:
    """The kernel writes behind autograd's back. Caches and its check of saved tensors read these counters."""
    for role, amount in zip(lists, amounts, strict=False):
        if amount > 0 and role[0] is not None:
            optim.raise_versions(role * amount)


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
                _fused_update(algorithm, twin, algorithm.settings(group), _chosen(lists, [0]))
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
    missed = tuple(a - b for a, b in zip(usual_rises, fused_rises, strict=True))
    return _SelfTest(usual_versions=tuple(usual_rises), missed_versions=missed)


def _versions(row: Row) -> list[int]:
    return [0 if tensor is None else version_counter(tensor) for tensor in row]


PASS = FusedStep
