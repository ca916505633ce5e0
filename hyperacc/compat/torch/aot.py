"""The autograd node that AOTAutograd makes for each call of a compiled graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from hyperacc.compat import Private
from hyperacc.compat.torch.compiler import Settings

Grads = Sequence[Tensor | None]
#: `around(compiled, grads)`, where `compiled()` runs the compiled backward.
Around = Callable[[Callable[[], Grads], Grads], Grads]

_HOME = "torch._functorch._aot_autograd"
_DONATED_LIST = Private(f"{_HOME}.schemas", "ViewAndMutationMeta.bw_donated_idxs", since="2.5")
_FUNCTION = Private("torch.autograd.function", "FunctionMeta._forward_cls", "compile")
_DONATED = Private("torch._functorch.config", "donated_buffer", since="2.5")
_FAKE_MODE = Private("torch._subclasses.fake_tensor", "FakeTensorMode", "compile", "capture")
_SHAPES = Private("torch.fx.experimental.symbolic_shapes", "ShapeEnv", "compile", "capture")
_AROUND = "hyperacc_around"

#: True in a backward pass with `retain_graph`.
keeps_graph: Callable[[], bool] = Private(
    "torch._C", "_autograd._get_current_graph_task_keep_graph", since="2.5"
).get(lambda: True)
#: A backward graph that writes into what forward saved cannot run twice.
no_donation = Settings({_DONATED: False})


@contextlib.contextmanager
def without_data(inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Gives stand-ins for a graph's inputs. Within, operators compute nothing and draw nothing."""
    mode = _FAKE_MODE.require()(
        allow_non_fake_inputs=True,
        allow_fallback_kernels=False,
        shape_env=_SHAPES.require()(),
        static_shapes=True,
    )
    stand_ins = [mode.from_tensor(x) if isinstance(x, Tensor) else x for x in inputs]
    with mode:
        yield stand_ins


def is_compiled_node(node: object) -> bool:
    return _FUNCTION.of(node, object).__module__.startswith(_HOME)


def wrap_backward(node: Any, around: Around) -> None:
    """Each graph has a Function class of its own, so this changes nobody else's."""
    function = _FUNCTION.of(node)
    if _AROUND not in vars(function):
        setattr(function, _AROUND, True)
        # With `retain_graph`, torch takes a list that it never made for one that is not empty.
        if _DONATED_LIST.of(function.metadata, []) is None:
            setattr(function.metadata, _DONATED_LIST.name, [])
        is_boxed = getattr(function, "boxed_grads_call", False)
        function.backward = staticmethod(_wrapped(function.backward, is_boxed))
    setattr(node, _AROUND, around)


def _wrapped(stock: Callable[..., Grads], is_boxed: bool) -> Callable[..., Grads]:
    def backward(node: Any, *args: Any) -> Grads:
        grads = tuple(args[0] if is_boxed else args)

        compiled = functools.partial(stock, node, *args)
        around = getattr(node, _AROUND, None)
        return compiled() if around is None else tuple(around(compiled, grads))

    return backward
