"""One call of a module, within which activations may be in channels_last.

A function mode sees each use of a converted tensor. One that is not known to be blind to layout finds the
tensor restored, and so does whoever holds one when the call ends.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import modes
from hyperacc.compat.torch.modes import is_transformed
from hyperacc.outcomes import Outcome
from hyperacc.passes.model.channels_last import blind, strides
from hyperacc.passes.model.channels_last.converted import SEQUENCES, Converted, Mark

_PLAIN = (Tensor, nn.Parameter)


class Region(modes.OwnMode):
    def __init__(self, outcome: Outcome, idle: Collection[Hashable]) -> None:
        super().__init__()
        self.converted = Converted()
        #: The convolutions whose output could be converted, and those from which it reached another one.
        self.entries: set[Hashable] = set()
        self.paid: set[Hashable] = set()
        #: Code is running that would be given a converted tensor unseen.
        self.is_suspended = False
        self._outcome, self._idle = outcome, idle

    def suspend(self) -> None:
        self.is_suspended = True
        self.converted.restore_all()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not (self.converted.marks or function in blind.CONVOLUTIONS):
            return function(*args, **kwargs)
        if self.is_suspended:
            return function(*args, **kwargs)
        if modes.in_custom_function() or is_transformed():
            self.converted.restore_all()
            return function(*args, **kwargs)
        if function in blind.METADATA or blind.does_nothing(function, kwargs):
            return function(*args, **kwargs)
        marks = self.converted.among((*args, *kwargs.values()))
        if marks and self._is_blind(function, args, kwargs):
            return self._keep(function, args, kwargs, marks)
        for mark in marks:
            self.converted.restore(mark)
        result = function(*args, **kwargs)
        if function in blind.CONVOLUTIONS and len(args) > 1:
            self._enter(result, args[1])
        return result

    def _is_blind(self, function: Any, args: Any, kwargs: Any) -> bool:
        if not args or "out" in kwargs or _is_watched():
            return False
        first = self.converted.marks.get(id(args[0]))
        if function in blind.SPLITS:
            # In inference mode a part does not keep the whole alive.
            return first is not None and first.whole is None and not args[0].is_inference()
        if function in blind.IN_PLACE or kwargs.get("inplace"):
            if (
                first is None
                or first.whole
                or first.parts
                or not (function in blind.IN_PLACE or function in blind.COMPUTING)
            ):
                return False
        elif function not in blind.COMPUTING and not (
            function in blind.CONVOLUTIONS and first and args[0].is_floating_point()
        ):
            return False
        for value in kwargs.values():
            if isinstance(value, Tensor) and value.dim() > 1:
                return False
        # Beside any other layout, stock's result would not be contiguous either.
        operands = args[0] if isinstance(args[0], SEQUENCES) else args
        for t in operands:
            is_other = isinstance(t, Tensor) and id(t) not in self.converted.marks
            if is_other and not (type(t) in _PLAIN and t.dim() <= 4 and strides.is_stock(t)):
                return False
        return True

    def _keep(self, function: Any, args: Any, kwargs: Any, marks: list[Mark]) -> Any:
        origins = marks[0].origins
        for mark in marks:
            mark.was_used = True
            if mark.origins is not origins:
                origins |= mark.origins
        if function in blind.SPLITS:
            parts = function(*args, **kwargs)
            stock = torch.empty(args[0].shape, device="meta")
            self.converted.add_parts(marks[0], parts, function(stock, *args[1:], **kwargs))
            return parts
        if function in blind.CONVOLUTIONS:
            result = self._convolve(function, args, kwargs)
            self.paid |= origins
        else:
            result = function(*map(self._guarded, args), **kwargs)
        if id(result) not in self.converted.marks and not strides.is_stock(result):
            self.converted.add(result, origins)
        return result

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if id(value) in self.converted.marks else strides.guard_gradient(value)
        is_list_of_tensors = isinstance(value, SEQUENCES) and value and isinstance(value[0], Tensor)
        return [*map(self._guarded, value)] if is_list_of_tensors else value

    def _convolve(self, function: Any, args: Any, kwargs: Any) -> Tensor:
        self._outcome.calls += 1
        result = function(*args, **kwargs)
        if result.grad_fn is not None:
            result.grad_fn.register_hook(strides.stock_weight_gradient)
        return result

    def _enter(self, output: Any, weight: Tensor) -> None:
        """Convert the output of a chain's first convolution, which has run and saved as in stock."""
        is_real = type(output) is Tensor and not (output.is_meta or output.is_complex())
        is_image = is_real and output.dim() == 4 and strides.is_stock(output)
        if not is_image or output.is_contiguous(memory_format=torch.channels_last) or _is_watched():
            return
        entry = len(self.entries), weight.shape
        self.entries.add(entry)
        if entry not in self._idle:
            strides.rearrange(output, torch.channels_last)
            if output.requires_grad:
                output.register_hook(strides.stock_gradient)
            self.converted.add(output, frozenset([entry]))
            self._outcome.calls += 1


def _is_watched() -> bool:
    """Saved-tensor hooks and modes see strides, and checkpointing recomputes outside the region."""
    return modes.has_saved_tensor_hooks() or modes.has_observer()
