"""What the ranks tell each other about a checkpoint, through the process group's store.

There is no collective, because a script may save on its main process alone.
"""

from __future__ import annotations

import collections
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hyperacc.compat.torch.distributed import default_store
from hyperacc.runtime import ranks

_KEY = "hyperacc/checkpoint"
#: How long rank 0 waits for the others' files once it has written its own, and how long they wait for it.
_GRACE, _PATIENCE = 10.0, 1800.0

#: How often this rank has saved to each path.
_saves: collections.Counter[Path] = collections.Counter()
#: The ranks that rank 0 has once waited for in vain.
_absent: set[int] = set()


def _until(condition: Callable[[], bool], seconds: float) -> bool:
    """It polls, because a wait in the store would keep the training thread from using it."""
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds


class Peers:
    """For one checkpoint. Rank 0 publishes it."""

    def __init__(self, target: Path) -> None:
        place = ranks.current()
        self._store: Any = default_store() if place.world_size > 1 and ranks.has_group() else None
        self.rank, self._others = (place.rank, range(1, place.world_size)) if self._store else (0, range(0))
        if self._store:
            _saves[target] += 1
            self._key = f"{_KEY}/{_saves[target]}/{str(target)!a}"
            if self.rank == 0:
                self._store.set(f"{_KEY}/latest", self._key)

    def _is_ready(self, rank: int) -> bool:
        return self._store.check([f"{self._key}/{rank}"])

    def offered(self) -> list[Path]:
        """On rank 0: where the others have written their files."""
        _until(lambda: all(self._is_ready(rank) for rank in self._others if rank not in _absent), _GRACE)
        ready = list(filter(self._is_ready, self._others))
        _absent.update(self._others)
        _absent.difference_update(ready)
        return [Path(os.fsdecode(self._store.get(f"{self._key}/{rank}"))) for rank in ready]

    def announce(self, published: bool) -> None:
        if self._store and self.rank == 0:
            with contextlib.suppress(RuntimeError):
                self._store.set(f"{self._key}/done", "yes" if published else "no")

    def hand_over(self, staged: Path) -> bool:
        """On another rank: offer its files, and wait. True if rank 0 has published the checkpoint."""
        with contextlib.suppress(RuntimeError):  # the store ends with rank 0
            self._store.set(f"{self._key}/{self.rank}", os.fsencode(staged))
            if _until(lambda: self._store.check([f"{self._key}/done"]), _PATIENCE):
                return self._store.get(f"{self._key}/done") == b"yes"
        return False


def wait_for_rank_0() -> None:
    """Also on a rank that had no part in the latest checkpoint."""
    store = default_store() if ranks.has_group() else None
    if store is not None and store.check([f"{_KEY}/latest"]):
        done = f"{store.get(f'{_KEY}/latest').decode()}/done"
        _until(lambda: store.check([done]), _PATIENCE)
