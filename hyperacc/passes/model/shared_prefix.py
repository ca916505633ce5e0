"""`shared_prefix`: a valid option that merges no rows.

Rows with equal values may still differ in their gradients and in what reads them, so merging needs a proof.
"""

from torch import nn

from hyperacc.passes.base import Declined, Pass


class SharedPrefix(Pass):
    def apply(self, target: nn.Module) -> None:
        self.outcome.count_rows(0, 0)
        raise Declined("this release computes every copy of a prefix")


PASS = SharedPrefix
