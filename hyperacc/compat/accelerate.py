"""Accelerate's private names."""

from hyperacc.compat import Private

_PREPARED = Private("accelerate", "Accelerator._is_accelerate_prepared")


def is_prepared(target: object) -> bool:
    """True for what `prepare` has returned, and for Accelerate's own optimizers and loaders."""
    return bool(_PREPARED.of(target)) or hasattr(target, "gradient_state")
