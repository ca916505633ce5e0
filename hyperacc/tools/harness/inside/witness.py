"""Collects what the job puts out, for `verify`: the figures that it logs and the tensors that it saves.

This module loads before torch, so it imports torch only in functions that the job's own calls reach.
"""

import contextlib
import dataclasses
import numbers
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hyperacc.tools.harness.protocol import FIGURES, Channel, Figure, Save

#: A longer list or array is data, such as a histogram, and not a set of figures.
_MOST_VALUES = 64
#: A checkpoint may refer to itself, so the walk has to end somewhere.
_DEPTH = 12


def _numbers(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each number within the value. Tensors stay tensors, because reading one would wait for its device."""
    import torch

    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(f"{name}/{key}" if name else str(key), item)
    elif isinstance(value, torch.Tensor):
        if value.numel() == 1 and not (value.is_complex() or value.is_meta):
            yield name, value.detach().clone()
        elif 1 < value.numel() <= _MOST_VALUES:
            yield from _numbers(name, value.detach().flatten().unbind())
    elif isinstance(value, numbers.Real):
        yield name, value
    elif isinstance(value, list | tuple) and len(value) <= _MOST_VALUES:
        for index, item in enumerate(value):
            yield from _numbers(f"{name}[{index}]", item)
    elif (
        (numpy := sys.modules.get("numpy"))
        and isinstance(value, numpy.ndarray)
        and value.size <= _MOST_VALUES
    ):
        yield from _numbers(name, value.tolist())


def named_tensors(value: Any, name: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The tensors within what is being saved, each under its keys joined by dots."""
    import torch

    if isinstance(value, torch.Tensor):
        yield name or "tensor", value
        return
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if depth and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from named_tensors(item, f"{name}.{key}" if name else str(key), depth - 1)


def _describe(tensors: Mapping[str, Any]) -> dict[str, tuple[str, list[float]]]:
    from hyperacc.tools.harness.inside import sketches

    def sketch(tensor: Any) -> list[float]:
        try:
            return sketches.sketch(tensor)
        except (RuntimeError, TypeError):  # a packed dtype, or a subclass with few operators
            return []

    readable = {name: tensor for name, tensor in tensors.items() if sketches.has_values(tensor)}
    return {name: (f"{t.dtype} of shape {list(t.shape)}", sketch(t)) for name, t in readable.items()}


class Witness:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._steps = 0
        self._figures: list[Figure] = []
        self._saves: list[Save] = []
        #: Saves whose tensors are a background write's copy, which is read only after the next step.
        self._copies: list[tuple[Save, Mapping[str, Any]]] = []

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.channel.resumed += time.perf_counter() - started

    def _stands_back(self) -> bool:
        """What another thread puts out belongs to no particular step."""
        from hyperacc.forward_context import context

        return context.in_probe or threading.current_thread() is not threading.main_thread()

    def logged(self, source: str, values: object, kind: str = FIGURES, in_step: bool = False) -> None:
        import torch

        note: Callable[..., None] = self._note_figures
        if torch.compiler.is_compiling():
            note = torch.compiler.disable(note)
        note(source, values, kind, in_step)

    def _note_figures(self, source: str, values: object, kind: str, in_step: bool) -> None:
        if not self._stands_back():
            with self.untimed():
                found = _numbers("", values)
                self._figures += [Figure(self._steps + 1, in_step, kind, source, *each) for each in found]

    def saved(self, file: str, tensors: Mapping[str, Any], is_copy: bool = False) -> None:
        if not tensors or self._stands_back():
            return
        self._saves.append(save := Save(self._steps + 1, file, {}))
        if is_copy:
            self._copies.append((save, tensors))
        else:
            with self.untimed():
                save.tensors.update(_describe(tensors))

    def _read_copies(self) -> None:
        """By now the weights have moved, so a copy that still shares their memory shows as a difference."""
        while self._copies:
            save, tensors = self._copies.pop()
            with self.untimed():
                save.tensors.update(_describe(tensors))

    def step_ended(self) -> None:
        self._steps += 1
        self._read_copies()

    def take(self) -> tuple[list[Figure], list[Save]]:
        """All since the last call."""
        self._read_copies()
        figures, saves, self._figures, self._saves = self._figures, self._saves, [], []
        return [figure._replace(value=float(figure.value)) for figure in figures], saves
