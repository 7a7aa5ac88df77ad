"""Runs clients that cancel, stall, vanish and are killed, and checks what is left of the server."""

import argparse
import json
import random
import signal
import statistics
import subprocess
import time

from bench.lib.harness import MIB, Server, serve
from bench.lib.report import conclude, mib
from bench.lib.usage import gpu_bytes
from bench.load.vitals import Vitals, metric

MISCHIEF = ["--cancel", "0.02", "--stall", "0.02", "--vanish", "0.01"]
HELD = ["pool_used_pages", "pool_bytes", "sequences", "leases", "queue_bytes", "queue_depth"]


def kill_one(server: Server, flags: list[str]) -> bool:
    """Kills a few clients in mid-call, half the time after SIGSTOP. False if they had failed."""
    command = server.command("bench", "serve", "--clients", "2", "--seconds", "60", *flags)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as victim:
        try:
            time.sleep(random.uniform(0.1, 3))
            if random.random() < 0.5:
                victim.send_signal(signal.SIGSTOP)
                time.sleep(random.uniform(0.1, 3))
        finally:
            victim.kill()
    return victim.returncode == -signal.SIGKILL


def still_held(server: Server) -> dict[str, float]:
    """Waits for the leases of the killed clients to expire."""
    end = time.monotonic() + 30
    while True:
        held = {name: value for name in HELD if (value := metric(server, f"attnd_{name}"))}
        if not held or time.monotonic() > end:
            return held
        time.sleep(0.5)


def flatness(name: str, samples: list[int]) -> tuple[bool, str]:
    """The first quarter warms up. Killed clients' pools come and go, so it compares medians."""
    quarter = max(len(samples) // 4, 1)
    early = statistics.median(samples[quarter : 2 * quarter] or samples)
    late = statistics.median(samples[-quarter:])
    text = f"{name} was {mib(early)} in the second quarter, and {mib(late)} in the last"
    return late <= 1.05 * early + 16 * MIB, text


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `attnctl bench serve`."
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--clients", type=int, default=32)
    options, flags = parser.parse_known_args()
    load = ["--clients", str(options.clients), "--seconds", str(options.seconds), "--json"]
    kills: list[bool] = []
    on_gpu: list[int] = []
    with serve(options.device) as server:
        command = server.command("bench", "serve", *load, *MISCHIEF, *flags)
        with (
            Vitals(server) as vitals,
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as clients,
        ):
            end = time.monotonic() + options.seconds
            while clients.poll() is None and time.monotonic() < end:
                kills.append(kill_one(server, flags))
                if options.device.startswith("cuda"):
                    on_gpu.append(gpu_bytes(options.device))
            resident = list(vitals.resident)
            report = clients.communicate()[0]
        if not report:
            raise SystemExit("the clients did not start")
        held = still_held(server)
    print(report, end="")
    result = json.loads(report)
    mischief = {name: result[name] for name in ("cancelled", "stalled", "vanished")}
    mischief["killed"] = sum(kills)
    conclude(
        [
            (clients.returncode == 0 and all(kills), "no client failed of itself"),
            (all(mischief.values()), ", ".join(f"{n} {name}" for name, n in mischief.items())),
            (result["wrong"] == 0, f"{result['wrong']} of {result['checked']} results were wrong"),
            (result["leaked_pages"] == 0, f"{result['leaked_pages']} pages were left in the pool"),
            (not held, f"the server still holds {held or 'nothing'}"),
            flatness("resident memory", resident),
            *([flatness("GPU memory", on_gpu)] if on_gpu else []),
            vitals.verdict(),
        ]
    )


if __name__ == "__main__":
    main()
