"""Makes each replacement prove itself where it runs."""

from hyperacc.guard.guard import Guard
from hyperacc.guard.policy import Policy

__all__ = ["Guard", "Policy"]
