"""TRL's private names."""

import inspect
from collections.abc import Callable
from types import ModuleType

from hyperacc.compat import Private
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported

#: TRL's fused output layer scores only labelled positions where this is true, and otherwise all of them.
_TAKES_LABELLED_ROWS = Private("trl.trainer.utils", "_use_triton", since="1.21")


def wrap_choice_of_rows(edits: Edits, around: Callable[..., bool]) -> None:
    def patch(module: ModuleType) -> None:
        # In a release that also chooses a kernel by it, another answer would not be safe.
        source = inspect.getsource(module)
        if (
            source.count(f"{_TAKES_LABELLED_ROWS.name}(")
            == source.count(f"compact = {_TAKES_LABELLED_ROWS.name}(")
            == 1
        ):
            edits.wrap(module, _TAKES_LABELLED_ROWS.name, around)

    edits.on_undo(when_imported(_TAKES_LABELLED_ROWS.module, patch))
