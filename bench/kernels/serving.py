"""Times attnd on the batches that serving stacks send, with a cold cache, against the roofline.

The roofline is the longer of two times: the FLOPs at 800 TFLOP/s, and the least bytes at the copy
bandwidth of this run. The exit status is 1 if a shape was refused, failed or came out wrong.
"""

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.kernels.serving_shapes import SHAPES, Case, Sweep, even, short
from bench.lib.batch import Batch
from bench.lib.bridge import Device
from bench.lib.cache import Pool
from bench.lib.chart import draw_map
from bench.lib.harness import Failure, K
from bench.lib.report import print_header, print_row
from bench.lib.timing import Call, ballast_for, copy_bandwidth, medians, start

TURNS = 7
TOGETHER = 40  # The shapes in one session of the profiler, whose results are in memory at once.
WORST = 15


@dataclass
class Result:
    case: Case
    roofline_us: float
    kernel: str = ""
    error: float | None = None
    us: float | None = None
    failure: str = ""

    @property
    def share(self) -> float:
        return self.roofline_us / self.us if self.us else math.nan

    def cells(self) -> list[str]:
        if self.failure:
            return [*self.case.cells(), f"failed: {self.failure}", "", "", "", ""]
        times = f"{self.us:.1f}", f"{self.roofline_us:.1f}", f"{self.share:.0%}"
        return [*self.case.cells(), self.kernel, *times, f"{self.error:.0e}"]


def print_results(results: Sequence[Result]) -> None:
    shape = ["Work", "Batch, heads", "Queries on keys", "Options"]
    print_header([*shape, "Kernel", "µs", "Roofline µs", "Share", "Error"])
    for result in results:
        print_row(result.cells())


class Bench:
    def __init__(self, options: argparse.Namespace, device: Device) -> None:
        self._options = options
        self._device = device
        self._pool = Pool(options.device)
        self.bandwidth = copy_bandwidth(options.device)
        self._ballast = ballast_for(options.device)

    def _prepare(self, result: Result) -> Call:
        """Runs the case once and checks it."""
        case, options = result.case, self._options
        batch = Batch(case.shape(), options.device, case.variant(), self._pool)
        call = self._device.plan(batch, options.mapping, options.kernel)
        result.kernel = call()
        result.error = batch.check()
        return call

    def _time(self, results: Sequence[Result]) -> None:
        ready = []
        for result in results:
            try:
                ready.append((result, self._prepare(result)))
            except (Failure, RuntimeError) as failure:
                result.failure = str(failure).partition("\n")[0]
        calls = [call for _, call in ready]
        try:
            times = medians(self._options.device, calls, TURNS, self._ballast.sum)
        except (Failure, RuntimeError) as failure:
            for result, _ in ready:
                result.failure = "not timed: " + str(failure).partition("\n")[0]
            return
        for (result, _), seconds in zip(ready, times, strict=True):
            result.us = seconds * 1e6

    def measure(self, cases: Sequence[Case]) -> list[Result]:
        results = [Result(case, case.roofline(self.bandwidth) * 1e6) for case in cases]
        for first in range(0, len(results), TOGETHER):
            self._time(results[first : first + TOGETHER])
        return results

    def _wanted(self, cases: Sequence[Case]) -> list[Case]:
        works = self._options.work
        return [case for case in cases if not works or case.work in works]

    def shapes(self) -> list[Result]:
        results = self.measure(self._wanted(SHAPES))
        print_results(results)
        return results

    def map(self) -> list[Result]:
        options = self._options
        sizes = options.batch, options.heads, options.kv_heads
        places = [(q, k) for k in options.keys for q in options.queries if q <= k]
        results = self.measure([even("map", *sizes, *place) for place in places])
        found = {place: result.share for place, result in zip(places, results, strict=True)}
        shares = [[found.get((q, k), math.nan) for q in options.queries] for k in options.keys]
        queries, keys = ([short(n) for n in axis] for axis in (options.queries, options.keys))
        title = "Share of the roofline: batch {}, {}/{} heads, D = 128, bf16".format(*sizes)
        print(title)
        print_header(["Keys \\ queries", *queries])
        for label, row in zip(keys, shares, strict=True):
            print_row([label, *("" if math.isnan(share) else f"{share:.0%}" for share in row)])
        if failed := [result for result in results if result.failure]:
            print_results(failed)
        if options.chart:
            draw_map(shares, queries, keys, title, options.chart)
        return results

    def random(self) -> list[Result]:
        results = self.measure(self._wanted(Sweep(self._options.seed).draw(self._options.count)))
        timed = [result for result in results if not result.failure]
        failed = [result for result in results if result.failure]
        print_results([*failed, *sorted(timed, key=lambda result: result.share)[:WORST]])
        print()
        print_header(["Work", "Shapes", "Geometric mean", "Minimum", "Under 40%"])
        groups: dict[str, list[float]] = {}
        for result in timed:
            groups.setdefault(result.case.work, []).append(result.share)
        if timed:
            groups["all"] = [result.share for result in timed]
        for work, shares in groups.items():
            summary = f"{statistics.geometric_mean(shares):.1%}", f"{min(shares):.1%}"
            print_row([work, len(shares), *summary, sum(share < 0.4 for share in shares)])
        return results


def main() -> None:
    tables = {"shapes": Bench.shapes, "map": Bench.map, "random": Bench.random}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=tables)
    parser.add_argument("--work", action="append", help="keeps only the rows of this work")
    parser.add_argument("--json", type=Path, help="saves each table's rows, with their full shapes")
    sweep = parser.add_argument_group("random")
    sweep.add_argument("--count", type=int, default=200)
    sweep.add_argument("--seed", type=int, default=0)
    grid = parser.add_argument_group("map")
    grid.add_argument("--chart", help="draws the map to this image file")
    grid.add_argument("--batch", type=int, default=1)
    grid.add_argument("--heads", type=int, default=32)
    grid.add_argument("--kv-heads", type=int, default=8)
    grid.add_argument("--queries", type=int, nargs="+", default=[1 << n for n in range(13)])
    grid.add_argument("--keys", type=int, nargs="+", default=[K << n for n in range(7)])
    options, device = start(parser)
    if min(options.batch, options.heads, options.kv_heads, *options.queries, *options.keys) < 1:
        parser.error("the map's sizes must be positive")
    if options.heads % options.kv_heads:
        parser.error("--heads must be a multiple of --kv-heads")
    bench = Bench(options, device)
    print(f"copy: {bench.bandwidth / 1e9:.0f} GB/s")
    saved = {}
    failures = 0
    for table in options.table or tables:
        print(f"\n{table}")
        results = tables[table](bench)
        failures += sum(bool(result.failure) for result in results)
        saved[table] = [{**asdict(r), "share": r.share if r.us else None} for r in results]
        if options.json:
            options.json.write_text(json.dumps({"copy_bandwidth": bench.bandwidth, **saved}))
    if failures:
        raise SystemExit(f"{failures} of the shapes failed")


if __name__ == "__main__":
    main()
