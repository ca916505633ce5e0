"""Batch normalisation in training, within one process or across ranks."""

from __future__ import annotations

from hyperacc.ops.core.operator import Operator
from hyperacc.ops.layers.syncbn.layer import SyncBatchNorm

__all__ = ["SyncBatchNorm"]

#: One rank's arithmetic, as the self-test runs it: `(x - mean) / sqrt(variance + eps) * weight + bias`,
#: with the mean and the biased variance of each channel (axis 1). Layers put collectives between its steps.
_operator = Operator("batch_norm", __name__, "Tensor x, Tensor? weight, Tensor? bias, float eps", stash=1)
