"""The `hyperacc` logger and its line format."""

import logging
import sys

from hyperacc.runtime import ranks


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        place = ranks.current()
        record.place = f"{place.rank}|{place.world_size}"
        try:
            # Looked up each time, because progress bars and notebooks replace sys.stderr.
            sys.stderr.write(self.format(record) + "\n")
        except (OSError, ValueError, AttributeError):
            self.handleError(record)


_handler = _Handler()
_handler.setFormatter(
    logging.Formatter(
        "%(asctime)s - RANK %(place)s - %(name)s - %(levelname)s - %(message)s", "%Y-%m-%d %H:%M:%S"
    )
)
logger = logging.getLogger("hyperacc")
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False


class _Fallbacks:
    """Warns of a run's first few fallbacks. A model may have one for each block, and the report has all."""

    _MOST = 3

    def __init__(self) -> None:
        self.count = 0

    def warn(self, feature: str, reason: str) -> None:
        self.count += 1
        last = " (further fallbacks are only in the report)" if self.count == self._MOST else ""
        logger.log(
            logging.WARNING if self.count <= self._MOST else logging.DEBUG, "[%s] %s%s", feature, reason, last
        )


fallbacks = _Fallbacks()
