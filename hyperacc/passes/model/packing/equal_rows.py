"""The part of the proof that `shared_prefix` adds: a row's result follows from rows, and from nothing else.

`proof.py` has shown that positions meet only in attention. What remains is whatever could tell two examples
with equal rows apart. That the masks are causal is for each batch to show.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from hyperacc.passes.model.capture.graph import value_of
from hyperacc.passes.model.packing import terms
from hyperacc.passes.model.packing.axes import sizes_of, symbols_in
from hyperacc.passes.model.packing.forms import Scores
from hyperacc.passes.model.packing.proof import SDPA, Proof
from hyperacc.passes.model.packing.rewrite import row_order


class Verdict(NamedTuple):
    #: Why equal rows may have different results. It follows the word "because".
    obstacle: str | None
    #: The graph reads something that differs along the positions, so equal rows must stand in one column.
    reads_columns: bool = False


def judge(proof: Proof, states: Collection[Node]) -> Verdict:
    """`states` are the arguments that arrive packed. Each batch must prove their rows equal."""
    if proof.random:
        return Verdict("it draws random numbers, as dropout does")
    if len(proof.lengths) > 1:
        return Verdict("it attends to another sequence")
    if not proof.batch or any(row_order(proof, x) for x in states):
        return Verdict("its tensors do not begin with the batch")
    if any(terms.name_at(found.node) == SDPA and not found.is_whole for found in proof.attentions):
        return Verdict("its attention has a trained bias")
    arguments = [x for x in proof.forms if x.op == "placeholder" and x.graph is proof.graph]
    others = [x for x in arguments if x not in states]
    for node in proof.forms:
        operands = [x for x in node.all_input_nodes if x not in proof.forms]
        others += [x for x in operands if isinstance(value_of(x), Tensor) and not _is_mask(proof, node, x)]
    symbols = {symbol for x in others for symbol in symbols_in(sizes_of(value_of(x)))}
    if symbols - set(proof.lengths):
        return Verdict("it reads a tensor with values for each example")
    return Verdict(None, reads_columns=bool(symbols))


def _is_mask(proof: Proof, node: Node, operand: Node) -> bool:
    """True for a mask that only hides keys from this node, if the batch's survey finds it plain."""
    if terms.name_at(node) == SDPA:
        return True
    form, source = proof.forms[node], terms.source_of(operand)
    if not isinstance(form, Scores) or form.are_weights:
        return False
    surveyed = (form.terms, *(found.terms for found in proof.attentions))
    return all(any(term.node is source for term in some) for some in surveyed)
