"""What the proof knows of a value in a block's graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from hyperacc.passes.model.packing.axes import Axes, Axis


@dataclass(frozen=True)
class Packed:
    """It has one axis of positions. A kept position's values follow from kept positions alone."""

    axes: Axes
    #: The symbol for that axis's length.
    length: str
    #: The `sort` by which a mixture of experts has reordered that axis, if any.
    order: Node | None = None
    #: Its values are those by which it was sorted.
    is_key: bool = False


class Term(NamedTuple):
    """A part of a mask."""

    node: Node
    #: The value that a boolean one has where it lets a query see a key. None for one that is added.
    shows_if: bool | None
    #: The number of axes of the scores to which it applies.
    rank: int


@dataclass(frozen=True)
class Scores:
    """[batch, ..., queries, keys], between the two products of attention. It keeps the padded shape."""

    queries: str
    keys: str
    #: Where one of these hides a key, the score is hugely negative, or after the softmax, zero.
    terms: tuple[Term, ...] = ()
    are_weights: bool = False


@dataclass(frozen=True)
class Routing:
    """What a `sort` tells of the rows' order. Its values differ when packed, and serve only to route rows."""

    order: Node
    #: "permutation", "counts" or "offsets".
    role: str
    #: The axis into which a permutation points.
    axis: Axis = ()


Form = Packed | Scores | Routing


class Attention(NamedTuple):
    """A place where positions meet. Without terms, every query may see every key."""

    node: Node
    queries: str
    keys: str
    terms: tuple[Term, ...]
    #: The terms are all that is added to the scores.
    is_whole: bool = False
    #: By the flag of `scaled_dot_product_attention`, and so without terms.
    is_causal: bool = False
