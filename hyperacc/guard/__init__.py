"""Makes each replacement prove itself where it runs."""

from hyperacc.guard.guard import Guard, Policy

__all__ = ["Guard", "Policy"]
