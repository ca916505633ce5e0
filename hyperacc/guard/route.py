"""A faster CPU kernel for one of torch's operators, below autograd, and the router that chooses it."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from hyperacc.compat.torch import dispatcher, modes
from hyperacc.errors import summary
from hyperacc.forward_context import context
from hyperacc.guard import probe, timing
from hyperacc.guard.policy import Policy
from hyperacc.hardware.devices import CPU

#: Everything about a call but its values: a tuple of sizes, layouts and settings.
Problem = TypeVar("Problem", bound=Hashable)
#: What an ATen operator returns.
Result = Tensor | tuple[Tensor | None, ...]


class Route(Generic[Problem]):
    """An exact route needs only `describe` and `run`. Any other is first tried on a sample."""

    #: The ATen operator, whose arguments `describe` and `run` take.
    operator: ClassVar[str]
    #: The positions of the arguments that it writes to.
    mutates: ClassVar[tuple[int, ...]] = ()
    #: It gives torch's result bit for bit and always sooner, and has checked that itself.
    is_exact: ClassVar[bool] = False

    #: Returns the call's problem, or None if the kernel cannot serve it. Kernels trust their sizes, so this
    #: must refuse whatever torch would raise for.
    describe: Callable[..., Problem | None]
    #: Takes the problem and the arguments. Returns torch's result, strides included, or None for values that
    #: torch must handle.
    run: Callable[..., Result | None]

    def representative(self, problem: Problem) -> Problem:
        """A problem of bounded size that stands for this one and those like it."""
        return problem

    def work(self, problem: Problem) -> int:
        """About how long a call takes, in multiplications. It decides how soon the next trial may run."""
        raise NotImplementedError

    def sample(self, problem: Problem) -> tuple[object, ...]:
        """The arguments of a call with this problem."""
        raise NotImplementedError

    def sample_keywords(self, problem: Problem) -> dict[str, object]:
        return {}

    def max_time_ratio(self, problem: Problem) -> float:
        """The share of torch's time that it may take on this sample."""
        return 0.95

    def usually_wins(self, problem: Problem) -> bool:
        """The choice under deterministic algorithms, where no timing may decide."""
        return False

    def is_small(self, problem: Problem) -> bool:
        """True where the Python around a call costs more than any kernel saves."""
        return False

    def not_worth_trying(self, problem: Problem) -> str | None:
        """Why auto leaves this problem to torch without a timing."""
        return "its calls are too small to gain" if self.is_small(problem) else None

    def may_lose_badly(self, problem: Problem) -> bool:
        """True where the kernel must be faster even when its feature is on."""
        return False


def is_contiguous_float32(x: Tensor) -> bool:
    """Also that it is on the CPU and not empty."""
    is_plain = x.is_cpu and x.dtype is torch.float32 and x.layout is torch.strided and not x.is_nested
    return is_plain and x.is_contiguous() and x.numel() > 0


def is_dense_float32(x: Tensor) -> bool:
    """The same, with its axes in any order."""
    if x.layout is not torch.strided or x.is_nested:
        return False
    return is_contiguous_float32(x.permute(sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])))


def bucket(size: int) -> int:
    """Rounds up to a power of two. Above 64 it takes 3/4 of that, to keep rows in different cache sets."""
    upper = 1 << (size - 1).bit_length()
    return upper if upper <= 64 else upper * 3 // 4


def halved_until(sizes: list[int], is_enough: Callable[..., bool]) -> list[int]:
    """Halves the largest size until `is_enough(*sizes)`."""
    while not is_enough(*sizes) and max(sizes) > 1:
        largest = sizes.index(max(sizes))
        sizes[largest] = (sizes[largest] + 1) // 2
    return sizes


