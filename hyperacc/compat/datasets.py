"""The private names of Hugging Face's `datasets`."""

import sys
import types
from typing import Any

from hyperacc.compat import Private

_DATA, _INDICES, _INFO, _SPLIT = (
    Private("datasets", f"Dataset.{name}") for name in ("_data", "_indices", "_info", "_split")
)


class Rows:
    """Unpickles as a table of these rows. Arrow would pickle a slice with all that it is cut from."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __reduce__(self) -> tuple[Any, ...]:
        pyarrow = sys.modules["pyarrow"]
        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, self._table.schema) as writer:
            writer.write_table(self._table.combine_chunks())
        return sys.modules["datasets.table"].InMemoryTable.from_buffer, (sink.getvalue(),)


def split_rows(dataset: Any, indices: list[int]) -> tuple[Any, dict[str, Any]]:
    """Those rows as an Arrow table, and the attributes of a dataset that has only them. May raise."""
    attributes = vars(dataset)
    query = sys.modules["datasets.formatting"].query_table
    rows = query(attributes[_DATA.name], indices, attributes[_INDICES.name])
    info = types.SimpleNamespace(features=attributes[_INFO.name].features)
    return rows, attributes | {
        _DATA.name: Rows(rows),
        _INDICES.name: None,
        _INFO.name: info,
        _SPLIT.name: None,
    }
