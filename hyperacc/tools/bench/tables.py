"""The benchmarks' rows as Markdown."""

from collections.abc import Callable
from typing import Any

Row = dict[str, Any]


def _cell(key: str, form: str = "{}", unit: float | None = None) -> Callable[[Row], str]:
    def show(row: Row) -> str:
        if (value := row.get(key)) is None:  # rows that an earlier release saved lack the newer keys
            return ""
        return form.format(value if unit is None else value / unit)

    return show


def _times(key: str) -> Callable[[Row], str]:
    return _cell(key, "{:.2f}x")


def _megabytes(key: str) -> Callable[[Row], str]:
    return _cell(key, "{:.0f}", 2**20)


COLUMNS: dict[str, dict[str, Callable[[Row], str]]] = {
    "operators": {
        "Operator": _cell("operator"),
        "dtype": _cell("dtype"),
        "hyperacc, ms": _cell("seconds", "{:.2f}", 1e-3),
        "Against eager": _times("against_eager"),
        "Against compiled": _times("against_compile"),
        "Against peers": lambda row: ", ".join(f"{who} {x:.2f}x" for who, x in row["against_peers"].items()),
        "Time over floor": _times("over_floor"),
        "Peak, MB": _megabytes("peak_bytes"),
        "Eager's peak, MB": _megabytes("eager_peak_bytes"),
    },
    "steps": {
        "Workload": _cell("workload"),
        "Contender": _cell("contender"),
        "Step, ms": _cell("seconds", "{:.1f}", 1e-3),
        "Speed-up": _times("speedup"),
        "Quartiles": _cell("quartiles", "{0[0]:.2f}-{0[1]:.2f}"),
        "All steps": _times("all_steps_speedup"),
        "Peak, MB": _megabytes("peak_bytes"),
        "Start-up, s": _cell("start_up_seconds", "{:.1f}"),
        "First turn, s": _cell("first_turn_seconds", "{:.1f}"),
        "Loss gap": _cell("loss_gap", "{:.0e}"),
        "Against expert": _times("against_expert"),
        "Against baseline": _times("against_baseline"),
    },
    "memory": {
        "Case": _cell("case"),
        "Contender": _cell("contender"),
        "Peak memory, MB": _megabytes("peak_bytes"),
        "Against stock": _times("against_stock"),
    },
    "costs": {
        "Case": _cell("case"),
        "Contender": _cell("contender"),
        "Seconds": _cell("seconds", "{:.3g}"),
        "Share of the first's time": _cell("share", "{:.2f}"),
        "Peak, MB": _megabytes("peak_bytes"),
        "Note": _cell("note"),
    },
    "host": {
        "Contender": _cell("contender"),
        "Device": _cell("device"),
        "Launches": _cell("launches"),
        "Waits": _cell("waits"),
        "Host, ms": _cell("seconds", "{:.1f}", 1e-3),
        "Against baseline": _times("against_baseline"),
    },
}


def header(kind: str) -> str:
    return f"\n| {' | '.join(COLUMNS[kind])} |\n{'|---' * len(COLUMNS[kind])}|"


def line(kind: str, row: Row) -> str:
    return f"| {' | '.join(cell(row) for cell in COLUMNS[kind].values())} |"
