"""Draws tables: speeds as pairs of bars, and shares as a map."""

import math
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


def draw_map(
    shares: Sequence[Sequence[float]],
    queries: Sequence[str],
    keys: Sequence[str],
    title: str,
    path: str,
) -> None:
    """`shares` has a row for each of `keys`, from 0 to 1. NaN leaves a cell empty."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.42 * len(keys)), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    for y, row in enumerate(shares):
        for x, share in enumerate(row):
            label = "" if math.isnan(share) else f"{share:.0%}"
            colour = "white" if share > 0.55 else "black"
            axes.text(x, y, label, ha="center", va="center", fontsize=8, color=colour)
    axes.set_xticks(range(len(queries)), queries)
    axes.set_yticks(range(len(keys)), keys)
    axes.set(title=title, xlabel="Queries", ylabel="Keys")
    figure.savefig(path)
