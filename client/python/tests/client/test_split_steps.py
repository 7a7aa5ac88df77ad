"""A step that goes in several messages, or to several servers, acts as the whole step would."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest
from layers import POSITIONS, Layer
from servers import Cluster, Server, serve
from support import CAUSAL, assert_close, group, tokens

import attnd
from attnd import StepSequence, Tables


@pytest.fixture
def small(small_server: Server) -> Iterator[attnd.Client]:
    with attnd.Client(small_server.address) as client:
        yield client


def state(pool: Any, sequences: list[int]) -> Any:
    held = [(list(s.lengths), list(s.pages)) for s in pool.inspect_sequences(sequences)]
    return held, [list(each.inspect().free_pages) for each in getattr(pool, "shards", [pool])]


def outcome(call: Any, *arguments: Any) -> Any:
    try:
        return call(*arguments).out
    except attnd.Error as error:
        return type(error)


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("seed", range(3))
def test_random_steps_leave_the_state_of_whole_ones(
    server: Server, small: attnd.Client, fused: bool, seed: int
) -> None:
    """The pool is tight, windowed and shared between forks, so that many steps are refused."""
    layer = Layer(seed, inputs=2000, dim=256)
    spec = group(2, pages=36, dim=256, page_size=16, window_left=20, rewind_tokens=3)

    def converse(client: attnd.Client) -> list[Any]:
        random, weights = np.random.default_rng(seed), layer.upload(client)
        pool = client.create_pool([spec], "f32")
        handles, seen = list(pool.create_sequences(2)), []
        for turn in range(7):
            lengths = [min(s.lengths) for s in pool.inspect_sequences(handles)]
            counts = [int(random.integers(min(300, POSITIONS - n))) for n in lengths]
            rows = zip(counts, handles, lengths, strict=True)
            batch = pool.batch(StepSequence(c, sequence=s, position=n) for c, s, n in rows)
            q, k, v = tokens(turn, sum(counts), 256)
            for index in range(2):
                if fused:
                    hidden = layer.hidden(sum(counts)) / 50
                    out = outcome(pool.fused_step, batch, index, hidden, weights, CAUSAL)
                else:
                    out = outcome(pool.step, batch, index, q, k, v, CAUSAL)
                seen.append((out, state(pool, handles)))
            if turn % 3 == 1:
                pool.truncate(handles, lengths)
            if turn == 2:
                pool.release(handles[1:])
                handles[1:] = pool.fork(handles[:1])
        return seen

    with attnd.Client(server.address) as large:
        for (out, after), (expected, whole) in zip(converse(small), converse(large), strict=True):
            assert after == whole
            if isinstance(expected, type):
                assert out is expected
            else:
                assert_close(out, expected)


def test_chunks_go_round_a_windowed_pool(small: attnd.Client) -> None:
    q, k, v = tokens(0, 1024, 128)
    pool = small.create_pool([group(pages=200, dim=128, page_size=16, window_left=63)], "f32")
    (one,) = pool.create_sequences(1)
    for chunk in range(10):
        batch = pool.batch([StepSequence(1024, sequence=one, position=chunk * 1024)])
        pool.step(batch, 0, q, k, v, CAUSAL)
    assert pool.inspect().free_pages == [200 - (1024 + 64) // 16]


def test_a_refusal_changes_nothing_though_another_layer_is_ahead(small: attnd.Client) -> None:
    q, k, v = tokens(1, 2000, 128)
    pool = small.create_pool([group(2, pages=300, dim=128)], "f32")
    (one,) = pool.create_sequences(1)
    pool.append(pool.batch([StepSequence(7, sequence=one)]), 0, k[:7], v[:7])
    before = state(pool, [one])
    cases: list[tuple[StepSequence, attnd.AttentionOptions, str]] = [
        (StepSequence(2000, sequence=one), CAUSAL, "the pool is full"),
        (StepSequence(1100, sequence=one), attnd.AttentionOptions(sinks=[0]), "sinks"),
        (StepSequence(1100, sequence=one, mask=np.ones((1100, 1101), bool)), CAUSAL, "mask"),
    ]
    for sequence, options, words in cases:
        rows = slice(sequence.queries)
        with pytest.raises(attnd.Error, match=words):
            pool.step(pool.batch([sequence]), 1, q[rows], k[rows], v[rows], options)
        assert state(pool, [one]) == before


def test_a_part_that_is_refused_late_is_undone() -> None:
    q, k, v = tokens(2, 1100, 128)
    with (
        serve("--max-message-bytes", "1MiB", "--max-sequences", "2") as server,
        attnd.Client(server.address) as client,
    ):
        pool = client.create_pool([group(2, pages=200, dim=128)], "f32")
        handles = pool.create_sequences(2) + pool.create_sequences(1)
        pool.append(pool.batch([StepSequence(7, sequence=handles[0])]), 0, k[:7], v[:7])
        before = state(pool, handles)
        rows = zip([300, 300, 500], handles, strict=True)
        with pytest.raises(attnd.ResourceExhausted, match="the pool is full"):
            pool.step(pool.batch(StepSequence(n, sequence=s) for n, s in rows), 1, q, k, v)
        assert state(pool, handles) == before


def test_a_refusal_writes_nothing_to_a_callers_pool(small: attnd.Client) -> None:
    layer = Layer(3, inputs=500, dim=128)
    (q, k, v), hidden, weights = tokens(3, 1000, 128), layer.hidden(1000), layer.upload(small)
    pool = small.create_pool([group(pages=250, dim=128)], "f32", owner="caller")
    table, slots = np.arange(250)[None], np.arange(1000)
    for tables in [
        Tables(table, np.append(slots[:-1], 1000)),
        Tables(table, np.append(slots[:-1], 0)),
        Tables(np.append(table[0, :-1], 250)[None], slots),
    ]:
        batch = pool.batch([StepSequence(1000, keys=1000)], {0: tables})
        with pytest.raises(attnd.InvalidArgument):
            pool.step(batch, 0, q, k, v, CAUSAL)
        with pytest.raises(attnd.InvalidArgument):
            pool.fused_step(batch, 0, hidden, weights, CAUSAL)
    with pytest.raises(attnd.InvalidArgument, match="250"):
        pool.write_pages(0, [*range(249), 250], k, v)
    assert not pool.read_pages(0, range(250))[0].any()


@pytest.mark.parametrize("window", [None, 2])
def test_a_step_that_one_shard_refuses_changes_no_other(
    cluster: Cluster, window: int | None
) -> None:
    q, k, v = tokens(4, 80)
    with attnd.Client(cluster.target) as client:
        spec = group(2, pages=6, window_left=window)
        pool = attnd.shard_by_keys(client.servers()[:2], [spec], "f32", 24)
        (one,) = pool.create_sequences(1)
        for layer in range(2):
            pool.step(pool.batch([StepSequence(16, sequence=one)]), layer, q[:16], k[:16], v[:16])
        if window is None:
            pool.append(pool.batch([StepSequence(1, sequence=one, position=16)]), 0, k[:1], v[:1])
        before = state(pool, [one])
        with pytest.raises(attnd.ResourceExhausted):
            pool.step(pool.batch([StepSequence(80, sequence=one, position=16)]), 1, q, k, v)
        assert state(pool, [one]) == before
