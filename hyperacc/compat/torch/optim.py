"""The private names of torch's optimizers and autograd engine."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from hyperacc.compat import Private
from hyperacc.compat.torch import modes

Group = dict[str, Any]
#: One list for each role (parameter, gradient, each kind of state), with one entry for each parameter.
#: The list of a role that the group's settings do not use is empty.
Lists = list[list[Any]]

# Adam, AdamW and SGD step in the same way. After the pre-hooks and the closure, `step` has `_init_group`
# make missing state and fill some lists for each group, and passes the lists to a public function.

_GATHER = Private("torch.optim", "Adam._init_group").name
add_to_each = Private("torch", "_foreach_add_", "optimizer").get()
_RAISES_MANY = torch.__version__ >= "2.5"
_ADAM_LISTS = ["params_with_grad", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "state_steps"]
_LISTS: dict[type[Optimizer], list[str]] = {
    Adam: _ADAM_LISTS,
    AdamW: _ADAM_LISTS,
    SGD: ["params", "grads", "momentum_buffer_list"],
}


@dataclass(frozen=True)
class Algorithm:
    """How one of torch's optimizer classes steps."""

    #: The class that defines the step. In newer releases, that of AdamW is Adam's.
    owner: type[Optimizer]
    #: Such as `torch.optim.adam.adam`, and the names of its arguments.
    function: Callable[..., None]
    arguments: tuple[str, ...]

    def settings(self, group: Group) -> dict[str, Any]:
        """The group's values, as the function's keywords."""
        found = {name: group[name] for name in self.arguments if name in group and name != "params"}
        if "beta1" in self.arguments:
            found["beta1"], found["beta2"] = group["betas"]
        return found

    def bare_step(self) -> Callable[[Optimizer], Any] | None:
        """torch's `step` without hooks or a profiler range. None if other code has taken its place."""
        step = inspect.unwrap(self.owner.step)
        return step if getattr(step, "__globals__", None) is _namespace(self.owner) else None


def _namespace(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def _recognise(cls: type[Optimizer]) -> Algorithm | None:
    # Once an optimizer has been made, each class has a `step` of its own that wraps the inherited one.
    home = inspect.unwrap(cls.step).__module__
    owner = next((base for base in _LISTS if base.__module__ == home and hasattr(base, _GATHER)), None)
    if owner is None or not {"self", "group"} <= {*inspect.unwrap(owner.step).__code__.co_varnames}:
        return None
    function = _namespace(owner).get(owner.__name__.lower())
    lists = [name for name in inspect.signature(getattr(owner, _GATHER)).parameters if name != "amsgrad"]
    if function is None or lists != ["self", "group", *_LISTS[owner]]:
        return None
    arguments = tuple(inspect.signature(function).parameters)
    return Algorithm(owner, function, arguments) if "fused" in arguments else None


#: A class is left out where torch steps in a way that we do not know.
ALGORITHMS = {cls: found for cls in _LISTS if (found := _recognise(cls))}


def intercept_groups(
    set_attribute: Callable[[Any, str, Any], None], take: Callable[[Optimizer, Group, Lists], None]
) -> None:
    """Call `take` just before torch updates a group. torch updates what it leaves in the lists.

    `_init_group` cannot be the place, because the compiler wraps it for good when it first runs.
    """

    def intercepted(original: Callable[..., None], namespace: dict[str, Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def update(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                caller = sys._getframe(1)
                if caller.f_globals is namespace and caller.f_code.co_name == "step":
                    variables = caller.f_locals
                    take(variables["self"], variables["group"], [*args])
            return original(*args, **kwargs)

        return update

    for owner, function in {(found.owner, found.function) for found in ALGORITHMS.values()}:
        namespace, name = _namespace(owner), function.__name__
        set_attribute(sys.modules[owner.__module__], name, intercepted(namespace[name], namespace))


def bare_optimizer(optimizer: Optimizer, group: Group) -> Optimizer:
    """An optimizer of the same class for `bare_step`. No constructor runs, so nobody learns of it."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(defaults=dict(optimizer.defaults), state=defaultdict(dict), param_groups=[group])
    return twin


def raise_versions(tensors: list[Tensor]) -> None:
    if _RAISES_MANY:
        torch.autograd.graph.increment_version(tensors)
    else:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)


#: A number that rises whenever this thread adds a node to a graph. Constant where torch does not tell.
graph_nodes_made: Callable[[], int] = Private("torch._C", "_autograd._get_sequence_nr", "step_times").get(int)
_running_node = Private("torch._C", "_current_autograd_node", "step_times").get()
_queue = Private("torch.autograd", "Variable._execution_engine.queue_callback", "step_times").get()


def backward_pass() -> int | None:
    """A number for the backward pass that this thread is in, or None outside one."""
    return task if _queue and _running_node and (task := modes.graph_task_id()) >= 0 else None


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call back when the outermost one has run its last node."""

    def finished() -> None:
        # A reentrant checkpoint runs a backward pass of its own, inside a node of the outer one.
        # Each has its own callbacks: https://github.com/pytorch/pytorch/pull/35066
        if (node := _running_node()) is None:
            callback()
            return

        def node_finished(*_: Any) -> None:
            for handle in handles:
                handle.remove()
            after_backward(callback)

        # torch 2.4 does not call a hook that a running node gets, but the next nodes tell the same.
        handles = [later.register_prehook(node_finished) for later, _ in node.next_functions if later]
        handles.append(node.register_hook(node_finished))

    _queue(finished)
