"""Times the five steps of NVIDIA's CUDA Tile guide on the Tile kernel, each beside cuDNN."""

import argparse
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend

from bench.lib.batch import Batch
from bench.lib.bridge import Device
from bench.lib.harness import K, Shape
from bench.lib.report import print_header, print_row
from bench.lib.timing import medians, start
from bench.peers.pytorch import attention

SMALL = "64x64"
STEPS = {
    "large-tiles": "large tiles",
    "fast-math": "+ fast math",
    "split-loop": "+ split key loop",
    "longest-first": "+ longest blocks first",
    "tuning": "+ tile tuned per shape",
}


@dataclass(frozen=True)
class Rung:
    label: str
    kernels: Sequence[str]  # The fastest of these is reported.


def rungs(tiles: Sequence[str], off: Sequence[str]) -> list[Rung]:
    """The plain kernel, and then each step that is not `off` on top of those before it."""

    def rung(label: str, taken: Sequence[str]) -> Rung:
        sizes = [tiles[0] if "large-tiles" in taken else SMALL]
        if "tuning" in taken:
            sizes = list(tiles) if "large-tiles" in taken else sizes
        switches = ("fast-math", "split-loop", "longest-first")
        suffix = "".join(f"/no-{step}" for step in switches if step not in taken)
        return Rung(label, [f"tile-{size}{suffix}" for size in sizes])

    steps = [step for step in STEPS if step not in off]
    return [rung("64 x 64 tiles", [])] + [
        rung(STEPS[step], steps[: i + 1]) for i, step in enumerate(steps)
    ]


def fastest(calls: Sequence[Callable[[], str]], device: str, turns: int) -> Callable[[], str]:
    """Chooses in a separate run, so that the reported time is not the best of several."""
    if len(calls) == 1:
        return calls[0]
    times = medians(device, calls, turns)
    return calls[times.index(min(times))]


def measure(
    device: Device, shape: Shape, ladder: Sequence[Rung], options: argparse.Namespace
) -> tuple[list[float], str]:
    """Returns TFLOP/s after each step and for cuDNN, and the last step's kernel."""
    batch = Batch(shape, options.device)
    cudnn = attention(batch, SDPBackend.CUDNN_ATTENTION)
    turns = max(9, min(60, int(3e13 / shape.flops())))
    calls = [
        fastest(
            [device.plan(batch, options.mapping, name) for name in rung.kernels],
            options.device,
            turns,
        )
        for rung in ladder
    ]
    for call in calls:
        batch.out.fill_(torch.nan)
        torch.cuda.synchronize()
        call()
        batch.check()
    times = medians(options.device, [*calls, cudnn], turns)
    return [shape.flops() / seconds / 1e12 for seconds in times], calls[-1]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--off", action="append", default=[], choices=STEPS, help="skips a step")
    parser.add_argument("--seq", type=int, nargs="+", default=[K, 2 * K, 4 * K, 8 * K, 16 * K])
    os.environ["ATTND_TILE_LADDER"] = "1"
    options, device = start(parser)
    # The module lists the tuner's tiles first, and then each tile with steps switched off.
    names = [name for name in device.kernels() if name.startswith("tile-")]
    if not names:
        raise SystemExit(f"this build has no Tile kernels for {options.device}")
    candidates = names[: next(i for i, name in enumerate(names) if "/" in name)]
    ladder = rungs([name.removeprefix("tile-") for name in candidates], options.off)

    shapes = [Shape(4, 32, 32, seq, 128, True, "f16") for seq in options.seq]
    columns, chosen = zip(
        *(measure(device, shape, ladder, options) for shape in shapes), strict=True
    )
    print("\nTFLOP/s (ratio to cuDNN): f16, batch 4, 32 heads, D = 128, causal\n")
    print_header(["Step", *(f"{seq / K:g}K" for seq in options.seq), "Geometric mean"])

    def print_ratios(label: str, row: int, base: int, rates: bool) -> None:
        ratios = [column[row] / column[base] for column in columns]
        cells = [
            f"{column[row]:.0f} ({ratio:.2f})" if rates else f"{ratio:.2f}"
            for column, ratio in zip(columns, ratios, strict=True)
        ]
        print_row([label, *cells, f"{statistics.geometric_mean(ratios):.2f}"])

    for row, rung in enumerate(ladder):
        print_ratios(rung.label, row, -1, rates=True)
    print_row(["cuDNN", *(f"{column[-1]:.0f}" for column in columns), ""])
    print_ratios("last step over first", -2, 0, rates=False)
    print_row(["last step's kernel", *chosen, ""])


if __name__ == "__main__":
    main()
