"""Draws the rows of `versus_llama_cpp` as an SVG."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables import Record

COLORS = ("#2563eb", "#9ca3af", "#4b5563", "#d1d5db")  # Ours, then the peers'.
LIMIT = "#dc2626"


def draw(rows: list[Record]) -> Figure:
    """Each row has its own scale, on which llama.cpp is 1."""
    figure = Figure(figsize=(10, 1.2 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        rates = {name: statistics.median(rounds) for name, rounds in row["rates"].items()}
        ours, theirs = rates["tokenmill"], rates["llama.cpp"]
        height = 0.8 / len(rates)
        for index, ((name, rate), color) in enumerate(zip(rates.items(), COLORS, strict=False)):
            middle = place - 0.4 + (index + 0.5) * height
            bar = axes.barh(middle, rate / theirs, 0.95 * height, color=color, label=name)
            axes.bar_label(bar, [f"{rate:,.{int(rate < 50)}f}"], padding=3, fontsize=8)
        if row["share_of_limit"]:
            limit = ours / theirs / row["share_of_limit"]
            label = "the limit of memory bandwidth"
            axes.vlines(limit, place - 0.4, place + 0.4, color=LIMIT, label=label)
    axes.set_yticks(range(len(rows)), [row["cells"][0] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Times llama.cpp's rate. The labels are tokens a second.")
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    unique = dict(zip(labels, handles, strict=True))
    figure.legend(unique.values(), unique, loc="outside upper center", ncols=4, frameon=False)
    return figure


def save(rows: list[Record], path: Path) -> None:
    # With a fixed salt and no date, the same rows give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        draw(rows).savefig(path, metadata={"Date": None})
