"""Finds out whether a module's method treats each row of its input alone, and all rows alike.

Comparing values cannot show that: a gate or a position table that starts at zero hides what it will do
later. So a twin runs on a few rows, and every operator that meets them must be one that cannot mix them.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import modes, subclass
from hyperacc.compat.torch.modules import children_of, has_hooks, parameters_of
from hyperacc.guard import inspection, probe

#: `call(module, tensors)` runs the method with these in place of the real call's tensors.
Call = Callable[[nn.Module, Sequence[Tensor]], Any]

_LEADING, _ROWS = (3, 7), 21
#: The rows of the second run, which has another shape and order.
_SOME = [17, 2, 9, 20, 4]

_LIKE_POINTWISE = {"to_copy", "clone", "detach", "alias", "copy_", "empty_like", "zeros_like", "ones_like"}
_VIEWS = {"view", "unsafe_view", "unsqueeze", "squeeze", "expand"}
#: They work along the axes of their argument `dim`.
_ALONG_AXES = {
    *("mean", "sum", "amax", "amin", "max", "min", "var", "std", "var_mean"),
    *("linalg_vector_norm", "logsumexp"),
    *("softmax", "log_softmax", "glu", "topk", "slice", "select", "split", "split_with_sizes", "unbind"),
    *("cat", "stack"),
}
_NORMS = {"native_layer_norm", "fused_rms_norm"}
_PRODUCTS = {"mm": 0, "addmm": 1}


class Verdict(NamedTuple):
    """Of a method that is row-wise and holds a matrix product."""

    has_dropout: bool


class _Refused(Exception):
    pass


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [t for item in value for t in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _row_axes(t: Tensor) -> int:
    """How many leading axes hold the probe's rows, or 0 if they are somewhere else."""
    return next((axes for axes in range(1, t.dim() + 1) if math.prod(t.shape[:axes]) == _ROWS), 0)


