"""One call of a module, within which activations may be in channels_last.

The call has passed its audit, so a function mode sees each use of a converted tensor. A use that is not known
to be layout-agnostic finds the tensor restored, and so does whoever holds one when the call ends.
"""

import contextlib
from collections.abc import Collection, Container, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import modes
from hyperacc.forward_context import updated
from hyperacc.ops.layers.conv.layout_hints import hints
from hyperacc.outcomes import Outcome
from hyperacc.passes.model.channels_last import layouts
from hyperacc.passes.model.channels_last.functions import (
    CONVOLUTIONS,
    IN_PLACE,
    METADATA,
    OUT_OF_PLACE,
    PLAIN,
    SPLITS,
    Function,
    Kwargs,
    is_global_mean,
    is_inactive_dropout,
    tensors_among,
    writes_to_no_float,
)
from hyperacc.passes.model.channels_last.layouts import SEQUENCES, LayoutTracker, Record


class Fuser:
    """Answers some of a region's calls, perhaps with tensors whose values it defers. This one does not."""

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
        #: Those from which the layout reached another convolution, or a fused kernel.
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
        if not (converted or fuser.deferred or function in CONVOLUTIONS or function in fuser.functions):
            return function(*args, **kwargs)
        if modes.in_custom_function():
            self.restore_all()
            return function(*args, **kwargs)
        if function in METADATA or is_inactive_dropout(function, kwargs):
            return function(*args, **kwargs)
        if function is Tensor.contiguous and len(args) == 1 and not kwargs and self._is_whole(args[0]):
            return args[0]  # stock's tensor is contiguous
        tensors = tensors_among((*args, *kwargs.values()))
        records = self.tracker.among(tensors)
        may_fuse = function in fuser.functions and not _are_strides_visible()
        if may_fuse and (result := fuser.answer(function, args, kwargs, converted)) is not None:
            self.has_fused = True
            self.useful_starts.update(*(record.origins for record in records))
            return self._track(result, records) if records else result
        stays = bool(records) and self._is_layout_agnostic(function, args, kwargs)
        if fuser.deferred:
            if (stays or not records) and writes_to_no_float(function, args, kwargs):
                fuser.fill(tensors)
            else:
                fuser.fill_all()
        if stays:
            return self._call_in_layout(function, args, kwargs, records)
        for record in records:
            self.tracker.restore(record)
        if function in CONVOLUTIONS and len(args) > 1 and isinstance(args[1], Tensor):
            return self._start_chain(function, args, kwargs, tensors)
        return function(*args, **kwargs)

    def _is_whole(self, tensor: Tensor) -> bool:
        record = self.tracker.records.get(id(tensor))
        return record is not None and record.whole is None and not _are_strides_visible()

    def _is_layout_agnostic(self, function: Function, args: Any, kwargs: Kwargs) -> bool:
        if not args or "out" in kwargs or _are_strides_visible():
            return False
        first = self.tracker.records.get(id(args[0]))
        if function in SPLITS:
            # In inference mode a part does not keep the whole alive.
            return first is not None and first.whole is None and not args[0].is_inference()
        if function in IN_PLACE or kwargs.get("inplace"):
            has_no_alias = first is not None and not first.whole and not first.parts
            is_known = has_no_alias and (function in IN_PLACE or function in OUT_OF_PLACE)
        elif function in CONVOLUTIONS:
            is_known = first is not None and args[0].is_floating_point()
        else:
            is_known = function in OUT_OF_PLACE
        if not is_known:
            return False
        for value in kwargs.values():
            if isinstance(value, Tensor) and value.dim() > 1:
                return False
        # Beside any other layout, stock's result would not be contiguous either.
        operands = args[0] if isinstance(args[0], SEQUENCES) else args
        for t in operands:
            is_other = isinstance(t, Tensor) and id(t) not in self.tracker.records
            if is_other and not (type(t) in PLAIN and t.dim() <= 4 and layouts.has_stock_strides(t)):
                return False
        return True

    def _call_in_layout(self, function: Function, args: Any, kwargs: Kwargs, records: list[Record]) -> Any:
        if function in SPLITS:
            parts = function(*args, **kwargs)
            stock = torch.empty(args[0].shape, device="meta")
            records[0].readers.append(parts[0].grad_fn)
            self.tracker.add_parts(records[0], parts, function(stock, *args[1:], **kwargs))
            return parts
        if function in CONVOLUTIONS:
            result = self._convolve(function, args, kwargs)
            self.useful_starts.update(*(record.origins for record in records))
        elif is_global_mean(function, args, kwargs) and args[0].requires_grad and args[0].dim() == 4:
            result = layouts.GlobalMean.apply(args[0], lambda x: function(x, *args[1:], **kwargs))
        else:
            result = function(*map(self._shield_gradient, args), **kwargs)
        return self._track(result, records)

    def _track(self, result: Tensor, records: list[Record]) -> Tensor:
        """For the result of a function that has read these tensors in channels_last."""
        origins, node = records[0].origins, result.grad_fn
        for record in records:
            record.readers.append(node)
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
        is_plain = all(type(t) in PLAIN and t.dtype is torch.float32 for t in tensors)
        hints.wants_channels_last = converts and is_plain and args[0].dim() == 4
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
