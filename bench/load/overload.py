"""Offers a server ten times the calls that it can serve, and checks that it goes on serving."""

import argparse
import json
from collections import Counter
from dataclasses import dataclass, field

from bench.lib.harness import MIB, Server, serve
from bench.lib.report import conclude, mib, print_header, print_row
from bench.lib.usage import cpu_seconds, host_bytes
from bench.load.cgroup import can_limit_memory, memory_limit
from bench.load.vitals import Vitals, metric

FACTOR = 10

# The share of time in kernels tells a starved device from a slowed one.
COLUMNS = {
    "offered": "Offered/s",
    "served": "Served/s",
    "gflop": "GFLOP/s",
    "kernel_seconds": "In kernels",
    "cpu_seconds": "Server's cores",
}


def totals_of(server: Server) -> dict[str, float]:
    return {
        # A full queue favours short prompts, which would inflate a count of calls or tokens.
        "gflop": metric(server, "attnd_flops_total") / 1e9,
        "kernel_seconds": metric(server, "attnd_stage_duration_seconds_sum", 'stage="kernel"'),
        "cpu_seconds": cpu_seconds(server),
    }


@dataclass
class Load:
    """The sums of one kind of load over its turns."""

    name: str
    totals: dict[str, float] = field(default_factory=dict)
    errors: Counter[str] = field(default_factory=Counter)

    def run(self, server: Server, *flags: str) -> None:
        before = totals_of(server)
        result = server.json("bench", "serve", *flags)
        turn = {key: now - before[key] for key, now in totals_of(server).items()}
        turn["seconds"] = result["seconds"]
        turn["served"] = result["calls"]
        turn["offered"] = result["calls"] + sum(result["errors"].values())
        rates = (f"{turn[key] / turn['seconds']:.2f}" for key in COLUMNS)
        print_row([self.name, *rates, json.dumps(result["errors"])])
        self.totals = {key: self.totals.get(key, 0) + total for key, total in turn.items()}
        self.errors.update(result["errors"])

    def rate(self, key: str) -> float:
        return self.totals[key] / self.totals["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `attnctl bench serve`."
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-threads", help="for a host whose clients cannot outrun all cores")
    parser.add_argument("--memory-mib", type=int, default=1024, help="the server's cgroup limit")
    parser.add_argument("--seconds", default="20", help="of each turn, whose last call is cut")
    parser.add_argument("--turns", type=int, default=3, help="the loads alternate, as hosts drift")
    parser.add_argument("--clients", type=int, default=60, help="their pool takes 480 MiB")
    parser.add_argument("--seq", default="32K")
    options, flags = parser.parse_known_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    if not can_limit_memory():
        parser.error("limiting the server's memory takes systemd, or root under cgroup v1")
    # These are prefills with much work for each byte, so that few clients can offer the load.
    load = f"--batch 1 --heads 1 --tokens 0 --layers 1 --seq {options.seq} --check 0.05".split()
    load += [*flags, "--seconds", options.seconds]
    threads = ["--cpu-threads", options.cpu_threads] if options.cpu_threads else []
    cap = options.memory_mib * MIB

    with (
        memory_limit(cap) as launcher,
        serve(options.device, *threads, launcher=launcher) as server,
    ):
        print_header(["Load", *COLUMNS.values(), "Errors"])
        peak, over = Load("3 clients in a closed loop"), Load("open loop")
        with Vitals(server) as vitals:
            for _ in range(options.turns):
                peak.run(server, *load, "--clients", "3")
                # Arrivals are random and a few find no client free, so the rate is set higher.
                rate = 1.2 * FACTOR * peak.rate("served")
                over.run(server, *load, "--clients", str(options.clients), "--rate", f"{rate:.3f}")
        most = host_bytes(server, "VmHWM")

    factor = over.rate("offered") / peak.rate("served")
    kept = over.rate("gflop") / peak.rate("gflop")
    conclude(
        [
            (factor >= FACTOR, f"the load was {factor:.1f} times the peak"),
            (list(over.errors) == ["RESOURCE_EXHAUSTED"], f"the errors were {dict(over.errors)}"),
            (kept >= 0.9, f"it kept {kept:.1%} of its peak throughput"),
            (most <= cap, f"its memory peaked at {mib(most)}, in a cgroup of {mib(cap)}"),
            vitals.verdict(),
        ]
    )


if __name__ == "__main__":
    main()
