"""The types in each backend's `forward(outputs, *arguments)` and `backward(grad, stash, needs, ...)`."""

from collections.abc import Sequence

from torch import Tensor

Tensors = Sequence[Tensor]
#: For each tensor argument: whether it needs a gradient, and then that gradient.
Needs = Sequence[bool]
Grads = Sequence[Tensor | None]
