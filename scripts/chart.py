"""Draws the chart from `hyperacc bench steps --json FILE`: `scripts/chart.py FILE docs/speed.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

BARS = {
    "compile": ("torch.compile", "#c9ced6"),
    "hand-tuned": ("tuned by hand", "#8593a6"),
    "expert": ("rewritten by an expert", "#56657a"),
    "callback": ("HyperAccCallback()", "#1667d9"),
}

rows = json.loads(Path(sys.argv[1]).read_text())["steps"]
speedups = {(row["workload"], row["contender"]): row["speedup"] for row in rows}
workloads = [name for name in dict.fromkeys(row["workload"] for row in rows) if name != "tiny"]

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
figure, axes = plt.subplots(figsize=(10, 3), layout="constrained")
shown = [contender for contender in BARS if any(row["contender"] == contender for row in rows)]
width = 0.84 / len(shown)
for place, contender in enumerate(shown):
    (label, colour), offset = BARS[contender], place - (len(shown) - 1) / 2
    measured = [i for i, name in enumerate(workloads) if (name, contender) in speedups]
    heights = [speedups[workloads[i], contender] for i in measured]
    bars = axes.bar([i + width * offset for i in measured], heights, 0.93 * width, label=label, color=colour)
    axes.bar_label(bars, fmt="%.2f", fontsize=8)
axes.axhline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
axes.set_xticks(range(len(workloads)), workloads, fontsize=8)
axes.set_ylabel("speed-up over stock")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(ncols=3, frameon=False, loc="upper left")
figure.savefig(sys.argv[2], metadata={"Date": None})
