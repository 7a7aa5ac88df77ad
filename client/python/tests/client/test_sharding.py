"""One cache over three servers, against the same cache on one."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from servers import Cluster, eventually
from support import CAUSAL, assert_close, group, normal, reference, tokens

import attnd
from attnd import StepSequence

AnyPool = attnd.Pool | attnd.ShardedPool


@pytest.fixture
def servers(cluster: Cluster, regions: bool) -> Iterator[list[attnd.Client]]:
    with attnd.Client(cluster.target, regions=regions) as client:
        yield client.servers()


def random_options(random: np.random.Generator, heads: int) -> attnd.AttentionOptions:
    every: dict[str, Any] = {
        "causal": True,
        "window_left": random.integers(30),
        "window_right": random.integers(5),
        "chunk": random.choice([3, 4, 5, 8, 13, 50]),
        "softcap": 2.0,
        "alibi_slopes": random.random(heads),
        "sinks": random.standard_normal(heads),
    }
    return attnd.AttentionOptions(**{k: v for k, v in every.items() if random.random() < 0.4})


def converse(pool: AnyPool, seed: int) -> list[Any]:
    """Ragged steps with every option, forks and truncation, all drawn from `seed`."""
    random = np.random.default_rng(seed)
    lengths = dict.fromkeys(pool.create_sequences(3), 0)
    results: list[Any] = []
    for turn in range(10):
        sequences = []
        for handle, length in lengths.items():
            queries, appended = int(random.integers(6)), int(random.integers(9))
            lengths[handle] += appended
            one = StepSequence(queries, sequence=handle, position=length, appended=appended)
            if random.random() < 0.3:
                one.mask = random.random((queries, random.integers(lengths[handle] + 1))) < 0.7
            if random.random() < 0.2:
                one.query_position = int(random.integers(-5, lengths[handle] + 5))
            sequences.append(one)
        batch = pool.batch(sequences)
        rows = sum(s.appended or 0 for s in sequences)
        shapes = (sum(s.queries for s in sequences), 8, 16), (rows, 4, 16), (rows, 4, 16)
        q, k, v = normal(seed + turn, *shapes)
        first = pool.step(batch, 0, q, k, v, random_options(random, 8), want_lse=True)
        pool.append(batch, 1, v, k)
        second = pool.step(batch, 1, q, None, None, random_options(random, 8), out=q.copy())
        results += first.out, first.lse, second.out
        handles = list(lengths)
        chosen = handles[random.integers(len(handles))]
        if turn % 4 == 1:
            lengths[pool.fork([chosen])[0]] = lengths[chosen]
        if turn % 3 == 2:
            lengths[chosen] = int(random.integers(lengths[chosen] + 1))
            pool.truncate([chosen], [lengths[chosen]])
    assert [s.lengths for s in pool.inspect_sequences(lengths)] == [
        [n, n] for n in lengths.values()
    ]
    return results


@pytest.mark.parametrize("range_tokens", [None, 1, 8, 15])
@pytest.mark.parametrize("window_left", [None, 9])
def test_matches_one_server(
    servers: list[attnd.Client], range_tokens: int | None, window_left: int | None
) -> None:
    groups = [
        group(2, 200, kv_heads=4, window_left=window_left, rewind_tokens=99 if window_left else 0)
    ]
    if range_tokens is None:
        sharded = attnd.shard_by_heads(servers, groups, "f32")
    else:
        sharded = attnd.shard_by_keys(servers, groups, "f32", range_tokens)
    with sharded, servers[0].create_pool(groups, "f32") as single:
        seed = (range_tokens or 0) * 100 + (window_left or 0)
        for got, expected in zip(converse(sharded, seed), converse(single, seed), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def test_a_window_frees_pages_as_it_crosses_ranges(servers: list[attnd.Client]) -> None:
    q, k, v = tokens(0, 100)
    options = attnd.AttentionOptions(causal=True, window_left=5)
    with attnd.shard_by_keys(servers, [group(pages=4, window_left=5)], "f32", 24) as pool:
        (one,) = pool.create_sequences(1)
        for at in range(100):
            batch, new = pool.batch([StepSequence(1, sequence=one, position=at)]), slice(at, at + 1)
            out = pool.step(batch, 0, q[new], k[new], v[new], CAUSAL).out
            assert_close(out, reference(q[new], k[: at + 1], v[: at + 1], options)[0])


def test_a_truncate_that_one_window_refuses_changes_nothing(servers: list[attnd.Client]) -> None:
    q, k, v = tokens(6, 30)
    with attnd.shard_by_keys(servers, [group(window_left=2)], "f32", 20) as pool:
        (one,) = pool.create_sequences(1)
        for at in range(0, 30, 5):
            batch, new = pool.batch([StepSequence(5, sequence=one, position=at)]), slice(at, at + 5)
            pool.step(batch, 0, q[new], k[new], v[new], CAUSAL)
        with pytest.raises(attnd.FailedPrecondition, match="has freed"):
            pool.truncate([one], [3])
        assert pool.inspect_sequences([one])[0].lengths == [30]
        pool.truncate([one], [18])
        assert pool.inspect_sequences([one])[0].lengths == [18]
        assert [shard.inspect().sequences for shard in pool.shards] == [1] * 3


def test_a_step_too_large_for_its_shards_messages(servers: list[attnd.Client]) -> None:
    q, k, v = normal(1, *[(700, 3, 512)] * 3)
    groups = [group(pages=200, dim=512, kv_heads=3)]
    expected = reference(q, k, v, CAUSAL)[0]
    for pool in (
        attnd.shard_by_heads(servers, groups, "f32"),
        attnd.shard_by_keys(servers, groups, "f32", 250),
    ):
        with pool, pool.create_sequences(1) as (one,):
            batch = pool.batch([StepSequence(700, sequence=one)])
            assert_close(pool.step(batch, 0, q, k, v, CAUSAL).out, expected)


def test_a_callers_pool_by_heads_keeps_each_heads_scales(servers: list[attnd.Client]) -> None:
    groups = [
        group(2, dim=1, kv_heads=4, key_scales=[1] * 8, value_scales=[1, 1, 1, 1, 1, 2, 4, 8])
    ]
    with attnd.shard_by_heads(servers, groups, "int8", owner="caller") as pool:
        tables = attnd.Tables(np.array([[3]]), np.array([12]))
        large = np.full((1, 4, 1), 5000, np.float32)
        result = pool.step(
            pool.batch([StepSequence(1, keys=1)], {0: tables}), 1, large, large, large
        )
        assert result.out.ravel().tolist() == [127, 254, 508, 1016]


def test_a_step_that_one_server_refuses_changes_nothing(servers: list[attnd.Client]) -> None:
    q, k, v = tokens(2, 13)
    with attnd.shard_by_keys(servers, [group(2, pages=1)], "f32", 4) as pool:
        (one,) = pool.create_sequences(1)
        with pytest.raises(attnd.ResourceExhausted, match=servers[2].address):
            pool.step(pool.batch([StepSequence(13, sequence=one)]), 0, q, k, v)
        with pytest.raises(attnd.FailedPrecondition):  # A gap.
            pool.append(pool.batch([StepSequence(1, sequence=one, position=4)]), 0, k[:1], v[:1])
        assert [shard.inspect().free_pages for shard in pool.shards] == [[1]] * 3
        with pytest.raises(attnd.FailedPrecondition, match="a layer has 0 tokens"):
            pool.truncate([one], [1])
        pool.release([one])
        with pytest.raises(attnd.CacheLost):
            pool.fork([one])


def test_refuses_what_it_cannot_deal(servers: list[attnd.Client]) -> None:
    with pytest.raises(attnd.InvalidArgument, match="kv_heads is 2, but must be at least 3"):
        attnd.shard_by_heads(servers, [group()], "f32")
    with pytest.raises(attnd.InvalidArgument, match="range_tokens is 0"):
        attnd.shard_by_keys(servers, [group()], "f32", 0)
    q, k, v = tokens(3, 2)
    with attnd.shard_by_keys(servers, [group()], "f32", 1) as pool:
        (one,) = pool.create_sequences(1)
        for sequence, keys, words in [
            (StepSequence(2, sequence=one, position=-1), k, "position is -1"),
            (StepSequence(2, sequence=one, appended=3), k, "take 3 rows of k"),
            (StepSequence(2, sequence=one, mask=np.ones((2, 3), bool)), k, "at most 2"),
            (StepSequence(2, sequence=one), q, "k has 4 heads"),
        ]:
            with pytest.raises(attnd.InvalidArgument, match=words):
                pool.step(pool.batch([sequence]), 0, q, keys, keys)
        with pytest.raises(attnd.InvalidArgument, match="another pool"):
            pool.step(pool.shards[0].batch([]), 0, q, k, v)
        options = attnd.AttentionOptions(batch_invariant=True, sinks=[0] * 4)
        with pytest.raises(attnd.Unsupported, match="batch_invariant with sinks"):
            pool.step(pool.batch([StepSequence(2, sequence=one)]), 0, q, k, v, options)


def test_servers_step_at_once_and_a_dead_one_loses_the_cache(own_cluster: Cluster) -> None:
    q, k, v = tokens(4, 12)
    with attnd.Client(own_cluster.target, regions=False, reconnect_seconds=0.2) as client:
        pool = attnd.shard_by_keys(client.servers(), [group()], "f32", 4)
        (one,) = pool.create_sequences(1)
        batch = pool.batch([StepSequence(12, sequence=one)])
        first = own_cluster.servers[0]
        with ThreadPoolExecutor() as threads, first.frozen():
            waiting = threads.submit(pool.step, batch, 0, q, k, v)
            eventually(lambda: pool.shards[2].inspect().free_pages == [63])
        assert_close(waiting.result().out, reference(q, k, v)[0])
        pool.truncate([one], [0])
        with first.frozen(), pytest.raises(attnd.DeadlineExceeded, match="truncate"):
            pool.step(batch, 0, q, k, v, timeout=0.3)
        pool.truncate([one], [0])
        assert_close(pool.step(batch, 0, q, k, v, CAUSAL).out, reference(q, k, v, CAUSAL)[0])
        own_cluster.servers[1].kill()
        with pytest.raises(attnd.CacheLost, match="cache lost"):
            pool.step(batch, 0, q)


def test_asyncio(cluster: Cluster) -> None:
    q, k, v = tokens(5, 12)

    async def main() -> None:
        async with attnd.aio.Client(cluster.target) as client:
            servers = await client.servers()
            for pool in (
                await attnd.aio.shard_by_heads(servers[:2], [group()], "f32"),
                await attnd.aio.shard_by_keys(servers, [group()], "f32", 5),
            ):
                async with pool, await pool.create_sequences(1) as (one,):
                    batch = pool.batch([StepSequence(12, sequence=one)])
                    result = await pool.step(batch, 0, q, k, v, CAUSAL)
                    assert_close(result.out, reference(q, k, v, CAUSAL)[0])

    asyncio.run(main())