class _Trace(modes.OwnDispatchMode):
    """Stops the twin before it draws a random number or writes to a tensor that is not its own.

    It follows the `rows`, if there are any, until the module routes them to experts. From there on it cannot
    tell where they go, and only values can.
    """

    def __init__(self, rows: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.has_dropout = self.has_product = False
        self.routes = any(not t.is_floating_point() and _row_axes(t) == 1 for t in rows)
        self.used: set[int] = set()
        self._may_route = False
        # By id. They are held so that the ids stay theirs.
        self._rows = {id(t): t for t in rows}
        self._made: dict[int, Tensor] = {}

    def holds_rows(self, t: Tensor) -> bool:
        return id(t) in self._rows

    def dropout(self, x: Tensor) -> Tensor:
        """Stands in for it. A real call draws the mask of the padded tensor, taking that to be contiguous."""
        if self.routes or (self._rows and not (self.holds_rows(x) and x.is_contiguous())):
            raise _Refused
        self.has_dropout = True
        return x.clone()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _tensors_in([*args, *kwargs.values()])
        is_own = all(id(t) in self._made for t in _tensors_in(subclass.written(op, args, kwargs)))
        if torch.Tag.nondeterministic_seeded in op.tags or not is_own:
            raise _Refused
        self.used.update(map(id, given))
        result = op(*args, **kwargs)
        results, name = _tensors_in(result), subclass.name_of(op)
        if not op.is_view or id(given[0]) in self._made:
            self._made.update((id(t), t) for t in results)
        if any(map(self.holds_rows, given)) and not self.routes:
            if not (
                results and all(map(_row_axes, results)) and self._keeps_rows(op, args, kwargs, results[0])
            ):
                self.routes = self._may_route
                if not self.routes:
                    raise _Refused
            self._rows.update((id(t), t) for t in results)
            self.has_product |= name in _PRODUCTS
            self._may_route |= name == "topk"
        return result

    def _keeps_rows(self, op: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> bool:
        name, axes = subclass.name_of(op), _row_axes(result)
        given = _tensors_in([*args, *kwargs.values()])
        rows = [t for t in given if self.holds_rows(t)]
        if name in _VIEWS:
            return name != "expand" or rows[0].shape[:axes] == result.shape[:axes]
        if any(t.shape[:axes] != result.shape[:axes] for t in rows):
            return False
        if torch.Tag.pointwise in op.tags or name in _LIKE_POINTWISE:
            others = [t for t in given if not self.holds_rows(t)]
            same_for_all = all(
                math.prod(t.shape[: max(0, t.dim() - result.dim() + axes)]) == 1 for t in others
            )
            return same_for_all and all(t.dim() == result.dim() for t in rows)
        if name in _PRODUCTS:
            left = _PRODUCTS[name]
            adds_alike = not left or self.holds_rows(args[0]) or args[0].dim() < 2
            return self.holds_rows(args[left]) and not self.holds_rows(args[left + 1]) and adds_alike
        if name in _NORMS:
            return len(rows) == 1 and rows[0] is args[0] and len(args[1]) <= result.dim() - axes
        if name in _ALONG_AXES and len(rows) == len(given):
            if name == "slice" and result.shape == args[0].shape:  # as in x[:, :, :n]
                return (subclass.argument(op, "end", args, kwargs) or 2**63) >= 2**62
            along = subclass.argument(op, "dim", args, kwargs)
            along = [along] if isinstance(along, int) else along
            return bool(along) and all(axis % max(result.dim(), rows[0].dim()) >= axes for axis in along)
        return False


class _Thread(threading.local):
    trace: _Trace | None = None


thread = _Thread()


def _traced(trace: _Trace, call: Call, twin: nn.Module, tensors: Sequence[Tensor]) -> list[Tensor]:
    thread.trace = trace
    try:
        with trace:
            result = call(twin, tensors)
    finally:
        thread.trace = None
    outputs = [y for y in (result if type(result) is tuple else [result]) if y is not None]
    given = {t.untyped_storage().data_ptr() for t in tensors}
    for y in outputs:
        if type(y) is not Tensor or not y.is_contiguous() or y.untyped_storage().data_ptr() in given:
            raise _Refused
    return outputs


def _rows_of(
    tensors: Sequence[Tensor], axes: int, rows: Sequence[int], leading: tuple[int, ...]
) -> list[Tensor]:
    index = torch.tensor(rows, device=tensors[0].device)
    picked = [t.detach().flatten(0, axes - 1)[index].unflatten(0, leading) for t in tensors]
    return probe.leaves(picked)


def _gradients(outputs: Sequence[Tensor], tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if y.requires_grad]
    leaves = [t for t in tensors if t.requires_grad]
    with torch.autocast(leaves[0].device.type, enabled=False):
        found = torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs], allow_unused=True)
    return [grad for grad in found if grad is not None]


