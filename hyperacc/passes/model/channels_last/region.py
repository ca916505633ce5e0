"""One call of a module, within which activations may be in channels_last.

The call has passed its audit, so a function mode sees each use of a converted tensor. A use that is not known
to be layout-agnostic finds the tensor restored, and so does whoever holds one when the call ends.
"""

import contextlib
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperacc.compat.torch import modes
from hyperacc.forward_context import updated
from hyperacc.ops.layers.conv.layout_hints import hints
from hyperacc.outcomes import Outcome
from hyperacc.passes.model.channels_last import layouts
from hyperacc.passes.model.channels_last.known import CONSTANTS
from hyperacc.passes.model.channels_last.layouts import SEQUENCES, LayoutTracker, Record
from hyperacc.runtime import nested

Function = Callable[..., Any]
Kwargs = dict[str, Any]
_PLAIN = (Tensor, nn.Parameter)


def _functions(owners: tuple[object, ...], names: str) -> frozenset[Function]:
    pairs = ((owner, name) for owner in owners for name in names.split())
    return frozenset(getattr(owner, name) for owner, name in pairs if hasattr(owner, name))


# The layout-agnostic functions. Each gives the same values in either layout and draws no random numbers.
_CONVOLUTIONS = _functions((torch,), "conv2d conv_transpose2d")

#: They read neither values nor strides. Our other features call them too, on each block's arguments.
_METADATA = _functions(
    (Tensor,),
    "dim size numel nelement ndimension element_size is_floating_point is_complex is_inference __len__ "
    "new_empty new_zeros new_ones",
)
_PROPERTIES = "shape ndim dtype itemsize nbytes device requires_grad layout is_cpu is_cuda is_meta is_nested"
_METADATA |= {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}

_ACTIVATIONS = "relu relu6 leaky_relu elu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh clamp"
_ARITHMETIC = "add sub mul div"
_POOLS = "max_pool2d avg_pool2d adaptive_avg_pool2d mean"

#: They return a new tensor and no alias, or with `inplace=True` their first argument.
_OUT_OF_PLACE = _functions(
    (torch, F, Tensor), f"{_ACTIVATIONS} {_ARITHMETIC} {_POOLS} batch_norm interpolate cat"
)

#: They write to their first argument.
_IN_PLACE = _functions(
    (torch, F, Tensor), " ".join(f"{name}_" for name in f"{_ACTIVATIONS} {_ARITHMETIC}".split())
)

#: They return parts of their first argument.
_SPLITS = _functions((torch, Tensor), "chunk split")

_DROPOUTS = _functions((F,), "dropout dropout2d")


def _is_inactive_dropout(function: Function, kwargs: Kwargs) -> bool:
    """Such a dropout returns its input."""
    return function in _DROPOUTS and not (kwargs.get("training", True) and kwargs.get("p", 0.5))


def _writes_to_no_float(function: Function, args: Any, kwargs: Kwargs) -> bool:
    """Apart from BatchNorm's running statistics."""
    if "out" in kwargs or kwargs.get("inplace"):
        return False
    is_count = function is Tensor.add_ and args[0].dtype is torch.int64 and not args[0].dim()
    return is_count or function in _CONVOLUTIONS or function in _OUT_OF_PLACE


def _tensors_among(values: tuple[Any, ...]) -> list[Tensor]:
    """`nested.tensors`, but quick for an operator's usual arguments."""
    found = []
    for value in values:
        if (cls := type(value)) in _PLAIN:
            found.append(value)
        elif cls not in CONSTANTS and not (cls is tuple and CONSTANTS.issuperset(map(type, value))):
            found += nested.tensors(value)
    return found


def _is_global_mean(function: Function, args: Any, kwargs: Kwargs) -> bool:
    if function is F.adaptive_avg_pool2d:
        return args[1] in (1, (1, 1), [1, 1])
    axes = args[1] if len(args) > 1 else kwargs.get("dim")
    is_mean = function in (torch.mean, Tensor.mean) and kwargs.keys() <= {"dim", "keepdim"}
    return is_mean and isinstance(axes, SEQUENCES) and sorted(axes) in ([2, 3], [-2, -1])


