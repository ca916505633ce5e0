"""The parts of README.md and docs/benchmarks.md that follow from the benchmark's JSON.

A page marks each with `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a function of this file.
"""

import re
import statistics
import textwrap
from collections.abc import Iterable
from typing import Any

from hyperacc.tools.bench import tables
from hyperacc.tools.bench.steps import WARM_UP

Results = dict[str, Any]

RIVALS = {"expert": "the expert", "trl": "TRL", "liger": "Liger-Kernel", "compile": "`torch.compile`"}
#: More memory than this share of stock's is listed as a loss. The layout of the heap alone moves it as much.
MORE_MEMORY = 1.05


def _workloads(results: Results) -> dict[str, dict[str, tables.Row]]:
    """The rows of training steps, by workload and contender."""
    found: dict[str, dict[str, tables.Row]] = {}
    for row in results["steps"]:
        found.setdefault(row["workload"], {})[row["contender"]] = row
    return found


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _as_printed(kind: str, results: Results) -> str:
    """The table that `hyperacc bench` prints, without the columns that are empty."""
    rows = [{title: cell(row) for title, cell in tables.COLUMNS[kind].items()} for row in results[kind]]
    header = [title for title in tables.COLUMNS[kind] if any(row[title] for row in rows)]
    table = _table(header, ([row[title] for title in header] for row in rows))
    return re.sub(r"(?<=\d)x\b", "\N{MULTIPLICATION SIGN}", table)


def _times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False, break_long_words=False)


def headline(results: Results) -> str:
    ours = [rows["callback"] for rows in _workloads(results).values()]
    stock, expert = (statistics.median(r[key] for r in ours) for key in ("speedup", "against_expert"))
    behind, machine = sum(row["against_expert"] < 1 for row in ours), results["machine"]
    return _paragraph(
        f"A training step is **{_times(expert)} as fast as after an expert's rewrite**, and {_times(stock)} "
        f"as fast as in stock PyTorch. These are medians of {len(ours)} float32 workloads after warm-up, on "
        f"{machine['threads']} CPU cores ({machine['processor']}). The expert is ahead in {behind} of them."
    )


def machine(results: Results) -> str:
    found = results["machine"]
    packages = ("hyperacc", "torch", "lightning", "transformers", "peft", "trl")
    versions = ", ".join(f"{name} {found[name]}" for name in packages if name in found)
    return _paragraph(
        f"Measured on {found['threads']} CPU cores ({found['processor']}, {found['kernels']} kernels, MKL: "
        f"{found['mkl']}), with {versions}."
    )


def speed(results: Results) -> str:
    workloads = _workloads(results)
    rivals = [name for name in RIVALS if any(name in rows for rows in workloads.values())]

    def cells(name: str, rows: dict[str, tables.Row]) -> list[str]:
        ours, (low, high) = rows["callback"], rows["callback"]["quartiles"]
        return [
            f"`{name}`",
            f"{rows['stock']['seconds'] * 1e3:.4g}",
            *(_times(rows[rival]["speedup"]) if rival in rows else "" for rival in rivals),
            f"**{_times(ours['speedup'])}** ({low:.2f}\N{EN DASH}{high:.2f})",
            _times(ours["against_expert"]),
        ]

    titles = [RIVALS[name].replace("the expert", "Expert") for name in rivals]
    header = ["Workload", "Stock, ms", *titles, "hyperacc (quartiles)", "hyperacc against the expert"]
    return _table(header, (cells(*item) for item in workloads.items()))


def start_up_and_memory(results: Results) -> str:
    def cells(name: str, rows: dict[str, tables.Row]) -> list[str]:
        stock, expert, ours = (rows[who] for who in ("stock", "expert", "callback"))
        compiled = rows.get("compile")
        return [
            f"`{name}`",
            *(f"{row['start_up_seconds']:.1f}" if row else "" for row in (stock, ours, compiled)),
            _times(ours["all_steps_speedup"]),
            *(f"{row['peak_bytes'] / 2**20:.0f}" for row in (stock, expert, ours)),
            f"{ours['loss_gap']:.0e}",
        ]

    header = ["Workload", "Start-up, s: stock", "hyperacc", "`torch.compile`"]
    header += [f"Speed-up over all {WARM_UP + results['settings']['turns']} steps"]
    header += ["Peak memory, MB: stock", "expert", "hyperacc", "Loss gap"]
    return _table(header, (cells(*item) for item in _workloads(results).items()))


def losses(results: Results) -> str:
    """Every comparison that hyperacc lost."""
    workloads = _workloads(results)
    ours = {name: rows["callback"] for name, rows in workloads.items()}
    speeds = {"A step is slower than in stock": {name: row["speedup"] for name, row in ours.items()}}
    for rival, title in RIVALS.items():
        speeds[f"A step is slower than with {title}"] = {
            name: row["against_expert"]
            if rival == "expert"
            else row["speedup"] / workloads[name][rival]["speedup"]
            for name, row in ours.items()
            if rival in workloads[name]
        }
    speeds["So short a run is slower than stock's, with its start-up"] = {
        name: row["all_steps_speedup"] for name, row in ours.items()
    }
    for key, title in (("against_eager", "eager PyTorch"), ("against_compile", RIVALS["compile"])):
        speeds[f"An operator is slower than {title}"] = {
            f"{row['operator']}, {row['dtype']}": row[key] for row in results["operators"] if row[key]
        }
    lost = {what: {name: x for name, x in found.items() if x < 1} for what, found in speeds.items()}
    memory = {name: row["peak_bytes"] / workloads[name]["stock"]["peak_bytes"] for name, row in ours.items()}
    lost[f"Peak memory is over {MORE_MEMORY - 1:.0%} above stock's"] = {
        name: ratio for name, ratio in memory.items() if ratio > MORE_MEMORY
    }
    lost[f"An operator's peak memory is over {MORE_MEMORY - 1:.0%} above eager's"] = {
        f"{row['operator']}, {row['dtype']}": row["peak_bytes"] / row["eager_peak_bytes"]
        for row in results["operators"]
        if row["peak_bytes"] > MORE_MEMORY * row["eager_peak_bytes"]
    }
    lines = (
        (what, ", ".join(f"`{name}` {_times(ratio)}" for name, ratio in found.items()))
        for what, found in lost.items()
        if found
    )
    return _table(("Loss", "Where, and hyperacc's ratio"), lines)


def mkl(results: Results) -> str:
    lines = [
        (
            f"`{name}`",
            _times(rows["callback-slow-mkl"]["against_slow_mkl"]),
            _times(rows["stock"]["against_slow_mkl"]),
            _times(rows["callback-slow-mkl"]["speedup"]),
        )
        for name, rows in _workloads(results).items()
        if "callback-slow-mkl" in rows
    ]
    if not lines:
        return "These figures have no such part, because MKL was used as it is installed."
    return _table(("Workload", "Whole gain, as installed", "MKL's fast path alone", "The rest"), lines)


def memory(results: Results) -> str:
    return _as_printed("memory", results)


def costs(results: Results) -> str:
    return _as_printed("costs", results)


def host(results: Results) -> str:
    return _as_printed("host", results)


def operators(results: Results) -> str:
    return _as_printed("operators", results)


PARTS = (headline, machine, speed, start_up_and_memory, losses, mkl, memory, costs, host, operators)


def filled(page: str, results: Results) -> str:
    """The page with each marked part written anew."""
    parts = {part.__name__: part for part in PARTS}
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{parts[found[2]](results)}\n\n{found[3]}",
        page,
        flags=re.S,
    )