def _demand_same(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> None:
    if probe.disagreement(expected, actual, probe.tolerance(*expected, *actual)):
        raise _Refused


def _examine(call: Call, module: nn.Module, real: Sequence[Tensor], axes: int) -> Verdict:
    slots, leading = math.prod(real[0].shape[:axes]), _LEADING if axes == 2 else (_ROWS,)
    tensors = probe.leaves(probe.varied(_rows_of(real, axes, [i % slots for i in range(_ROWS)], leading)))
    trace, twin = _Trace(tensors), inspection.copy_with_children(module)
    outputs = _traced(trace, call, twin, tensors)
    if not outputs or any(y.shape[:axes] != leading for y in outputs):
        raise _Refused
    if not (trace.routes or (trace.has_product and all(map(trace.holds_rows, outputs)))):
        raise _Refused

    # The operators do not show a factor that depends on the length, or a custom function's backward.
    twin = inspection.copy_with_children(module)
    effects = [inspection.has_effects(part) for part in twin.modules()]
    some = _rows_of(tensors, axes, _SOME, (1, len(_SOME))[-axes:])
    alone = _traced(_Trace(), call, twin, some)
    if any(changed() for changed in effects):
        raise _Refused
    _demand_same([y.flatten(0, axes - 1)[_SOME] for y in outputs], [y.flatten(0, axes - 1) for y in alone])
    chosen = torch.zeros(_ROWS, dtype=torch.bool, device=tensors[0].device)
    chosen[_SOME] = True
    grads = probe.random_grads([y if y.is_floating_point() else y.float() for y in outputs])
    for grad in grads:
        grad.flatten(0, axes - 1)[~chosen] = 0
    if any(grad.flatten(0, axes - 1)[~chosen].any() for grad in _gradients(outputs, tensors, grads)):
        raise _Refused
    if trace.routes:
        _examine_routing(call, twin, tensors, outputs, axes, 1 << (slots - 1).bit_length())
    return Verdict(trace.has_dropout)


def _examine_routing(
    call: Call, twin: nn.Module, tensors: Sequence[Tensor], outputs: Sequence[Tensor], axes: int, slots: int
) -> None:
    """Sends a whole batch of one row to the same experts.

    That overflows any capacity. And an expert that stays idle must still be used, or skipping the only rows
    that it gets would leave it without a gradient.
    """
    trace = _Trace()
    with torch.no_grad():
        crowded = _traced(trace, call, twin, _rows_of(tensors, axes, [0] * slots, (1, slots)[-axes:]))
    firsts, crowded = ([y.flatten(0, axes - 1) for y in ys] for ys in (outputs, crowded))
    _demand_same([y[:1].expand(slots, *y.shape[1:]) for y in firsts], crowded)
    if trace.has_dropout or any(id(p) not in trace.used for p in twin.parameters()):
        raise _Refused


_SCALARS = frozenset({bool, int, float, str, type(None)})
_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
#: For each class of module, the attributes that its code names.
_names: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


def _flat(values: Iterable[object]) -> list[Hashable]:
    return [value if type(value) in _SCALARS else id(value) for value in values]


def _settings(module: nn.Module) -> list[object] | None:
    """What a verdict rests on, or None if a hook within would see compact rows. It runs at every call."""
    found: list[object] = []
    parts = [module]
    for part in parts:
        if part is not module and has_hooks(part):
            return None
        parts += [child for child in children_of(part).values() if child is not None]
        found += type(part), *[t.shape for t in parameters_of(part).values() if t is not None]
        state = vars(part)
        for name in state.keys() - _INTERNALS:
            kind = type(value := state[name])
            if kind in _SCALARS:
                found.append(value)
            elif kind in (list, tuple, set, dict):
                found += _flat(value.values() if kind is dict else value)
            else:
                found.append(id(value))
                if inner := getattr(value, "__dict__", None):  # such as a config
                    if type(part) not in _names:
                        _names[type(part)] = inspection.names_used(part)
                    found += _flat(inner[key] for key in _names[type(part)] if key in inner)
    return found


class Verdicts:
    """Equal layers are examined once."""

    #: A layer whose settings follow a schedule is examined this often, and then only its children are.
    _MOST_STATES = 8

    def __init__(self) -> None:
        self._known: dict[Hashable, Verdict | None] = {}
        self._states: dict[Hashable, int] = {}
        self._can_probe: dict[type, bool] = {}

    def of(
        self,
        site: Hashable,
        form: Hashable,
        call: Call,
        module: nn.Module,
        tensors: Sequence[Tensor],
        axes: int,
    ) -> Verdict | None:
        """`form` stands for the method and the arguments that are no tensors."""
        if type(module) is nn.Linear:
            return Verdict(has_dropout=False)
        if (state := _settings(module)) is None:
            return None
        size = max(12, math.prod(tensors[0].shape[:axes]).bit_length())  # a capacity may lie between two
        key = form, axes, size, *state, *[(t.dtype, t.shape[axes:]) for t in tensors]
        if key not in self._known:
            self._states[site] = self._states.get(site, 0) + 1
            if self._states[site] > self._MOST_STATES:
                return None
            self._known[key] = None
            if all(map(self._is_safe, module.modules())):
                with contextlib.suppress(Exception), probe.isolated():  # whatever it is, it runs as it is
                    self._known[key] = _examine(call, module, tensors, axes)
        return self._known[key]

    def _is_safe(self, module: nn.Module) -> bool:
        if type(module) not in self._can_probe:
            self._can_probe[type(module)] = inspection.can_probe(module)
        return self._can_probe[type(module)] and not any(map(nn.parameter.is_lazy, module.parameters(False)))