class Fuser:
    """Answers some of a region's calls, perhaps with tensors whose values it defers. This one answers none."""

    functions: frozenset[Function] = frozenset()
    #: The ids of the tensors that have no values yet.
    deferred: Collection[int] = ()

    def answer(
        self, function: Function, args: Any, kwargs: Kwargs, converted: Container[int]
    ) -> Tensor | None:
        """The result of one of its `functions`, or None. `converted` has the ids of the converted tensors."""
        return None

    def fill(self, tensors: Iterable[Tensor]) -> None:
        """Write the values of those that are deferred."""

    def fill_all(self) -> None:
        """Called before anything may write to what the deferred values are computed from."""


class ChannelsLastMode(modes.OwnMode):
    def __init__(self, outcome: Outcome, useless_starts: Collection[Hashable], fuser: Fuser) -> None:
        super().__init__()
        self._fuser = fuser
        self.tracker = LayoutTracker()
        #: The convolutions whose output could be converted, each by its position and its weight's shape.
        self.chain_starts: set[Hashable] = set()
        #: Those from which the layout reached another convolution.
        self.useful_starts: set[Hashable] = set()
        self.has_fused = False
        self._outcome, self._useless_starts = outcome, useless_starts

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For a captured graph, which would take a converted tensor's strides for stock's."""
        self.__exit__(None, None, None)
        try:
            self.restore_all()
            with updated(stock_layout=None):
                yield
        finally:
            self.__enter__()

    def restore_all(self) -> None:
        self._fuser.fill_all()
        self.tracker.restore_all()

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, fuser, converted = kwargs or {}, self._fuser, self.tracker.records
        if not (converted or fuser.deferred or function in _CONVOLUTIONS or function in fuser.functions):
            return function(*args, **kwargs)
        if modes.in_custom_function():
            self.restore_all()
            return function(*args, **kwargs)
        if function in _METADATA or _is_inactive_dropout(function, kwargs):
            return function(*args, **kwargs)
        if function is Tensor.contiguous and len(args) == 1 and not kwargs:
            if (record := converted.get(id(args[0]))) and not record.whole and not _are_strides_visible():
                return args[0]  # stock's tensor is contiguous
        tensors = _tensors_among((*args, *kwargs.values()))
        records = self.tracker.among(tensors)
        if function in fuser.functions and not _are_strides_visible():
            if (result := fuser.answer(function, args, kwargs, converted)) is not None:
                self.has_fused = True
                return self._track(result, records) if records else result
        stays = bool(records) and self._is_layout_agnostic(function, args, kwargs)
        if fuser.deferred:
            if (stays or not records) and _writes_to_no_float(function, args, kwargs):
                fuser.fill(tensors)
            else:
                fuser.fill_all()
        if stays:
            return self._call_in_layout(function, args, kwargs, records)
        for record in records:
            self.tracker.restore(record)
        if function in _CONVOLUTIONS and len(args) > 1 and isinstance(args[1], Tensor):
            return self._start_chain(function, args, kwargs, tensors)
        return function(*args, **kwargs)

    def _is_layout_agnostic(self, function: Function, args: Any, kwargs: Kwargs) -> bool:
        if not args or "out" in kwargs or _are_strides_visible():
            return False
        first = self.tracker.records.get(id(args[0]))
        if function in _CONVOLUTIONS and first is not None and not kwargs and len(args) > 1:
            return args[0].is_floating_point() and self._are_in_known_layouts(args[1:3])
        if function in _SPLITS:
            # In inference mode a part does not keep the whole alive.
            return first is not None and first.whole is None and not args[0].is_inference()
        if function in _IN_PLACE or kwargs.get("inplace"):
            has_no_alias = first is not None and not first.whole and not first.parts
            is_known = has_no_alias and (function in _IN_PLACE or function in _OUT_OF_PLACE)
        elif function in _CONVOLUTIONS:
            is_known = first is not None and args[0].is_floating_point()
        else:
            is_known = function in _OUT_OF_PLACE
        if not is_known:
            return False
        for value in kwargs.values():
            if isinstance(value, Tensor) and value.dim() > 1:
                return False
        return self._are_in_known_layouts(args[0] if isinstance(args[0], SEQUENCES) else args)

    def _are_in_known_layouts(self, operands: Iterable[Any]) -> bool:
        """Beside any other layout, stock's result would not be contiguous either."""
        for t in operands:
            is_other = isinstance(t, Tensor) and id(t) not in self.tracker.records
            if is_other and not (type(t) in _PLAIN and t.dim() <= 4 and layouts.has_stock_strides(t)):
                return False
        return True

    def _call_in_layout(self, function: Function, args: Any, kwargs: Kwargs, records: list[Record]) -> Any:
        if function in _SPLITS:
            parts = function(*args, **kwargs)
            stock = torch.empty(args[0].shape, device="meta")
            records[0].was_used = True
            self.tracker.add_parts(records[0], parts, function(stock, *args[1:], **kwargs))
            return parts
        if function in _CONVOLUTIONS:
            result = self._convolve(function, args, kwargs)
            self.useful_starts.update(*(record.origins for record in records))
        elif _is_global_mean(function, args, kwargs) and args[0].requires_grad and args[0].dim() == 4:
            result = layouts.GlobalMean.apply(args[0], lambda x: function(x, *args[1:], **kwargs))
        else:
            result = function(*map(self._shield_gradient, args), **kwargs)
        return self._track(result, records)

    def _track(self, result: Tensor, records: list[Record]) -> Tensor:
        """For the result of a function that has read these tensors in channels_last."""
        origins = records[0].origins
        for record in records:
            record.was_used = True
            if record.origins is not origins:
                origins |= record.origins
        if id(result) not in self.tracker.records and not layouts.has_stock_strides(result):
            self.tracker.add(result, origins)
        return result

    def _shield_gradient(self, value: object) -> object:
        """Keep a channels_last gradient from reaching an operand that is in stock's layout."""
        if isinstance(value, Tensor):
            return value if id(value) in self.tracker.records else layouts.with_contiguous_gradient(value)
        if isinstance(value, SEQUENCES) and value and isinstance(value[0], Tensor):
            return [*map(self._shield_gradient, value)]
        return value

    def _convolve(self, function: Function, args: Any, kwargs: Kwargs) -> Tensor:
        self._outcome.calls += 1
        result = function(*args, **kwargs)
        if result.grad_fn is not None:
            layouts.keep_weight_gradient_contiguous(result.grad_fn)
        return result

    def _start_chain(self, function: Function, args: Any, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
        """A chain's first convolution reads and saves what it does in stock. Only its output is converted."""
        start = len(self.chain_starts), args[1].shape
        converts = start not in self._useless_starts and not _are_strides_visible()
        hints.wants_channels_last = (
            converts and all(type(t) in _PLAIN for t in tensors) and args[0].dim() == 4
        )
        try:
            was_asked, output = hints.wants_channels_last, function(*args, **kwargs)
            is_converted = was_asked and not hints.wants_channels_last
        finally:
            hints.wants_channels_last = False
        if not (is_converted or _can_convert(output)):
            return output
        self.chain_starts.add(start)
        if converts:
            if not is_converted:
                layouts.set_layout(output, torch.channels_last)
            self.tracker.add(output, frozenset([start])).starts_chain = True
            self._outcome.calls += 1
        return output


def _can_convert(output: Any) -> bool:
    is_real = type(output) is Tensor and not (output.is_meta or output.is_complex())
    is_image = is_real and output.dim() == 4 and layouts.has_stock_strides(output)
    return (
        is_image
        and not output.is_contiguous(memory_format=torch.channels_last)
        and not _are_strides_visible()
    )


def _are_strides_visible() -> bool:
    """Saved-tensor hooks and modes see strides, and checkpointing recomputes outside the region."""
    return modes.has_saved_tensor_hooks() or modes.foreign_modes() > 0
