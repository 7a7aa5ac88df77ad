"""Select, and the selection that a channel keeps for later layers."""

import asyncio
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest
from channels import TRANSPORTS, UCX
from scores import Indexer, hidden_by
from servers import SMALL_MESSAGES, Cluster, Server, serve
from support import CAUSAL, assert_close, group, reference, tokens

import attnd
from attnd import SELECTION, StepSequence

FORMS = {"keys": {}, "blocks": {"block": 4, "local_blocks": 1}}


@pytest.fixture(scope="module")
def small_server() -> Iterator[Server]:
    with serve(*UCX, *SMALL_MESSAGES) as server:
        yield server


@pytest.fixture
def client(small_server: Server) -> Iterator[attnd.Client]:
    with attnd.Client(small_server.address) as client:
        yield client


def batch_of(pool: Any, sequence: int, rows: slice) -> attnd.Batch:
    return pool.batch(
        [StepSequence(rows.stop - rows.start, sequence=sequence, position=rows.start)]
    )


def select(indexer: Indexer, rows: slice, count: int, form: str) -> tuple[Any, dict[str, Any]]:
    """The arguments of `select`."""
    more = FORMS[form] or {"weights": indexer.weights[rows]}
    return (9, indexer.q[rows], indexer.k[rows], count, indexer.OPTIONS), more


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("length", "count"), [(30, 5), (900, 300)], ids=["whole", "split"])
def test_select(small_client: attnd.Client, form: str, length: int, count: int) -> None:
    indexer = Indexer(length)
    expected = indexer.best(count, **FORMS[form])
    with small_client.create_pool([indexer.group], "f32") as pool:
        (sequence,) = pool.create_sequences(1)
        for rows in slice(0, length - 1), slice(length - 1, length):
            arguments, more = select(indexer, rows, count, form)
            out = pool.select(batch_of(pool, sequence, rows), *arguments, **more).out
            assert out.dtype == np.int32
            np.testing.assert_array_equal(out, expected[rows])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("transport", "layer_bytes", "length", "count"),
    [*((each, 0, 30, 3) for each in TRANSPORTS), ("memory", 1 << 30, 900, 300)],
)
def test_later_layers_use_a_kept_selection(
    client: attnd.Client, form: str, transport: Any, layer_bytes: int, length: int, count: int
) -> None:
    """The last is too large for the channel and for a message. Layer 2 is dense."""
    indexer, (q, k, v) = Indexer(length), tokens(1, length)
    block = FORMS[form].get("block", 1)
    bias = hidden_by(indexer.best(count, **FORMS[form]), length, block)
    sparse, dense = (reference(q, k, v, CAUSAL, bias=each)[0] for each in (bias, None))
    with client.create_pool([group(4, pages=length), indexer.group], "f32") as pool:
        channel, (sequence,) = pool.channel(transport=transport), pool.create_sequences(1)
        for rows in slice(0, length - 1), slice(length - 1, length):
            with channel.begin(batch_of(pool, sequence, rows), layer_bytes=layer_bytes):
                arguments, more = select(indexer, rows, count, form)
                assert channel.select(*arguments, **more, keep=True).out is None
                for layer, indices in enumerate([SELECTION, SELECTION, None, SELECTION]):
                    channel.post(layer, q[rows], k[rows], v[rows], CAUSAL, indices=indices)
                    assert_close(channel.wait().out, (sparse if indices else dense)[rows])
            assert channel.transport == ("stream" if layer_bytes else transport)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_selection_ends_with_its_step(client: attnd.Client, transport: Any) -> None:
    indexer, (q, k, v) = Indexer(2), tokens(2, 1)
    with client.create_pool([group(), indexer.group], "f32") as pool:
        channel, (sequence,) = pool.channel(transport=transport), pool.create_sequences(1)
        arguments, more = select(indexer, slice(0, 1), 2, "keys")
        with channel.begin(batch_of(pool, sequence, slice(0, 1))):
            channel.select(*arguments, **more, keep=True)
            channel.step(0, q, k, v, indices=SELECTION)
        for options, words in (None, "selection"), (attnd.AttentionOptions(index_block=2), "block"):
            second = channel.begin(batch_of(pool, sequence, slice(1, 2)))
            with pytest.raises(attnd.Error, match=words), second:
                channel.step(0, q, k, v, options, indices=SELECTION)
        assert pool.inspect_sequences([sequence])[0].lengths == [1, 1]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_selection_serves_only_its_own_queries(client: attnd.Client, transport: Any) -> None:
    indexer, (q, k, v) = Indexer(4), tokens(2, 4)
    arguments, more = select(indexer, slice(0, 4), 2, "keys")
    with client.create_pool([group(2), indexer.group], "f32") as pool:
        channel, (sequence,) = pool.channel(transport=transport), pool.create_sequences(1)
        same, moved = (
            pool.batch([StepSequence(4, sequence=sequence, query_position=at)]) for at in (0, 1)
        )
        channel.begin(batch_of(pool, sequence, slice(0, 4)))
        channel.select(*arguments, **more, keep=True)
        out = channel.step(0, q, k, v, CAUSAL, indices=SELECTION, batch=same).out
        assert_close(out, reference(q, k, v, CAUSAL, bias=hidden_by(indexer.best(2), 4))[0])
        with pytest.raises(attnd.FailedPrecondition, match="select again"):
            channel.step(1, q, k, v, CAUSAL, indices=SELECTION, batch=moved)
        assert pool.inspect_sequences([sequence])[0].lengths == [0, 0, 0]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_channel_returns_lists_under_asyncio(small_server: Server, transport: Any) -> None:
    indexer, rows = Indexer(20), slice(0, 20)

    async def main() -> Any:
        async with attnd.aio.Client(small_server.address) as client:
            pool = await client.create_pool([indexer.group], "f32")
            channel = await pool.channel(transport=transport)
            (sequence,) = await pool.create_sequences(1)
            arguments, more = select(indexer, rows, 2, "blocks")
            async with await channel.begin(batch_of(pool, sequence, rows)):
                return (await channel.select(*arguments, **more)).out

    np.testing.assert_array_equal(asyncio.run(main()), indexer.best(2, **FORMS["blocks"]))


def test_refusals(client: attnd.Client, cluster: Cluster) -> None:
    indexer, rows, (q, k, v) = Indexer(3), slice(0, 3), tokens(3, 3)
    arguments, more = select(indexer, rows, 2, "keys")
    with client.create_pool([group(), indexer.group], "f32") as pool:
        batch = batch_of(pool, pool.create_sequences(1)[0], rows)
        with pytest.raises(attnd.InvalidArgument, match="only a channel"):
            pool.step(batch, 0, q, k, v, indices=SELECTION)
        with pytest.raises(attnd.InvalidArgument, match="only a channel"):
            client.attend(q, k, v, indices=SELECTION)
        with pytest.raises(attnd.InvalidArgument, match="count is -1"):
            pool.select(batch, *arguments[:3], -1, **more)
        for weights in None, indexer.weights[:2], indexer.weights.astype(np.float16):
            with pytest.raises(attnd.InvalidArgument, match="weights"):
                pool.select(batch, *arguments, weights=weights)
    with attnd.Client(cluster.target) as many:
        pool = attnd.shard_by_keys(many.servers(), [indexer.group], "f32", 2)
        with pytest.raises(attnd.Unsupported, match="cannot select"):
            pool.select(batch_of(pool, pool.create_sequences(1)[0], rows), *arguments, **more)
