"""Runs a model's blocks on fewer rows, for `padding` and `shared_prefix`. The others are computed if read.

`proof.py` and `equal_rows.py` show that a captured graph allows this, `rewrite.py` makes its packed form,
`plan.py` finds each batch's rows, and `block.py` runs the two together.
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
from hyperacc.passes.model import blocks, inference
from hyperacc.passes.model.capture import BlockPass, Call, Cause, Obstacle, Proceed, Run, cache_slots
from hyperacc.passes.model.compile import cuda_graphs
from hyperacc.passes.model.deferred import addresses, functions  # noqa: F401  (it gives `Rows` its functions)
from hyperacc.passes.model.packing import transformers_calls
from hyperacc.passes.model.packing.axes import Unproved
from hyperacc.passes.model.packing.batches import Batches
from hyperacc.passes.model.packing.block import PackedBlock
from hyperacc.passes.model.packing.kernels import Kernels
from hyperacc.passes.model.packing.program import Program
from hyperacc.passes.model.packing.stand_ins import StandIns
from hyperacc.runtime.weak import WeakIdSet

_packed: WeakIdSet[nn.Module] = WeakIdSet()


def is_packed(block: nn.Module) -> bool:
    return block in _packed


class Packer(BlockPass):
    """It merges the `Prefixes` that it finds in the forward context, whichever feature it belongs to."""

    has_inner_graph = True
    #: Otherwise a batch is packed only where rows are merged.
    packs_for_padding = False

    def declines(self, target: nn.Module) -> str | None:
        if self.auto and self.device.dispatch_key is None:
            return f"no gain is known on {self.device.kind}; set {self.name}=True"
        if self.options["compile_mode"] in cuda_graphs.WITHOUT:
            return "a CUDA graph cannot follow the number of rows"
        return super().declines(target) or compat.missing("capture", "ignored_labels")

    def pack(self, target: nn.Module) -> bool:
        """False if the model has no block to pack."""
        found = _followed_by_blocks(target)
        self._batches, self._kernels = Batches(self, target, found, self.packs_for_padding), Kernels(self)
        arounds = [functools.partial(self._around, place) for place in range(len(found))]
        found = [
            block for block, around in zip(found, arounds, strict=True) if self.attach(block, around, True)
        ]
        if not found:
            return False
        for block in found:
            _packed.add(block)
            self.edits.on_undo_with(block, _packed.discard)
        addresses.patches.acquire(self.edits)
        self._batches.follow_steps(self.edits)
        transformers_calls.follow(target, self.edits)
        inference.follow_generate(target, self.name, self.edits, _unpacked)
        return True

    def _around(self, place: int, proceed: Proceed, call: Call) -> Any:
        is_first = context.prefixes is not None and context.prefixes.stop_following()
        is_taken = any(user.has_inner_graph for user in call.users)
        if not (is_taken or context.is_recomputing or Packer in context.entered):
            with subclass.as_base_class():
                is_decoding = cache_slots.is_filled(call.site.cache_slot.get(), call.args, call.kwargs)
                values = *call.args, *call.kwargs.values()
                if not is_decoding and self._batches.wants_packing(place, values, is_first):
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
        with subclass.as_base_class(), updated(packed_inputs=inputs):
            plan = decided("plans", lambda: self._batches.plan(block, inputs, may_share))
            if plan is None:
                return block.run_unpacked(inputs)
            return block.run(plan, self._batches.current(), inputs, edges, may_share)

    def without_graph(self, obstacle: Obstacle, call: Call) -> None:
        self._batches.cannot_pack((*call.args, *call.kwargs.values()), call.label, obstacle)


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
    with outermost_call(Packer):
        return generate(*args, **kwargs)
