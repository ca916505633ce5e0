"""Where a feature acts in a model: the modules, functions and operators that it intercepts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn

from hyperacc.guard.guard import Call, Guard
from hyperacc.guard.policy import Policy
from hyperacc.guard.route import Route
from hyperacc.runtime.edits import Shared

#: The arguments of a call in the user's model, which may be anything.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
#: `answer(guard, module or original function, args, kwargs)` gives a call's result, or None to pass it on.
Answer = Callable[[Guard, Any, Args, Kwargs], object]
#: `traced(module, args, kwargs)` answers while Dynamo traces, or returns None to pass the call on.
Traced = Callable[[Any, Args, Kwargs], object]
#: Makes up a typical call on a device. The compiler is shown a replacement only after such a call has passed.
Rehearsal = Callable[[torch.device], Call]


@dataclass(frozen=True)
class Interceptor:
    #: `around(guard, proceed, module, *args, **kwargs)`. The compiler never sees it.
    around: Callable[..., object]
    method: str = "forward"
    #: The compiler sees `traced(module, args, kwargs)` instead, once the site's rehearsal has passed.
    traced: Traced | None = None


def interceptor(answer: Answer, traced: Traced | None = None) -> Interceptor:
    """For an answer to `forward`."""

    def around(
        guard: Guard, proceed: Callable[..., object], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> object:
        result = answer(guard, module, args, kwargs)
        return proceed(module, *args, **kwargs) if result is None else result

    return Interceptor(around, traced=traced)


@dataclass(frozen=True)
class Site:
    """A module to intercept. Those of one class share a guard."""

    module: nn.Module
    interceptor: Interceptor
    rehearsal: Rehearsal | None = None
    #: It rests on what the module's code was seen to compute, and so holds only until the module changes.
    expires: bool = True
    #: For a module that calls layers with weights: `in_graph(guard, nodes)` edits a captured call's nodes.
    in_graph: Callable[[Guard, list[fx.Node]], None] | None = None


@dataclass(frozen=True)
class OperatorSite:
    """An ATen operator that torch decomposes above autograd, for all its CPU calls."""

    name: str
    #: `answer(guard, *args, **kwargs)` gives a call's result, or None to pass it on.
    answer: Callable[..., Tensor | None]


@dataclass(frozen=True)
class FunctionSite:
    """A function to patch in a Python module, and so for every model that calls it."""

    owner: ModuleType | nn.Module
    name: str
    answer: Answer
    #: Its name in the report, where that is not `name`.
    label: str = ""
    rehearsal: Rehearsal | None = None
    #: `traced(args, kwargs)` answers under the compiler, once the rehearsal has passed.
    traced: Callable[[Args, Kwargs], object] | None = None
    #: The function that does the work, where the patched one only hands its calls on.
    inner: Callable[..., object] | None = None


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
    #: Whether its routes and operator sites reach what a layer computes. Only the report asks.
    serves: Callable[[nn.Module], bool] = lambda layer: False
    #: What the report says if it changes which random numbers are drawn.
    changes_draws: str | None = None
    #: A process-wide edit that its sites need.
    patch: Shared | None = None
