"""The generated part of docs/performance.md, and its plot."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil

from asyncrdzv._local.binary import find_etcd
from tests.benchmarks.figures import Table, duration

BEGIN, END = "<!-- make bench: begin -->", "<!-- make bench: end -->"
PLOT = "assets/performance.svg"

_VERDICTS = {True: "met", False: "**missed**", None: "no baseline"}


def markdown(findings, *after_targets):
    rows = [
        [target.work, target.goal, target.measured, _VERDICTS[target.met]]
        for each in findings
        for target in each.targets
    ]
    targets = _table(Table("Targets", ["Work", "Target", "Measured", ""], rows))
    tables = [_table(table) for each in findings for table in each.tables]
    return "\n\n".join([_machine(), targets, *after_targets, *tables])


def write(page, findings):
    before, rest = page.read_text(encoding="utf-8").split(BEGIN)
    images = []
    if panels := {title: bars for each in findings for title, bars in each.panels.items()}:
        _plot(page.parent / PLOT, panels)
        images.append(f"![The medians of the tables below, on a logarithmic scale]({PLOT})")
    text = f"{before}{BEGIN}\n{markdown(findings, *images)}\n{END}{rest.split(END)[1]}"
    page.write_text(text, encoding="utf-8")


def _table(table):
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    lines = [
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in rows
    ]
    return "\n\n".join(filter(None, [f"## {table.title}", "\n".join(lines), table.note]))


def _machine():
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    etcd = subprocess.check_output([find_etcd(), "--version"], text=True).split()[2]
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "aetcd", "grpcio"))
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores "
        f"({model[1] if model else platform.machine()}) with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, under Linux: "
        f"Python {platform.python_version()}, {packages}, etcd {etcd}."
    )


def _plot(path, panels):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [len(bars) + 1 for bars in panels.values()]
    figure = Figure(figsize=(8, 0.21 * sum(heights) + 0.8), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (title, bars) in zip(grid.flat, panels.items(), strict=True):
        names = [name.replace("`", "") for name in bars]
        colors = [
            "#1f6feb" if "asyncrdzv" in name else "#999999" if "floor" in name else "#e8702a"
            for name in names
        ]
        medians = [timing.median for timing in bars.values()]
        drawn = axes.barh(
            names, [(each or 0.01) - 0.01 for each in medians], left=0.01, color=colors
        )
        labels = [duration(each) if each else "failed" for each in medians]
        axes.bar_label(drawn, labels, padding=3, fontsize=8)
        axes.set(xscale="log", xlim=(0.01, 200), ylim=(len(bars) - 0.5, -0.5))
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xticks([0.01, 0.1, 1, 10, 100], ["10 ms", "100 ms", "1 s", "10 s", "100 s"])
    path.parent.mkdir(exist_ok=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "asyncrdzv"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
