"""Times index lists, Select, caches that hold their own scales, and a bias, with a cold cache.

A time with lists includes resolving them. The roofline is as in serving.py. The exit status is 1
if a shape was refused, failed or came out wrong.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bench.kernels.serving_shapes import PEAK_FLOPS, Case, even, short
from bench.lib.batch import Batch, Lists
from bench.lib.bridge import Device
from bench.lib.cache import Pool
from bench.lib.harness import Failure, K
from bench.lib.report import print_header, print_row
from bench.lib.selection import Selection
from bench.lib.timing import Call, ballast_for, copy_bandwidth, medians, start
from bench.peers.contest import Contest


def mla(batch: int, heads: int, queries: int, keys: int, kv_dtype: str = "") -> Case:
    case = even("", batch, heads, 1, queries, keys)
    return replace(case, dim=576, value_dim=512, page_size=64, kv_dtype=kv_dtype)


def index(batch: int, heads: int, queries: int, keys: int, kv: str = "fp8", page: int = 64) -> Case:
    case = even("", batch, heads, 1, queries, keys)
    return replace(case, value_dim=case.dim, page_size=page, kv_dtype=kv)


def gqa(batch: int, heads: int, kv_heads: int, queries: int, keys: int, **changes: Any) -> Case:
    return replace(even("", batch, heads, kv_heads, queries, keys), **changes)


TOP_2K = Lists(2 * K)
MLA_DECODE = [
    (mla(64, 128, 1, 32 * K, "fp8"), TOP_2K),
    (mla(64, 64, 1, 32 * K, "fp8"), TOP_2K),
    (mla(64, 128, 1, 32 * K, "fp8"), replace(TOP_2K, rising=True)),
    (mla(1, 128, 1, 128 * K, "fp8"), TOP_2K),
    (mla(10, 64, 1, 50_000, "fp8"), TOP_2K),
    (mla(37, 128, 2, 8 * K, "fp8"), TOP_2K),
    (mla(100, 64, 1, 5000, "fp8"), Lists(K)),
    (mla(128, 128, 2, 16 * K, "fp8"), TOP_2K),
    (mla(64, 16, 1, 32 * K, "fp8"), TOP_2K),
]
MLA_PREFILL = [
    (mla(1, 128, 4 * K, 8 * K), TOP_2K),
    (mla(1, 64, 4 * K, 8 * K), TOP_2K),
    (mla(1, 128, 4 * K, 4 * K), replace(TOP_2K, rising=True)),
    (mla(1, 128, 512, 128 * K), TOP_2K),
    (mla(3, 64, 700, 20_000), Lists(K)),
    (mla(1, 128, 2 * K, 32 * K, "fp8"), TOP_2K),
]
# With the count of keys to choose, or the count of blocks, their size and how many are local.
SELECT: list[tuple[Case, tuple[int, ...]]] = [
    *(
        (case, (2 * K,))
        for case in (
            index(16, 64, 1, 128 * K),
            index(16, 64, 1, 128 * K, page=16),
            index(16, 32, 1, 128 * K),
            index(16, 64, 1, 128 * K, kv=""),
            index(16, 64, 2, 128 * K),
            index(1, 64, 1, 128 * K),
            index(1, 64, 1, 8 * K),
            index(64, 64, 1, 4 * K),
            index(64, 64, 1, 32 * K),
            index(23, 32, 1, 20_000, kv="", page=16),
            index(1, 64, 4 * K, 8 * K),
            index(1, 64, 2 * K, 128 * K),
            index(2, 32, 3000, 32 * K, kv="", page=16),
        )
    ),
    (index(16, 4, 1, 128 * K, kv=""), (16, 128, 1)),
    (index(1, 4, 4 * K, 64 * K, kv=""), (16, 128, 1)),
]
SCALES = [
    (gqa(64, 32, 8, 1, 4 * K, kv_dtype="fp8"), "token"),
    (gqa(64, 32, 8, 1, 4 * K, kv_dtype="int8"), "token"),
    (gqa(1, 32, 8, 1, 128 * K, kv_dtype="fp8"), "token"),
    (gqa(37, 64, 4, 4, 3000, kv_dtype="fp8", page_size=64), "token"),
    (gqa(48, 64, 8, 1, 6000, kv_dtype="fp8", dim=64), "token"),
    (gqa(24, 16, 8, 1, 4 * K, kv_dtype="fp8", dim=256), "token"),
    (gqa(16, 32, 4, 1, 8 * K, kv_dtype="fp8", dim=512), "token"),
    (gqa(2, 32, 8, 4 * K, 4 * K, kv_dtype="fp8"), "token"),
    *((mla(64, heads, 1, 4 * K, "fp8"), s) for s in ("token", "record") for heads in (16, 128)),
]
# MiniMax-M3's attention.
BLOCKS = [
    (gqa(batch, 64, 4, queries, keys), Lists(16, block=128, heads=4, rising=True))
    for batch, queries, keys in (
        (64, 1, 32 * K),
        (1, 1, 128 * K),
        (13, 4, 9000),
        (1, 4 * K, 32 * K),
    )
]
BIAS = [
    gqa(8, 32, 32, K, K, dim=64, causal=False, page_size=0),
    gqa(4, 32, 8, 2 * K, 2 * K, page_size=0),
    gqa(64, 32, 8, 1, 4 * K),
]


def listed(batch: Batch) -> int:
    """The keys that one head's lists name, for all queries together."""
    lists = batch.variant.lists
    if lists is None or batch.indices is None:
        return 0
    return int((batch.indices[:, 0] >= 0).sum()) * lists.block


