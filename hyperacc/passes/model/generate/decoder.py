"""A model's decoding step as one captured graph, which has been compared with the model's own step."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import GraphModule

from hyperacc.compat import generation
from hyperacc.compat.torch import compiler, module_calls
from hyperacc.errors import summary
from hyperacc.guard import probe
from hyperacc.hardware.devices import Device
from hyperacc.passes.model.capture import Run
from hyperacc.passes.model.capture.graph import name_of, returned, value_of
from hyperacc.passes.model.capture.method import changes_state
from hyperacc.passes.model.generate import cache, independence, kernels, known
from hyperacc.passes.model.generate.cache import Inputs, Rows
from hyperacc.passes.model.generate.known import Call, Unknown
from hyperacc.passes.model.packing.terms import operator_at
from hyperacc.passes.model.surroundings import Surroundings
from hyperacc.runtime import interception

#: The rows and the prompt's length of the trial. A size of one would be fixed in the graph.
_TRIAL_ROWS, _TRIAL_LENGTH = 3, 6
#: A model may be traced so often: for training and evaluation, for one row, with and without an adapter.
_MOST_GRAPHS = 8
#: A whole model rounds more often than the one operator that a tolerance is for.
_ROUNDINGS = 4


class Disagrees(Unknown):
    pass


@dataclass(eq=False)
class Step:
    run: Run
    #: Why every row must be computed, or None if rows are independent.
    couples_rows: str | None
    is_random: bool
    #: It runs on whole buffers, whose shapes and addresses stay the same from token to token.
    is_static: bool
    #: It can be recorded as a CUDA graph.
    is_recordable: bool
    has_kernels: bool
    #: The dtypes that it computes in.
    dtypes: set[torch.dtype]
    is_verified: bool = False


@dataclass(slots=True)
class Bound:
    step: Step
    #: The graph's inputs, weights included.
    inputs: Sequence[Any]

    def __call__(self) -> Tensor:
        return self.step.run(*self.inputs)[0]


class _Found(Exception):
    """Dynamo's guards have chosen a graph. It leaves Dynamo's call before the graph has run."""

    def __init__(self, bound: Bound | None) -> None:
        self.bound = bound


def logits_of(model: Any, inputs: Inputs, make_cache: Any, sliding: Any, keywords: dict[str, Any]) -> Tensor:
    """What transformers' loop asks of the model for one token."""
    for x in inputs[1:3]:
        if x is not None and x.shape[0] != inputs.tokens.shape[0]:  # Dynamo learns that this is one size
            raise ValueError("the inputs of a decoding step differ in their rows")
    positions = {} if inputs.positions is None else {"position_ids": inputs.positions}
    own_cache = make_cache(inputs.mask, inputs.column, sliding)
    outputs = model(
        input_ids=inputs.tokens, attention_mask=inputs.mask, cache=own_cache, **positions, **keywords
    )
    return outputs.logits[:, -1]