@functools.cache
def _pool() -> Tensor:
    """A prime number of values, so that no two rows of a sample are alike."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(65521, generator=generator, dtype=torch.float32, device="cpu")


def randn(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Values for samples, much faster than `torch.randn`. It leaves the global generator alone."""
    count, pool = math.prod(shape), _pool().roll(seed * 7919).to(dtype)
    return pool.repeat(-(-count // len(pool)))[:count].view(shape)


_CPU = torch.device("cpu")
#: Bounds the table of signatures, which would grow without end when sequence lengths vary.
_MAX_SIGNATURES = 1024
#: In `Route.work`, a value that is read or written counts as so many multiplications.
WORK_PER_VALUE = 32
#: A timed trial is charged as so many calls of its sample, and so much work on top.
_CALLS_PER_TRIAL, _WORK_PER_TRIAL = 5, 10**8


def _signature(args: Sequence[object], kwargs: dict[str, object]) -> Hashable:
    """All that a decision may depend on. It is much quicker to make than a problem."""
    parts: list[object] = [torch.are_deterministic_algorithms_enabled(), *kwargs]
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            is_dense = value.is_cpu and value.layout is torch.strided and not value.is_nested
            value = (value.shape, value.stride(), value.dtype) if is_dense else Tensor
        elif type(value) is list:
            value = tuple(value)
        elif type(value) is torch.Generator:
            value = value.device
        parts.append(value)
    return tuple(parts)


class _Disagrees(Exception):
    pass


class Router(Generic[Problem]):
    """A verdict rests on a bounded sample, comes before the route's first result, and never changes.

    Timed trials are spread over the first steps: the next one waits until the job's own calls have done as
    much work as the trials of this step, and torch serves meanwhile. That counts work and not seconds, and
    also trials whose verdict is remembered, so a second run changes its routes at the same calls.
    """

    def __init__(self, route: Route[Problem], policy: Policy) -> None:
        self.route, self._policy, self.outcome = route, policy, policy.outcome
        self._has_served = False
        #: An `out=` form is tried as the operator that makes its own result.
        self._tried = route.operator.removesuffix(".out")
        #: For each signature that has a verdict: its problem if the route serves it, and its work.
        self._by_signature: dict[Hashable, tuple[Problem | None, int]] = {}
        #: The work of this step's calls, less that of its trials.
        self._credit = 0
        self._has_put_off = False
        #: The verdict for each representative problem, and whether it had to win a timing.
        self._by_representative: dict[tuple[Problem, bool], bool] = {}

    def __call__(self, stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if context.in_probe:
            return stock(*args, **kwargs)
        signature = _signature(args, kwargs)
        if (known := self._by_signature.get(signature)) is None:
            known = self._decide(signature, self.route.describe(*args, **kwargs))
        problem, work = known
        self._credit += work
        if problem is None:
            return stock(*args, **kwargs)
        compares = self._policy.shift_compare and not self.route.is_exact
        elsewhere = {"out": torch.empty_like(kwargs["out"])} if compares and "out" in kwargs else {}  # type: ignore[arg-type]
        expected = stock(*self._clone_mutated(args), **kwargs | elsewhere) if compares else None
        result = self.route.run(problem, *args, **kwargs)
        if result is None:
            return stock(*args, **kwargs)
        self._has_served = True
        self.outcome.calls += 1
        if compares:
            pairs = zip(probe.as_tuple(expected), probe.as_tuple(result), strict=True)
            self._policy.compared([probe.difference(want, got) for want, got in pairs if got is not None])
        return result

    def end_step(self) -> bool:
        """Returns whether it has ever served a call, or still has a trial to run."""
        is_wanted, self._has_put_off, self._credit = self._has_served or self._has_put_off, False, 0
        return is_wanted

    def _decide(self, signature: Hashable, problem: Problem | None) -> tuple[Problem | None, int]:
        admitted = problem is not None and self._admits(problem)
        work = 0 if problem is None or self.route.is_exact else self.route.work(problem)
        known = problem if admitted else None, work
        if admitted is not None:
            if len(self._by_signature) >= _MAX_SIGNATURES:
                self._by_signature.clear()
            self._by_signature[signature] = known
        return known

    def _must_wait(self, tried: Problem) -> bool:
        """If not, the trial is charged."""
        # A checkpoint's recomputation must take the route of its forward pass.
        if self._credit < 0 and not (modes.in_custom_function() or modes.has_saved_tensor_hooks()):
            self._has_put_off = True
            return True
        self._credit -= _CALLS_PER_TRIAL * self.route.work(tried) + _WORK_PER_TRIAL
        return False

    def _admits(self, problem: Problem) -> bool | None:
        """None while its trial has to wait."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        route, outcome = self.route, self.outcome
        must_win = not route.is_exact and (self._policy.auto or route.may_lose_badly(problem))
        if self._policy.auto and (reason := route.not_worth_trying(problem)):
            if outcome.backend is None:
                outcome.default_reason = reason
            return False
        if must_win and deterministic:
            outcome.note("chosen without timing, because deterministic algorithms are on")
            if not route.usually_wins(problem):
                return False
        key = route.representative(problem), must_win and not deterministic
        with probe.exclusively():
            if key not in self._by_representative:
                if key[1] and self._policy.auto and not self._policy.skips_timing and self._must_wait(key[0]):
                    return None
                self._by_representative[key] = route.is_exact or self._passes_trial(*key)
        if self._by_representative[key]:
            outcome.backend = CPU
            outcome.default_reason = "in torch's dispatcher"
        return self._by_representative[key]

    def _passes_trial(self, problem: Problem, timed: bool) -> bool:
        name = self._tried
        try:
            if not timed:
                return self._trial(problem, timed)
            measure = functools.partial(self._trial, problem, timed)
            if not (is_faster := timing.is_faster(self._policy, (name, problem), _CPU, measure)):
                self._policy.too_slow()
            return is_faster
        except _Disagrees as disagreement:
            self._policy.fault(f"kept torch's {name}: {disagreement}")
        except Exception as error:
            self._policy.fault(f"kept torch's {name}: trying the route raised {summary(error)}")
        return False

    def _trial(self, problem: Problem, timed: bool) -> bool:
        """Raises if the two disagree on a sample. Returns False if the route is timed and is too slow."""
        with probe.running():
            args, stock = self.route.sample(problem), dispatcher.operator(self._tried)
            theirs, ours = self._clone_mutated(args), self._clone_mutated(args)
            keywords = self.route.sample_keywords(problem)
            sampled = self.route.describe(*args, **keywords)
            original = functools.partial(stock, *theirs, **keywords)
            replacement = functools.partial(self.route.run, sampled, *ours, **keywords)
            self._compare(self._outputs(original(), theirs), self._outputs(replacement(), ours))
            return not timed or timing.time_share(original, replacement, _CPU) <= self.route.max_time_ratio(
                problem
            )

    def _compare(self, expected: list[object], actual: list[object]) -> None:
        # torch's kernels may also return gradients that nobody asked for.
        expected = [None if got is None else want for want, got in zip(expected, actual, strict=True)]
        if found := probe.disagreement(expected, actual, probe.tolerance(*actual)):
            raise _Disagrees(found)

    def _clone_mutated(self, args: Sequence[object]) -> list[object]:
        return [
            a.clone() if i in self.route.mutates and isinstance(a, Tensor) else a for i, a in enumerate(args)
        ]

    def _outputs(self, result: Result | None, args: Sequence[object]) -> list[object]:
        return [*probe.as_tuple(result), *(args[i] for i in self.route.mutates)]
