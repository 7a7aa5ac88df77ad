"""Draws a table of speeds as pairs of bars."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    label: str
    ours: float
    peer: str
    theirs: float


def draw(rows: Sequence[Row], title: str, path: str) -> None:
    from matplotlib.figure import Figure  # Only drawing needs matplotlib.

    figure = Figure(figsize=(8, 1 + 0.42 * len(rows)), dpi=100, layout="constrained")
    axes = figure.subplots()
    peers = ", ".join(dict.fromkeys(row.peer for row in rows))
    for name, speeds, shift, colour in (
        ("attnd", [row.ours for row in rows], -0.2, "#1f6fb5"),
        (peers, [row.theirs for row in rows], 0.2, "#b0b0b0"),
    ):
        places = [index + shift for index in range(len(rows))]
        bars = axes.barh(places, speeds, 0.4, label=name, color=colour)
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=9)
    axes.invert_yaxis()
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)
