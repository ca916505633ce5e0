"""Peak memory: of a step's tensors, of the process, and of a head that is too large to run here."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import hyperacc
from hyperacc.compat.torch.modes import OwnDispatchMode
from hyperacc.compat.torch.profiler import raw_events
from hyperacc.hardware import devices
from hyperacc.runtime.weak import WeakIdDict
from hyperacc.tools.bench.contender import in_new_process
from hyperacc.tools.bench.workloads import LARGE_VOCABULARY, WORKLOADS, Workload

Rows = Iterator[dict[str, Any]]

_MEASURED = "measured"
_CONTENDERS: dict[str, dict[str, bool]] = {"stock": {"all": False}, "default set": {}}


def peak(device: str, work: Callable[[], object], prepare: Callable[[], object] = lambda: None) -> int:
    """The most bytes that are held during `work`, of those that it and `prepare` allocate."""
    adapter = devices.adapter(device)
    if not adapter.is_host:
        before = adapter.runtime.memory_allocated()
        prepare()
        adapter.runtime.reset_peak_memory_stats()
        work()
        return adapter.peak_bytes() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        prepare()
        with torch.profiler.record_function(_MEASURED):
            work()
    events = sorted(raw_events(profile), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == _MEASURED)
    changes = [event for event in events if event.name() == "[memory]"]
    totals = zip(changes, itertools.accumulate(event.nbytes() for event in changes), strict=True)
    return max((total for event, total in totals if event.start_ns() >= start), default=0)


def _train(workload: Workload, device: str, options: dict[str, Any]) -> Iterator[None]:
    """Pauses once the model and the batch exist, and then after each step."""
    options = options | {"log_level": "WARNING"}
    model, batch = workload.model().to(device), [tensor.to(device) for tensor in workload.batch()]
    yield
    model = hyperacc.optimize(model, **options)
    optimizer = hyperacc.optimize(torch.optim.AdamW(model.parameters()), **options)
    while True:
        loss = workload.loss(model, *batch)
        optimizer.zero_grad()  # after forward, as Lightning does
        loss.backward()
        optimizer.step()
        yield


def _rows(case: str, measure: Callable[[dict[str, Any]], int]) -> Rows:
    peaks = {}
    for name, options in _CONTENDERS.items():
        try:
            peaks[name] = measure(options)
        finally:
            hyperacc.undo()
    for name, size in peaks.items():
        yield {"case": case, "contender": name, "peak_bytes": size, "against_stock": size / peaks["stock"]}


def llama_step(device: str) -> Rows:
    """The tensors of the third step, with weights and optimizer state."""

    def third_step(options: dict[str, Any]) -> int:
        steps = _train(WORKLOADS["llama"], device, options)
        return peak(device, lambda: next(steps), lambda: list(itertools.islice(steps, 3)))

    return _rows("llama", third_step)


def _rise(device: str, options: dict[str, Any]) -> int:
    adapter, steps = devices.adapter(device), _train(LARGE_VOCABULARY, device, options)
    next(steps)
    before = adapter.peak_bytes()
    list(itertools.islice(steps, 3))
    return adapter.peak_bytes() - before


def large_vocabulary(device: str) -> Rows:
    """How far three steps raise the peak of a new process: on CPU, that of its resident set."""
    return _rows("large_vocabulary", lambda options: in_new_process(_rise, device, options))


class _MetaMemory(OwnDispatchMode):
    """Counts the bytes that the results of operators would hold."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: WeakIdDict[torch.UntypedStorage, int] = WeakIdDict()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in args if type(t) in (Tensor, nn.Parameter)]
        for t in result if isinstance(result, list | tuple) else [result]:
            if type(t) is Tensor and not any(t.untyped_storage() is known for known in given):
                self._sizes[t.untyped_storage()] = t.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


class _Head(nn.Module):
    """Llama-3-8B's output layer, and the loss as transformers computes it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(128256, 4096), nn.Linear(4096, 128256, bias=False)

    def forward(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(hidden)
        return nn.functional.cross_entropy(logits.float(), labels), logits


def large_head(device: str = "meta") -> Rows:
    """What forward and backward allocate for 8,192 tokens in bfloat16. It is the same for every device."""
    with torch.device("meta"):
        model = _Head().bfloat16()
        hidden = torch.empty(8192, 4096, dtype=torch.bfloat16, requires_grad=True)
        labels = torch.empty(8192, dtype=torch.int64)

    def count(options: dict[str, Any]) -> int:
        hidden.grad = model.head.weight.grad = None
        hyperacc.optimize(model, **options, log_level="WARNING", compile=False)
        with _MetaMemory() as counted:
            loss, _logits = model(hidden, labels)  # a training loop holds both during backward
            loss.backward()
        return counted.peak

    return _rows("large_head", count)


#: By their names on the command line.
CASES = {"memory": llama_step, "large_vocabulary": large_vocabulary, "large_head": large_head}
