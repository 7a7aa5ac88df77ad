"""A server with no flags, in a cgroup that kills it if it takes too much."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cgroup import can_limit_memory, memory_limit
from harness import MIB, serve

import attnd

pytestmark = pytest.mark.skipif(not can_limit_memory(), reason="it cannot make a cgroup here")

TOKENS = 4096
# A narrow window keeps the arithmetic small beside the bytes.
WINDOW = attnd.AttentionOptions(causal=True, window_left=15)


def test_a_full_pool_and_eight_prefills_fit_one_gibibyte():
    q = np.ones((TOKENS, 32, 128), np.float32)
    kv = np.ones((TOKENS, 8, 128), np.float32)
    group = attnd.LayerGroup(
        layers=[0], kv_heads=8, key_dim=128, value_dim=128, page_size=16, pages=15 * TOKENS // 16
    )
    with memory_limit(1024 * MIB) as launcher, serve("cpu", launcher=launcher) as server:

        def prefill(_):
            with attnd.Client(server.address) as own:
                return all((own.attend(q, kv, kv, WINDOW).out == 1).all() for _ in range(2))

        with attnd.Client(server.address) as client, client.create_pool([group], "f32") as pool:
            sequences = pool.create_sequences(15)
            for sequence in sequences:
                pool.append(pool.batch([attnd.StepSequence(TOKENS, sequence=sequence)]), 0, kv, kv)
            assert client.status().devices[0].pool_bytes == 480 * MIB
            with ThreadPoolExecutor(8) as threads:
                assert all(threads.map(prefill, range(8)))


def test_state_of_all_kinds_is_refused_before_it_passes_the_limit():
    q = np.ones((TOKENS, 8, 128), np.float16)
    weight = np.ones((2048, 2048), np.float32)
    group = attnd.LayerGroup(
        layers=[0], kv_heads=8, key_dim=128, value_dim=128, page_size=16, pages=TOKENS // 16
    )
    with (
        memory_limit(512 * MIB) as launcher,
        serve("cpu", launcher=launcher) as server,
        attnd.Client(server.address) as client,
    ):
        kept = []
        with pytest.raises(attnd.ResourceExhausted, match="the server keeps at most"):
            while True:
                kept += [client.upload_weight(weight), pool := client.create_pool([group], "f16")]
                kept += pool.create_sequences(1)
                pool.append(pool.batch([attnd.StepSequence(TOKENS, sequence=kept[-1])]), 0, q, q)
        with ThreadPoolExecutor(8) as threads:
            for result in threads.map(lambda _: client.attend(q, q, q, WINDOW), range(24)):
                assert (result.out == 1).all()
