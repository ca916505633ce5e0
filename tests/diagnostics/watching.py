from hyperacc.diagnostics.control import Diagnostics
from hyperacc.options import resolve


def watched_loop():
    """The process's one loop, which every entry point sees, or None."""
    return Diagnostics(resolve()).loop
