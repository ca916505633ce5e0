"""`padding`: blocks run on the positions that some query attends to, and the others are computed if read.

`proof.py` shows that a captured graph allows this, `rewrite.py` makes its packed form, `plan.py` finds each
batch's rows, and `block.py` runs the two together. On CPU, `zero_rows.py` also spares backward the rows
whose gradient is zero.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from hyperacc import compat
from hyperacc.compat.torch import subclass
from hyperacc.compat.torch.distributed import is_managed_by_fsdp
from hyperacc.errors import summary
from hyperacc.forward_context import context, decided, outermost_call, updated
from hyperacc.passes.model import blocks
from hyperacc.passes.model.capture import BlockPass, Call, Cause, Obstacle, Proceed, Run, cache_slots
from hyperacc.passes.model.compile import cuda_graphs
from hyperacc.passes.model.deferred import addresses, functions  # noqa: F401  (it gives `Rows` its functions)
from hyperacc.passes.model.overrides import Override
from hyperacc.passes.model.padding import transformers_calls
from hyperacc.passes.model.padding.axes import Unproved
from hyperacc.passes.model.padding.batches import Batches
from hyperacc.passes.model.padding.block import PackedBlock
from hyperacc.passes.model.padding.kernels import Kernels
from hyperacc.passes.model.padding.program import Program
from hyperacc.passes.model.padding.stand_ins import StandIns
from hyperacc.passes.model.padding.zero_rows import ZeroRows
from hyperacc.runtime import interception


class Padding(BlockPass):
    has_inner_graph = True

    def declines(self, target: nn.Module) -> str | None:
        return None if self.device.is_host else self._against_packing(target)

    def _against_packing(self, target: nn.Module) -> str | None:
        if self.auto and self.device.dispatch_key is None:
            return f"no gain is known on {self.device.kind}; set padding=True"
        if self.options["compile_mode"] in cuda_graphs.WITHOUT:
            return "a CUDA graph cannot follow the number of rows"
        return super().declines(target) or compat.missing("capture", "ignored_labels")

    def apply(self, target: nn.Module) -> None:
        self.outcome.count_rows(0, 0)
        self.outcome.count("fills", 0)
        self.outcome.default_reason = self._against_packing(target) or self._pack(target)
        self._zero_rows = ZeroRows(self)
        self._backward = Override(self.name, "mm", self._zero_rows) if self.device.is_host else None
        if self._backward:
            self.edits.on_undo(self._backward.remove)
            self._backward.install()
        self.outcome.waiting = self.outcome.watching = True

    def _pack(self, target: nn.Module) -> str:
        """Returns what the report says until a batch has been packed."""
        found = _followed_by_blocks(target)
        self._batches, self._kernels = Batches(self, target, found), Kernels(self)
        arounds = [functools.partial(self._around, place) for place in range(len(found))]
        if not [
            block for block, around in zip(found, arounds, strict=True) if self.attach(block, around, True)
        ]:
            return "the model repeats no block"
        addresses.patches.acquire(self.edits)
        self._batches.follow_steps(self.edits)
        transformers_calls.follow(target, self.name, self.edits)
        for module in target.modules():
            if hasattr(type(module), "generate") and interception.can_intercept(module, "generate"):
                interception.intercept(module, "generate", self.name, _unpacked, self.edits)
        return "no batch had enough padding"

    def _around(self, place: int, proceed: Proceed, call: Call) -> Any:
        if not (context.is_recomputing or Padding in context.entered):
            with subclass.as_base_class():
                is_decoding = cache_slots.is_filled(call.site.cache_slot.get(), call.args, call.kwargs)
                if not is_decoding and self._batches.wants_packing(
                    place, (*call.args, *call.kwargs.values())
                ):
                    call.users.append(self)
        return proceed(call)

    def method_options(self, call: Call) -> dict[str, Any]:
        return {"dynamic": True}

    def around_capture(self, run: Callable[[Any, Any], Any], call: Call) -> Any:
        stand_ins = StandIns()
        with updated(packed_call=(stand_ins, not is_managed_by_fsdp(call.module))):
            result = run(
                [*map(stand_ins.of, call.args)], {k: stand_ins.of(v) for k, v in call.kwargs.items()}
            )
        result = tuple(map(stand_ins.real, result)) if type(result) is tuple else stand_ins.real(result)
        if stand_ins.has_survivors():
            gc.collect()  # tracing may have left them in a cycle
            stand_ins.fill_survivors()
        return result

    def compile(self, graph: GraphModule, inputs: Sequence[Any]) -> Run | None:
        self._batches.has_traced = True
        try:
            program = Program(graph)
            if program.is_random and self.options.enabled("dropout"):
                raise Unproved("the feature `dropout` draws its masks")
            return functools.partial(self._run, PackedBlock(program, self._kernels))
        except Unproved as unproved:
            reason = str(unproved)
        except Exception as error:  # an operator was called in a way that its rule does not expect
            reason = f"its graph could not be packed ({summary(error)})"
        return context.capture.method.give_up(Cause.UNFIT, reason)

    def _run(self, block: PackedBlock, /, *edges: Any) -> Any:
        stand_ins, may_share = context.packed_call
        inputs = [stand_ins.real(x) if type(x) is Tensor else x for x in edges]
        with subclass.as_base_class():
            plan = decided("plans", lambda: self._batches.plan(block, inputs, may_share))
            if plan is None:
                return block.run_unpacked(inputs)
            return block.run(plan, self._batches.current(), inputs, edges, may_share)

    def without_graph(self, obstacle: Obstacle, call: Call) -> None:
        self.outcome.note(f"{call.label} keeps its padding, because {obstacle.reason}")
        if obstacle.cause is not Cause.HOOK:
            self._batches.cannot_pack((*call.args, *call.kwargs.values()))

    def after_step(self) -> None:
        if self.auto and self._backward:
            self._zero_rows.step_ended()
            self._backward.after_step()
        self.outcome.waiting = False


def _followed_by_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's blocks, without those whose rows a later layer of their list would read in full."""
    found = blocks.blocks_of(model)
    ids, in_vain = set(map(id, found)), set[int]()
    for parent in model.modules():
        layers = [*map(blocks.unwrapped, parent.children())] if isinstance(parent, nn.ModuleList) else []
        others = [
            place for place, layer in enumerate(layers) if id(layer) not in ids and blocks.has_children(layer)
        ]
        in_vain.update(map(id, layers[: max(others, default=0)]))
    return [block for block in found if id(block) not in in_vain]


def _unpacked(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Decoding reads the whole cache of keys."""
    with outermost_call(Padding):
        return generate(*args, **kwargs)


PASS = Padding
