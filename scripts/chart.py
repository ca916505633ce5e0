"""Draws the chart from `hyperacc bench steps --json FILE`: `scripts/chart.py FILE docs/speed.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

BARS = {"expert": ("an expert's rewrite", "#9aa5b5"), "callback": ("hyperacc, with one line", "#1667d9")}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    speedups = {(row["workload"], row["contender"]): row["speedup"] for row in rows}
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(11, 3), layout="constrained")
    for offset, (contender, (label, colour)) in zip((-0.21, 0.21), BARS.items(), strict=True):
        measured = [i for i, name in enumerate(workloads) if (name, contender) in speedups]
        heights = [speedups[workloads[i], contender] for i in measured]
        bars = axes.bar([i + offset for i in measured], heights, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=7, rotation=90, padding=2)
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
    axes.set_xticks(range(len(workloads)), workloads, fontsize=8, rotation=30, ha="right")
    axes.set_ylabel("speed-up over stock PyTorch")
    axes.margins(x=0.01, y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())["steps"], Path(sys.argv[2]))
