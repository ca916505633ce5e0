"""The host's copies of small tensors that were sent to an accelerator, which can be read without a wait."""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from hyperacc.compat.torch.tensors import version_counter

_MOST_VALUES = 1 << 20
_mirrors = WeakTensorKeyDictionary()


def remember(sent: Tensor, original: Tensor) -> None:
    """Only what has the shape of tokens, labels or a mask is kept."""
    if original.dim() >= 2 and _MOST_VALUES >= original.numel() == original.shape[0] * original.shape[-1]:
        _mirrors[sent] = original.clone(), version_counter(sent)


def mirror_of(sent: Tensor) -> Tensor | None:
    copy, version = _mirrors.get(sent, (None, None))
    return copy if version == version_counter(sent) and not sent.is_inference() else None
