"""How an operator stands in for a piece of someone's model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast

from torch import Tensor
from typing_extensions import TypeVarTuple, Unpack

from hyperacc.hardware.backends import backend_for

Context = TypeVar("Context")
Inputs = TypeVarTuple("Inputs")
Tensors = Sequence[Tensor | None]
Output = Tensor | Tensors | None
Pair = tuple[Callable[..., Output], Callable[..., Output]]

SAMPLE_ELEMENTS = 1 << 18


def shapes_and_dtypes(*tensors: Tensor | None) -> Hashable:
    """Each tensor's dtype, number of axes and width."""
    return tuple([None if t is None else (t.dtype, t.ndim, t.ndim and t.shape[-1]) for t in tensors])


def leading_index(x: Tensor, keep: int = 1, elements: int = SAMPLE_ELEMENTS) -> tuple[slice, ...]:
    """An index that cuts `x` down to about `elements` values, leaving its last `keep` axes whole."""
    sizes = list(x.shape[: max(0, x.dim() - keep)])
    total = x.numel()
    while total > elements and sizes and max(sizes) > 2:
        axis = sizes.index(max(sizes))
        half = (sizes[axis] + 1) // 2
        total, sizes[axis] = total // sizes[axis] * half, half
    return tuple(slice(size) for size in sizes)


def leading_rows(tensors: Sequence[Tensor], elements: int, keep: int = 1) -> list[Tensor]:
    """Cuts the first tensor as `leading_index` does, and the others that have its leading axes."""
    index = leading_index(tensors[0], keep, elements)
    leading = tensors[0].shape[: len(index)]
    return [t[index] if t.shape[: len(index)] == leading else t for t in tensors]


class Replacement(ABC, Generic[Context, Unpack[Inputs]]):
    """One variant of one operator, as a frozen dataclass. The guard decides once for equal ones.

    Its first type argument is the context of a call, such as the module or a dropout probability. That is
    passed and not kept, so that no model stays alive and no schedule asks for new decisions. The others are
    the call's tensors, as in `Replacement[nn.Module, Tensor, Tensor | None]`.
    """

    #: The operators that it runs, for their self-tests.
    operators: ClassVar[tuple[str, ...]] = ()
    #: Auto keeps the original where the replacement takes more than this share of its time.
    max_time_ratio: ClassVar[float] = 1.1
    #: False where `shift_compare` cannot repeat a call, because it is random or joins a collective.
    is_repeatable: ClassVar[bool] = True
    #: Positions of the floating-point tensors that get no gradient.
    constant: ClassVar[tuple[int, ...]] = ()

    @abstractmethod
    def original(self, context: Context, /, *tensors: Unpack[Inputs]) -> Output:
        """The stock computation on these tensors, without side effects on the context."""

    @abstractmethod
    def fused(self, context: Context, /, *tensors: Unpack[Inputs]) -> Output:
        """The same through our operator, or None if it cannot serve this call after all."""

    def cache_key(self, *tensors: Unpack[Inputs]) -> Hashable:
        """What the verdicts of `backend` and of the comparison may depend on. Runs on every call."""
        return shapes_and_dtypes(*cast(Tensors, tensors))

    def backend(self, *tensors: Unpack[Inputs]) -> str | None:
        """The backend that `fused` will use, or None if it cannot serve these tensors."""
        return backend_for(*cast(Tensors, tensors))

    def least_tolerance(self, *tensors: Unpack[Inputs]) -> float:
        """For a computation that rounds more coarsely than its inputs and results show."""
        return 0.0

    def inputs_to_clone(self, *tensors: Unpack[Inputs]) -> Collection[int] | None:
        """The tensors that only `fused` keeps for backward. None has the guard find out."""
        return None

    def sample(self, *tensors: Unpack[Inputs]) -> Tensors:
        """A bounded part of a real input, on which the two are compared."""
        first, *others = cast("Sequence[Tensor]", tensors)
        return first[leading_index(first)], *others

    def timing_sample(self, elements: int, /, *tensors: Unpack[Inputs]) -> Tensors:
        """The part that is timed, of an input whose first tensor has more than `elements` values."""
        return self.sample(*tensors)

    def expected(self, context: Context, /, *tensors: Unpack[Inputs]) -> Output:
        """What `shift_compare` holds a result against."""
        return self.original(context, *tensors)

    def comparison_pair(self, context: Context, /, *tensors: Unpack[Inputs]) -> Pair:
        """The two functions of the tensors that must agree. Random operators put their mask here."""
        return (lambda *t: self.original(context, *t)), (lambda *t: self.fused(context, *t))


AnyReplacement = Replacement[Any, Unpack[tuple[Any, ...]]]


class MayLackRows:
    """A tensor of which `padding` has perhaps computed only some rows."""

    def by_rows(
        self, now: Callable[[Tensor], Tensor | None], later: Callable[..., Tensor], weight: Tensor | None
    ) -> Tensor | None:
        """The result of a function of the last axis, or None.

        `now(rows)` computes it for the rows that exist, or gives None. `later(x, weight)` serves if the
        others are read, and must depend on nothing else.
        """
        raise NotImplementedError


class HasHostCopy(Tensor):
    """An ordinary tensor's alias, through which `padding` follows a batch's labels. A kernel may read it."""
