"""The host's global random generators: Python's, torch's and NumPy's.

Only the libraries that are already imported take part, so nothing here imports torch or NumPy.
"""

import contextlib
import pickle
import random
import sys
import zlib
from collections.abc import Iterator


def global_generators() -> list[object]:
    found = [random.random.__self__]  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        found.append(torch.default_generator)
    if numpy_random := sys.modules.get("numpy.random"):
        found.append(numpy_random.get_state.__self__)
    return found


def seed(number: int) -> None:
    """Seed each global generator. Those of accelerators are left alone."""
    random.seed(number)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(number)
    if numpy_random := sys.modules.get("numpy.random"):
        # The third word keeps NumPy's Mersenne Twister from yielding the same numbers as Python's.
        numpy_random.seed([number % 2**32, number >> 32, 1])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put each global generator back afterwards, whatever the block seeds or draws."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        yield


def fingerprint(*other_states: object) -> int:
    """A checksum of the global generators and of any other states. It changes with each draw."""
    states = [random.getstate(), *other_states]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().tolist())
    if numpy_random := sys.modules.get("numpy.random"):
        states.append(numpy_random.get_state(legacy=False))
    return zlib.crc32(pickle.dumps(states))
