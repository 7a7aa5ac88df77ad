"""Offers a server ten times the calls that it can serve, and checks that it goes on serving."""

import argparse
import json
from typing import Any

from harness import MIB, Server, serve
from report import conclude, mib, print_header, print_row
from usage import cpu_seconds, host_bytes
from vitals import Vitals, metric

FACTOR = 10


def totals_of(server: Server) -> dict[str, float]:
    return {
        "gflops": metric(server, "attnd_flops_total") / 1e9,
        "busy": metric(server, "attnd_stage_duration_seconds_sum", 'stage="kernel"'),
        "cores": cpu_seconds(server),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `attnctl bench serve`."
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-threads", default="1", help="leave cores for gRPC and the clients")
    parser.add_argument("--seconds", default="30", help="of each run")
    parser.add_argument("--clients", type=int, default=48, help="well above what the queue holds")
    parser.add_argument("--queue-mib", type=int, default=32)
    parser.add_argument("--pool-mib", type=int, default=200, help="the clients' pool takes 192")
    parser.add_argument("--seq", default="16K")
    options, flags = parser.parse_known_args()
    # A refusal costs the bytes of its request, so these are prefills with much work for each byte.
    load = f"--batch 1 --heads 1 --tokens 0 --layers 1 --seq {options.seq} --check 0.05".split()
    limits = [
        f"--max-queue-bytes={options.queue_mib}MiB",
        f"--max-pool-bytes={options.pool_mib}MiB",
    ]

    with serve(options.device, "--cpu-threads", options.cpu_threads, *limits) as server:

        def run(name: str, *more: str) -> Any:
            before = totals_of(server)
            result = server.json(
                "bench", "serve", *load, *flags, "--seconds", options.seconds, *more
            )
            refused = sum(result["errors"].values())
            # A full queue favours short prompts, which would flatter a count of calls or tokens.
            totals = {"offered": result["calls"] + refused, "served": result["calls"]}
            totals |= {key: now - before[key] for key, now in totals_of(server).items()}
            rates = {key: total / result["seconds"] for key, total in totals.items()}
            print_row([name, *(f"{x:.2f}" for x in rates.values()), json.dumps(result["errors"])])
            return result | rates

        # The allowance that docs/server.md gives, with messages as large as the queue.
        cap = host_bytes(server, "VmRSS") + (4 * options.queue_mib + 64) * MIB
        cap += options.pool_mib * MIB if options.device == "cpu" else 0
        # The share of time in kernels tells a starved device from a slowed one.
        titles = ["Offered/s", "Served/s", "GFLOP/s", "In kernels", "Server's cores"]
        print_header(["Load", *titles, "Errors"])
        with Vitals(server) as vitals:
            peak = run("3 clients in a closed loop", "--clients", "3")
            # A few calls find no client free, so it aims a little higher.
            rate = 1.1 * FACTOR * peak["calls_per_s"]
            over = run("open loop", "--clients", str(options.clients), "--rate", f"{rate:.3f}")
        most = host_bytes(server, "VmHWM")

    factor = over["offered"] / peak["calls_per_s"]
    kept = over["gflops"] / peak["gflops"]
    conclude(
        [
            (factor >= FACTOR, f"the load was {factor:.1f} times the peak"),
            (list(over["errors"]) == ["RESOURCE_EXHAUSTED"], f"the errors were {over['errors']}"),
            (kept >= 0.9, f"it kept {kept:.1%} of its peak throughput"),
            (most <= cap, f"its memory peaked at {mib(most)}, and may be {mib(cap)}"),
            vitals.verdict(),
        ]
    )


if __name__ == "__main__":
    main()