def us(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}"


class Bench:
    def __init__(self, options: argparse.Namespace, device: Device) -> None:
        self._options = options
        self._device = device
        self._pool = Pool(options.device)
        self._ballast = ballast_for(options.device)
        self.bandwidth = copy_bandwidth(options.device)
        self.failures = 0

    def _batch(self, case: Case, **changes: Any) -> Batch:
        variant = replace(case.variant(), **changes)
        return Batch(case.shape(), self._options.device, variant, self._pool)

    def _plan(self, batch: Batch) -> Callable[[], str]:
        return self._device.plan(batch, self._options.mapping, self._options.kernel)

    def _time(self, *calls: Call) -> list[float]:
        return medians(self._options.device, calls, self._options.turns, self._ballast.sum)

    def _against_roofline(self, seconds: float, flops: float, least_bytes: float) -> list[str]:
        roofline = max(flops / PEAK_FLOPS, least_bytes / self.bandwidth)
        return [us(seconds), us(roofline), f"{roofline / seconds:.0%}"]

    def _print(
        self,
        columns: Sequence[str],
        rows: Sequence[tuple[Case, Any]],
        measure: Callable[[Case, Any], list[str]],
    ) -> None:
        print_header(["Batch, heads", "Queries on keys", "Options", *columns])
        for case, detail in rows[: self._options.rows]:
            try:
                cells = measure(case, detail)
            except (Failure, RuntimeError) as failure:
                cells = ["failed: " + str(failure).partition("\n")[0]]
                self.failures += 1
            print_row([*case.cells()[1:], *cells])

    def lists(self, rows: Sequence[tuple[Case, Lists]], peers: Sequence[str]) -> None:
        contest = Contest(self._options.device, peers)

        def measure(case: Case, lists: Lists) -> list[str]:
            batch = self._batch(case, lists=lists, scaling="record" if case.kv_dtype else "fixed")
            call = self._plan(batch)
            outcome = contest.run(batch, call, self._options.turns, self._ballast.sum)
            pairs, keys = listed(batch), sum(case.keys)
            flops = 2 * (case.dim + batch.shape.v_dim) * case.heads * pairs
            least = batch.kv_bytes() * min(1, pairs / keys) + batch.q.nbytes + batch.out.nbytes
            named = short(lists.entries) + f" of {lists.block}" * (lists.block > 1)
            cells = [named + ", rising" * lists.rising, call()]
            cells += self._against_roofline(outcome.ours, flops, least)
            return [*cells, *contest.cells(outcome), f"{batch.check():.0e}"]

        own = ["List", "Kernel", "µs", "Roofline µs", "Share"]
        self._print([*own, *contest.columns(), "Error"], rows, measure)

    def select(self) -> None:
        def measure(case: Case, form: tuple[int, ...]) -> list[str]:
            batch = self._batch(case, scaling="token" if case.kv_dtype else "fixed")
            selection = Selection(batch, *form)
            (seconds,) = self._time(self._device.plan_select(selection))
            selection.check()
            least = batch.kv_bytes() + batch.q.nbytes + selection.indices.nbytes
            chosen = short(selection.count) + f" of {selection.block}" * (selection.block > 0)
            # It has the first of attention's two products.
            return [chosen, *self._against_roofline(seconds, case.flops() / 2, least)]

        self._print(["Choosing", "µs", "Roofline µs", "Share"], SELECT, measure)

    def _against_plain(self, case: Case, **changes: Any) -> list[str]:
        batches = self._batch(case, **changes), self._batch(case)
        calls = [self._plan(batch) for batch in batches]
        changed, plain = self._time(*calls)
        cells = [calls[0](), us(changed), calls[1](), us(plain), f"{plain / changed:.2f}"]
        return [*cells, f"{max(batch.check() for batch in batches):.0e}"]

    def scales(self) -> None:
        self._print(
            ["Scales", "Kernel", "µs", "With fixed scales", "µs", "Speed", "Error"],
            SCALES,
            lambda case, scaling: [scaling, *self._against_plain(case, scaling=scaling)],
        )

    def bias(self) -> None:
        self._print(
            ["Kernel", "µs", "With no bias", "µs", "Speed", "Error"],
            [(case, True) for case in BIAS],
            lambda case, bias: self._against_plain(case, bias=bias),
        )


def main() -> None:
    tables: dict[str, Callable[[Bench], None]] = {
        "mla-decode": partial(Bench.lists, rows=MLA_DECODE, peers=["FlashMLA"]),
        "mla-prefill": partial(Bench.lists, rows=MLA_PREFILL, peers=["FlashMLA"]),
        "select": Bench.select,
        "scales": Bench.scales,
        "blocks": partial(Bench.lists, rows=BLOCKS, peers=[]),
        "bias": Bench.bias,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=tables)
    parser.add_argument("--rows", type=int, help="keeps only so many rows of each table")
    parser.add_argument("--turns", type=int, default=15)
    options, device = start(parser)
    bench = Bench(options, device)
    print(f"copy: {bench.bandwidth / 1e9:.0f} GB/s")
    for table in options.table or tables:
        print(f"\n{table}")
        tables[table](bench)
    if bench.failures:
        raise SystemExit(f"{bench.failures} of the shapes failed")


if __name__ == "__main__":
    main()
