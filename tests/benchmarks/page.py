"""Writes the measured tables into docs/performance.md and this folder's README, and plots them."""

import json
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import psutil

from asyncrdzv._local.binary import find_etcd
from tests.benchmarks.figures import Table, duration

FILES = PAGE, README = "docs/performance.md", "tests/benchmarks/README.md"
END = "<!-- bench: end -->"
#: The title of the README's table that says where each other table was measured.
MACHINES = "Machines"
PLOT = "assets/performance.svg"

_VERDICTS = {True: "met", False: "missed", None: "no baseline"}


def report(findings):
    """For the terminal: the tables, and how the figures compare."""
    rows = [
        [target.work, target.goal, target.measured, _VERDICTS[target.met]]
        for each in findings
        for target in each.targets
    ]
    ratios = [Table("Ratios", ["Work", "Goal", "Measured", ""], rows)] if rows else []
    tables = [table for each in findings for table in each.tables]
    sections = [f"## {table.title}\n\n{_table(table)}" for table in [*tables, *ratios]]
    return "\n\n".join([f"Measured on {_machine()}.", *sections])


def write(root, findings):
    """Replace each measured table in the file that holds it, and its panel of the plot."""
    texts = {name: (root / name).read_text(encoding="utf-8") for name in FILES}
    listed = _marked(MACHINES).search(texts[README])[0]
    machines = dict(re.findall(r"(?m)^\| (.+) \| (\d.+) \|$", listed))
    tables = [table for each in findings for table in each.tables]
    machines |= dict.fromkeys((table.title for table in tables), _machine())
    for table in [*tables, Table(MACHINES, ["Table", "Measured on"], [*machines.items()])]:
        marked = _marked(table.title)
        text = f"<!-- bench: {table.title} -->\n{_table(table)}\n{END}"
        if holder := next((name for name in FILES if marked.search(texts[name])), None):
            texts[holder] = text.join(marked.split(texts[holder]))
        else:
            texts[README] += f"\n### {table.title}\n\n{text}\n"
    for name, text in texts.items():
        (root / name).write_text(text, encoding="utf-8")

    plot = (root / PAGE).parent / PLOT
    measured = {
        title: {name: timing.median for name, timing in bars.items()}
        for each in findings
        for title, bars in each.panels.items()
    }
    if measured:
        _plot(plot, _plotted(plot) | measured)


def _marked(title):
    return re.compile(f"(?s)<!-- bench: {re.escape(title)} -->.*?{END}")


def _table(table):
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    lines = [
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in rows
    ]
    return "\n\n".join(filter(None, ["\n".join(lines), table.note]))


def _machine():
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    etcd = subprocess.check_output([find_etcd(), "--version"], text=True).split()[2]
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "aetcd", "grpcio"))
    return (
        f"{len(os.sched_getaffinity(0))} cores "
        f"({model[1] if model else platform.machine()}) with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, under Linux: "
        f"Python {platform.python_version()}, {packages}, etcd {etcd}"
    )


def _plotted(path):
    """The panels of an earlier plot, which keeps its numbers in its description."""
    return (
        json.loads(ElementTree.parse(path).findtext(".//{*}description")) if path.exists() else {}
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
        medians = list(bars.values())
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
    metadata = {"Date": None, "Creator": None, "Description": json.dumps(panels)}
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "asyncrdzv"}):
        figure.savefig(path, metadata=metadata)
