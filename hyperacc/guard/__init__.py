"""Makes each replacement prove itself where it runs."""

from hyperacc.guard.guard import Call, Guard
from hyperacc.guard.policy import Policy

__all__ = ["Call", "Guard", "Policy"]
