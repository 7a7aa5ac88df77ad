"""Forked processes, and a core that another process wants."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest
from servers import PACKAGE, Server
from support import group, tokens

import attnd


@pytest.mark.parametrize("scene", ["blocking", "sharded", "asyncio", "buffers"])
def test_a_forked_process_is_refused_and_disturbs_nothing(server: Server, scene: str) -> None:
    program = str(PACKAGE / "tests/forks.py")
    subprocess.run([sys.executable, program, scene, server.address], check=True, timeout=120)


def test_polling_does_not_give_a_busy_core_away_at_each_step(own_server: Server) -> None:
    """A yield to another process counts as an involuntary switch, and a sleep does not."""
    steps, (q, k, v), cores = 400, tokens(0, 1), os.sched_getaffinity(0)

    def switches(poll_seconds: float) -> int:
        with attnd.Client(own_server.address, poll_seconds=poll_seconds) as client:
            pool = client.create_pool([group()], "f32", owner="caller")
            tables = attnd.Tables(np.zeros((1, 1), np.int32), np.zeros(1, np.int32))
            batch = pool.batch([attnd.StepSequence(1, keys=1)], {0: tables})
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
            for _ in range(steps):
                pool.step(batch, 0, q, k, v)
            return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw - before

    for thread in os.listdir(f"/proc/{own_server.process.pid}/task"):
        os.sched_setaffinity(int(thread), {max(cores)})  # A yield to the server must not count.
    os.sched_setaffinity(0, {min(cores)})
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        assert switches(0.001) < switches(0) + steps / 2
    finally:
        spinner.kill()
        spinner.wait()
        os.sched_setaffinity(0, cores)
