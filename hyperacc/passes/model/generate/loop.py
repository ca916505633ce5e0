"""transformers' loop for greedy search and sampling, without the work that it repeats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat import generation
from hyperacc.hardware.devices import Device
from hyperacc.passes.model.generate import cache, sampling
from hyperacc.passes.model.generate.cache import Rows
from hyperacc.passes.model.generate.decoder import Decoder, Step
from hyperacc.passes.model.generate.known import Call

#: An accelerator is asked only after so many tokens whether all rows have ended.
_TOKENS_PER_WAIT = 8


def _distinct_rows(call: Call) -> tuple[list[int], list[int]]:
    """The first row with each prompt, and for every row the place of its prompt among those."""
    parts = [
        x.expand_as(call.tokens).long() for x in (call.tokens, call.mask, call.positions) if x is not None
    ]
    firsts: dict[tuple[int, ...], int] = {}
    leaders = [firsts.setdefault(tuple(row), i) for i, row in enumerate(torch.cat(parts, 1).tolist())]
    places = {row: place for place, row in enumerate(firsts.values())}
    return [*places], [places[leader] for leader in leaders]


class Loop:
    def __init__(self, call: Call, decoder: Decoder, step: Step, device: Device) -> None:
        self._call, self._decoder, self._device = call, decoder, device
        self._skips_rows = step.couples_rows is None
        self._is_static = step.is_static
        self._tokens, self._batch = call.tokens, len(call.tokens)
        #: For each row that is still computed, its place in stock's batch.
        self._places = list(range(self._batch))
        self._computed = self._table(self._places)
        #: For a static step: the version of the rows that it was bound to, and what repeats it.
        self._recorded: tuple[int, Callable[[], Tensor]] | None = None
        self._recorded_step: Step | None = None
        #: Positions of the model's forward pass: stock's, and those that were computed.
        self.offered = self.computed = 0

    def _table(self, numbers: list[int]) -> Tensor:
        return self._device.send(torch.tensor(numbers, device="cpu"))

    def run(self) -> Tensor:
        logits = self._prefill()
        with cache.decoding(self._rows):
            return self._decode(logits)

    def _prefill(self) -> Tensor:
        call, everyone = self._call, list(range(self._batch))
        distinct, sources = _distinct_rows(call) if self._skips_rows else (everyone, everyone)
        taken, spread = self._table(distinct), self._table(sources)

        def of_distinct(x: Any) -> Any:
            return x.index_select(0, taken) if isinstance(x, Tensor) and len(x) > len(distinct) else x

        arguments = {name: of_distinct(value) for name, value in call.arguments.items()}
        outputs = generation.prefill(call.model, of_distinct(call.tokens), call.config, arguments)
        mask = torch.ones_like(call.tokens) if call.mask is None else call.mask
        self._rows = Rows(call.cache, spread, mask, call.positions, call.criteria.max_length, self._is_static)
        self.offered, self.computed = call.tokens.numel(), len(distinct) * call.tokens.shape[1]
        return outputs.logits[:, -1].index_select(0, spread)

    def _decode(self, logits: Tensor) -> Tensor:
        call = self._call
        is_running = self._tokens.new_ones(self._batch, dtype=torch.long)
        # Steps beyond stock's last are taken back, so they must have no effect but on the generator.
        may_overshoot = self._is_static and call.has_pure_criteria
        last_position = (
            getattr(call.model.config, "max_position_embeddings", None) or call.criteria.max_length
        )
        unchecked: list[tuple[Tensor, Tensor]] = []
        while True:
            self._tokens = torch.cat([self._tokens, self._next_tokens(logits, is_running)[:, None]], 1)
            is_running = is_running & ~call.criteria(self._tokens, None)
            if may_overshoot:
                unchecked.append((is_running, self._device.random_state()))
            is_near_end = self._tokens.shape[1] >= min(last_position, call.criteria.max_length)
            if not may_overshoot or is_near_end or len(unchecked) == _TOKENS_PER_WAIT:
                history = torch.stack([flags for flags, _ in unchecked] or [is_running]).tolist()
                if not any(history[-1]):
                    return self._without_overshoot(history, [state for _, state in unchecked])
                unchecked.clear()
                self._leave_out_ended(history[-1])
            logits = self._step()

    def _next_tokens(self, logits: Tensor, is_running: Tensor) -> Tensor:
        call, is_whole = self._call, len(self._computed) == self._batch
        scores = logits.to(torch.float32, copy=self._is_static)
        if not (is_whole or call.only_warps):
            whole = scores.new_zeros((self._batch, scores.shape[1])).index_copy_(0, self._computed, scores)
            scores = call.processors(self._tokens, whole).index_select(0, self._computed)
        elif call.processors:
            scores = call.processors(self._tokens, scores)
        if call.config.do_sample:
            chosen = sampling.sample(scores.softmax(-1), self._computed, self._batch)
        else:
            chosen = scores.argmax(-1)
        if not is_whole:
            chosen = chosen.new_zeros(self._batch).index_copy_(0, self._computed, chosen)
        return (
            chosen.where(is_running.bool(), generation.pad_token(call.config))
            if call.pads_ended_rows
            else chosen
        )

    def _without_overshoot(self, history: list[list[int]], random_states: list[Tensor]) -> Tensor:
        last = next(i for i, flags in enumerate(history) if not any(flags))
        if not (extra := len(history) - 1 - last):
            return self._tokens
        self._device.set_random_state(random_states[last])
        self.offered -= extra * self._batch
        return self._tokens[:, :-extra].contiguous()

    def _leave_out_ended(self, is_running: list[int]) -> None:
        """A graph for several rows needs two. A CUDA graph is only recorded again for half as many."""
        count, before = max(2, sum(is_running)), len(self._computed)
        is_worth_it = 2 * count <= before if self._is_static else count < before
        if not (is_worth_it and self._skips_rows and self._call.pads_ended_rows):
            return
        rows = self._places
        # The last rows that still run move into the places of those that have ended.
        spare = [place for place in range(count, before) if is_running[rows[place]]]
        places = [spare.pop() if spare and not is_running[rows[place]] else place for place in range(count)]
        self._rows.keep(places)
        self._places = [rows[place] for place in places]
        self._computed = self._table(self._places)

    def _step(self) -> Tensor:
        call, rows = self._call, self._rows
        inputs = rows.advance(self._tokens[:, -1:].index_select(0, self._computed))
        self.offered, self.computed = self.offered + self._batch, self.computed + len(self._computed)
        replay = self._recorded[1] if self._recorded and self._recorded[0] == rows.version else None
        if replay and call.has_pure_criteria:  # nothing has run since that could have changed the model
            return replay()
        if (bound := self._decoder.find(call, inputs)) is None:
            self._recorded = None
            return self._decoder.run_eagerly(call, inputs)
        if not self._is_static:
            return bound()
        if replay is None or bound.step is not self._recorded_step:
            self._recorded_step, replay = bound.step, self._decoder.repeating(bound)
            self._recorded = rows.version, replay
        return replay()