def _entry(*args: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        raise _Found(None)
    return logits_of(*args)


@contextlib.contextmanager
def _draws_taken_back(call: Call, step: Step) -> Iterator[None]:
    surroundings = Surroundings([call.tokens])
    states = surroundings.random_states()
    try:
        yield
    finally:
        if step.is_random:
            surroundings.set_random_states(states)


class Decoder:
    """For one model, to which it does not refer."""

    def __init__(self, device: Device, note: Callable[[str], None]) -> None:
        entry = interception.own_code(_entry, "decoding step")
        self._tracing = torch.compile(entry, backend=self._backend, fullgraph=True, dynamic=False)
        self._known: Any = compiler.without_tracing(entry)
        self._device, self._note, self._traces = device, note, 0
        #: Once it is set, nothing more is traced.
        self._obstacle: str | None = None

    def find(self, call: Call, inputs: Inputs) -> Bound | None:
        """The graph whose guards hold for this step, if one has been verified."""
        bound = self._through(self._known, call, inputs)
        return bound if bound and bound.step.is_verified else None

    def repeating(self, bound: Bound) -> Callable[[], Tensor]:
        """For a static step: a function that runs it again on the same inputs, as a CUDA graph if it can."""
        if bound.step.is_recordable:
            try:
                return self._device.recorded(bound)
            except Exception as error:
                bound.step.is_recordable = False
                self._note(f"a step is no CUDA graph, because recording it raised {summary(error)}")
        return bound

    def run_eagerly(self, call: Call, inputs: Inputs) -> Tensor:
        return logits_of(call.model, inputs, cache.step_cache(), call.sliding, call.keywords)

    def _through(self, entry: Any, call: Call, inputs: Inputs) -> Bound | None:
        try:
            with generation.without_hooks(call.idle_hooks):
                module_calls.unpatched(
                    entry, call.model, inputs, cache.step_cache(), call.sliding, call.keywords
                )
        except _Found as found:
            return found.bound
        return None

    def prepare(self, call: Call) -> Step:
        """The step for the model as it is now. Raises `Unknown` if there is none."""
        tokens = call.tokens.new_zeros((_TRIAL_ROWS if len(call.tokens) > 1 else 1, 1))
        mask = tokens.new_ones((len(tokens), _TRIAL_LENGTH + 1), dtype=torch.bool)
        inputs = Inputs(
            tokens, None if call.positions is None else tokens.clone(), mask, tokens.new_zeros(())
        )
        if bound := self.find(call, inputs):
            return bound.step
        if self._obstacle:
            raise Unknown(self._obstacle)
        try:
            step = self._trace(call, inputs)
            self._verify(call, step, len(tokens))
        except Unknown as reason:
            self._obstacle = str(reason)
            raise
        step.is_verified = True
        return step

    def _trace(self, call: Call, inputs: Inputs) -> Step:
        self._traces += 1
        if self._traces > _MOST_GRAPHS:
            raise Unknown("the model keeps changing")
        for x in inputs[:3]:
            if x is not None and len(x) > 1:
                compiler.mark_dynamic(x, 0)
        compiler.mark_dynamic(inputs.mask, 1)
        try:
            with compiler.while_tracing, compiler.with_symbolic_sizes:
                bound = self._through(self._tracing, call, inputs)
        except Exception as error:
            raise Unknown(self._obstacle or f"a step is not one graph ({compiler.failure(error)})") from None
        if bound is None:
            raise Unknown(self._obstacle or "torch captured no graph")
        return bound.step

    def _give_up(self, reason: str) -> NoReturn:
        self._obstacle = reason
        raise compiler.skip_frame_error()(reason)

    def _backend(self, traced: GraphModule, _: Sequence[Any]) -> Run:
        graph = traced.graph
        if foreign := known.foreign_code(compiler.traced_code()):
            self._give_up(f"the model runs {foreign}, which is not a library's")
        if changes_state() or len(returned(graph)) != 1 or _writes_to_input(graph):
            self._give_up("a step changes the model's state")
        is_random = independence.draws_random_numbers(graph)
        mixing = independence.mixes_rows(graph, value_of(returned(graph)[0]).shape[0])
        coupling = "the model draws random numbers" if is_random else mixing and f"{mixing} may mix rows"
        dtypes = {x.dtype for x in map(value_of, graph.nodes) if isinstance(x, Tensor)}
        # A dropout mask on the whole buffers would take other random numbers.
        is_static = self._device.has_graphs and not is_random
        is_recordable = is_static and all(map(_stays_on_device, graph.nodes))
        has_kernels = kernels.rewrite(graph)
        compiler.generate_code(traced)
        step = Step(traced.forward, coupling, is_random, is_static, is_recordable, has_kernels, dtypes)

        def found(*inputs: Any) -> NoReturn:
            raise _Found(Bound(step, inputs))

        return found

    def _verify(self, call: Call, step: Step, count: int) -> None:
        """Decodes a token behind a short, padded prompt, in stock's way and in ours."""
        try:
            with _draws_taken_back(call, step):
                expected, actual = self._trial(call, step, count)
        except Exception as error:
            raise Unknown(f"its trial failed ({summary(error)})") from None
        allowed = probe.tolerance(*(expected.new_empty(0, dtype=dtype) for dtype in step.dtypes))
        if difference := probe.disagreement([expected], [actual], _ROUNDINGS * allowed):
            raise Disagrees(f"its decoding step differs from stock's: {difference}")

    def _trial(self, call: Call, step: Step, count: int) -> tuple[Tensor, Tensor]:
        columns = torch.arange(_TRIAL_LENGTH + 1, device=call.tokens.device)
        rows = columns[:count]
        tokens = call.tokens[:, -columns.numel() :].flatten()
        tokens = tokens[(columns + rows[:, None] * len(columns)) % len(tokens)]
        mask = (columns > rows[:, None]).long()
        positions = None if call.positions is None else (mask.cumsum(1) - 1).clamp(min=0)

        def stock(first: int, end: int, own_cache: Any) -> Tensor:
            given = {} if positions is None else {"position_ids": positions[:, first:end]}
            given |= {"input_ids": tokens[:, first:end], "attention_mask": mask[:, :end], "cache": own_cache}
            with probe.running():
                return call.model(**given, **call.keywords).logits[:, -1]

        stocks_cache = copy.deepcopy(call.cache)
        stock(0, _TRIAL_LENGTH, stocks_cache)
        prompt = mask[:, :-1], None if positions is None else positions[:, :-1]
        own = Rows(copy.deepcopy(stocks_cache), rows, *prompt, len(columns), step.is_static)
        bound = self._through(self._known, call, own.advance(tokens[:, -1:]))
        if bound is None or bound.step is not step:
            raise Unknown("its graph fits only one size")
        with cache.decoding(own), _draws_taken_back(call, step):
            actual = self.repeating(bound)()
        return stock(_TRIAL_LENGTH, _TRIAL_LENGTH + 1, stocks_cache), actual


def _stays_on_device(node: torch.fx.Node) -> bool:
    """True if the node is known not to wait or to copy from the host. Either would spoil a recording."""
    value, found = value_of(node), operator_at(node)
    if isinstance(value, Tensor) and value.is_cpu:
        return False
    if found is None:
        return node.target is cache.extended or compiler.launches_nothing(node)
    if found.name == "getitem":
        indices = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        tensors = [value_of(x) for x in indices if isinstance(x, torch.fx.Node)]
        has_mask = any(isinstance(x, Tensor) and x.dtype is torch.bool for x in tensors)
        return not (has_mask or any(isinstance(x, list) for x in indices))
    return found.name not in ("tensor", "grouped_mm", "histc", "one_hot", "repeat_interleave")


def _writes_to_input(graph: torch.fx.Graph) -> bool:
    """Or to a view of one."""

    def storages(nodes: Iterable[Any]) -> set[object]:
        values = (value_of(node) for node in nodes if isinstance(node, torch.fx.Node))
        return {x.untyped_storage() for x in values if isinstance(x, Tensor)}

    def writes(node: torch.fx.Node) -> bool:
        found = operator_at(node)
        return found.is_in_place if found else name_of(node) == "setitem" or name_of(node).endswith("_")

    written = storages(node.args[0] for node in graph.nodes if node.args and writes(node))
    return not written.isdisjoint(storages(node for node in graph.nodes if node.op == "placeholder"))
