"""Where a feature acts in a model: the modules, functions and operators that it intercepts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from hyperacc.guard.guard import Guard
from hyperacc.guard.policy import Policy
from hyperacc.guard.replacement import Rehearsal, Replacement
from hyperacc.guard.route import Route
from hyperacc.runtime.edits import Shared


@dataclass(frozen=True)
class Interceptor:
    #: `around(guard, proceed, module, *args, **kwargs)`. The compiler never sees it.
    around: Callable[..., Any]
    method: str = "forward"
    #: The compiler sees `traced(module, args, kwargs)` instead, once the site's rehearsal has passed.
    traced: Callable[..., Any] | None = None


def interceptor(answer: Callable[..., Any], traced: Callable[..., Any] | None = None) -> Interceptor:
    """For an `answer(guard, module, args, kwargs)` to `forward`, which returns None to pass it on."""

    def around(
        guard: Guard, proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = answer(guard, module, args, kwargs)
        return proceed(module, *args, **kwargs) if result is None else result

    return Interceptor(around, traced=traced)


@dataclass(frozen=True)
class Site:
    """A module to intercept. Sites with equal `variant` share one guard and its decisions."""

    module: nn.Module
    interceptor: Interceptor
    #: None where the interceptor picks one for each call, through `Guard.of`.
    replacement: Replacement | None = None
    variant: object = None
    rehearsal: Rehearsal | None = None
    #: It rests on what the module's code was seen to compute, and so holds only until the module changes.
    expires: bool = True


@dataclass(frozen=True)
class OperatorSite:
    """An ATen operator that torch decomposes above autograd, for all its CPU calls."""

    name: str
    #: `intercept(guard, *args, **kwargs)` answers a call, or returns None to pass it on.
    intercept: Callable[..., Any]


@dataclass(frozen=True)
class FunctionSite:
    """A function to patch in a Python module, and so for every model that calls it."""

    owner: Any
    name: str
    #: `intercept(guard, original, args, kwargs)` answers a call, or returns None to pass it on.
    intercept: Callable[..., Any]
    #: Its name in the report, where that is not `name`.
    label: str = ""
    rehearsal: Rehearsal | None = None
    #: `traced(args, kwargs)` answers under the compiler, once the rehearsal has passed.
    traced: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Unknown:
    """Something that looks like a target but behaves like no variant that we know."""

    name: str


Found = Site | FunctionSite | OperatorSite | Unknown


@dataclass(frozen=True)
class Fusion:
    """What a feature in `hyperacc.ops` does to a model. Its `targets.py` declares one as `FUSION`."""

    #: What is looked for, in the words of the report.
    sought: str = "call that a route can serve"
    find: Callable[[nn.Module, Policy], Iterable[Found]] = lambda model, policy: ()
    #: A reason not to apply.
    declines: Callable[[nn.Module, Policy], str | None] = lambda model, policy: None
    #: torch's own functions, which are patched only when the feature is on.
    torch_functions: Sequence[FunctionSite] = ()
    #: Kernels that stand in for torch's own on CPU, and whether they are useless without the C++ library.
    routes: Sequence[Route[Any]] = ()
    routes_need_kernels: bool = True
    #: A feature whose kernel does this one's work too.
    absorbed_by: str | None = None
    #: What the report says if it changes which random numbers are drawn.
    changes_draws: str | None = None
    #: A process-wide edit that its sites need.
    patch: Shared | None = None
