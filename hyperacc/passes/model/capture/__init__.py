"""The one capture of a model's blocks, which every feature that changes a block builds on.

A call of a block goes through these steps:

1. Each `BlockPass` says whether it has a use for the graph. If none has, the block runs as it is.
2. Dynamo captures the block. Its guards and the block's Python side effects stay outside the graph.
3. The passes transform the graph, in the order of their rows in the table of features.
4. A backend runs it: `compile`'s if that feature acts, or else the graph itself with our fused operators.

A new transformation is a subclass of `BlockPass` in a file of its own, and a row in `options/table.py`.
"""

from hyperacc.passes.model.capture.calls import BlockPass, Call, Proceed
from hyperacc.passes.model.capture.graph import Graph, Run
from hyperacc.passes.model.capture.method import Cause, Obstacle

__all__ = ["BlockPass", "Call", "Cause", "Graph", "Obstacle", "Proceed", "Run"]
