"""Channels, for tensors on the host."""

import asyncio
import gc
import time
from collections.abc import Iterator

import pytest
from channels import LAYERS, TRANSPORTS, UCX, Conversation, Turn, lengths
from layers import Layer
from servers import Cluster, Server, eventually, serve
from support import CAUSAL, assert_close, assert_matches, group, reference, tokens

import attnd
from attnd import StepSequence


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serve(*UCX) as server:
        yield server


@pytest.fixture
def client(server: Server) -> Iterator[attnd.Client]:
    with attnd.Client(server.address) as client:
        yield client


@pytest.fixture
def pool(client: attnd.Client) -> Iterator[attnd.Pool]:
    with client.create_pool([group(LAYERS)], "f32") as pool:
        yield pool


@pytest.fixture(params=TRANSPORTS)
def channel(pool: attnd.Pool, request: pytest.FixtureRequest) -> attnd.Channel:
    channel = pool.channel(transport=request.param)
    assert channel.transport == request.param
    return channel


def test_prefill_decode_and_mixed_steps(pool: attnd.Pool, channel: attnd.Channel) -> None:
    one, two = Conversation(pool, 0), Conversation(pool, 1)
    for counts in ({one: 20}, {one: 1, two: 13}, {two: 1, one: 1}):
        Turn(pool, counts).run(channel)
    assert lengths(pool, one) == [22] * LAYERS


def test_two_micro_batches(pool: attnd.Pool, channel: attnd.Channel) -> None:
    channels = channel, pool.channel(transport=channel.transport)
    turns = [Turn(pool, {Conversation(pool, seed): 5 + seed}) for seed in range(2)]
    outputs = [], []
    with channels[0].begin(turns[0].batch), channels[1].begin(turns[1].batch):
        for layer in range(LAYERS):
            for each, turn in zip(channels, turns, strict=True):
                each.post(layer, *turn.inputs(layer), CAUSAL)
            for each, own in zip(channels, outputs, strict=True):
                own.append(each.wait().out)
    for turn, own in zip(turns, outputs, strict=True):
        turn.check(own)


def test_buffers_and_lse(pool: attnd.Pool, channel: attnd.Channel) -> None:
    q, k, v = tokens(0, 6)
    batch = pool.batch([StepSequence(6, sequence=pool.create_sequences(1)[0])])
    with pool.buffers(0, q, k, v) as own:
        channel.begin(batch)
        assert channel.step(0, own.q, own.k, own.v, CAUSAL, out=own.out).out is own.out
        again = channel.step(0, q, options=CAUSAL, want_lse=True)
        assert channel.end().kernel_us > 0
        assert_close(own.out, reference(q, k, v, CAUSAL)[0])
    assert_matches(again, [reference(q, k, v, CAUSAL)])


def test_fused_layers(client: attnd.Client, pool: attnd.Pool, channel: attnd.Channel) -> None:
    layer = Layer(3)
    weights, hidden = layer.upload(client), layer.hidden(9)
    with channel.begin(pool.batch([StepSequence(9, sequence=pool.create_sequences(1)[0])])):
        first = channel.fused_step(0, hidden, weights, CAUSAL).out
        channel.post_fused(1, hidden, weights, CAUSAL)
        second = channel.wait().out
    for out in (first, second):
        assert_close(out, layer.reference(hidden))


def test_an_error_undoes_the_step(pool: attnd.Pool, channel: attnd.Channel) -> None:
    one = Conversation(pool, 0)
    Turn(pool, {one: 3}).run(channel)
    free, turn = pool.inspect().free_pages, Turn(pool, {one: 9})

    def fail_after_a_layer(fail: object) -> None:
        with channel.begin(turn.batch):
            channel.step(0, *turn.inputs(0), CAUSAL)
            fail()

    bad = attnd.AttentionOptions(softcap=-1)
    with pytest.raises(attnd.InvalidArgument, match="softcap"):
        fail_after_a_layer(lambda: channel.step(1, *turn.inputs(1), bad))
    with pytest.raises(ZeroDivisionError):
        fail_after_a_layer(lambda: 1 / 0)
    assert (lengths(pool, one), pool.inspect().free_pages) == ([3] * LAYERS, free)
    turn.run(channel)


def test_an_error_that_is_caught_still_ends_the_step(
    pool: attnd.Pool, channel: attnd.Channel
) -> None:
    one = Conversation(pool, 0)
    turn = Turn(pool, {one: 9})
    channel.begin(turn.batch)
    channel.step(0, *turn.inputs(0), CAUSAL)
    with pytest.raises(TypeError, match="options"):
        channel.step(1, *turn.inputs(1), "causal")
    with pytest.raises(attnd.Error, match="abandoned"):
        channel.end()
    assert lengths(pool, one) == [0] * LAYERS


def test_a_refusal_comes_at_begin(pool: attnd.Pool, channel: attnd.Channel) -> None:
    with pytest.raises(attnd.ResourceExhausted, match="full"):
        channel.begin(Turn(pool, {Conversation(pool, 0): 1000}).batch)
    with pytest.raises(attnd.FailedPrecondition, match="GPU"), channel.record():
        pass
    with pytest.raises(attnd.InvalidArgument, match="transport"):
        pool.channel(transport="rdma")


def test_a_dropped_channel_lets_go_of_its_step(pool: attnd.Pool) -> None:
    one = Conversation(pool, 0)
    turn = Turn(pool, {one: 5})
    for transport in TRANSPORTS:
        channel = pool.channel(transport=transport)
        channel.begin(turn.batch)
        channel.post(0, *turn.inputs(0), CAUSAL)
        del channel
        gc.collect()
        assert lengths(pool, one) == [0] * LAYERS


def test_closing_the_pool_closes_its_channels(server: Server, client: attnd.Client) -> None:
    with client.create_pool([group(LAYERS)], "f32") as pool:
        channel, batch = pool.channel(), Turn(pool, {Conversation(pool, 0): 2}).batch
        channel.begin(batch)
    eventually(lambda: server.pool_bytes() == 0 and server.metric("attnd_channels") == 0)
    with pytest.raises(attnd.CacheLost):
        channel.begin(batch)


@pytest.mark.parametrize("by_keys", [False, True])
def test_sharded_pools(cluster: Cluster, by_keys: bool) -> None:
    with attnd.Client(cluster.target) as client:
        arguments = client.servers()[:2], [group(LAYERS)], "f32"
        with (
            attnd.shard_by_keys(*arguments, 8) if by_keys else attnd.shard_by_heads(*arguments)
        ) as pool:
            channel, one, two = pool.channel(), Conversation(pool, 0), Conversation(pool, 1)
            for counts in ({one: 7}, {one: 4, two: 20}, {two: 1, one: 1}):
                Turn(pool, counts).run(channel)
            assert channel.transport == "memory"


def test_overlapping_and_cancelled_calls(server: Server) -> None:
    q, k, v = tokens(0, 6)

    async def run() -> list:
        async with (
            attnd.aio.Client(server.address) as client,
            await client.create_pool([group()], "f32") as pool,
        ):
            channel, (one,) = await pool.channel(), await pool.create_sequences(1)
            batch = pool.batch([StepSequence(6, sequence=one)])
            begun = asyncio.ensure_future(channel.begin(batch))
            await asyncio.sleep(0)
            time.sleep(0.2)  # It succeeds meanwhile, but the loop does not hear of that.
            begun.cancel()
            await asyncio.wait([begun])
            async with await channel.begin(batch):
                both = (channel.step(0, each, k, v, CAUSAL, want_lse=True) for each in (q, -q))
                return await asyncio.gather(*both, return_exceptions=True)

    first, second = asyncio.run(run())
    assert_matches(first, [reference(q, k, v, CAUSAL)])
    assert isinstance(second, attnd.FailedPrecondition)


def test_asyncio(server: Server) -> None:
    q, k, v = tokens(0, 6)

    async def run() -> attnd.Result:
        async with (
            attnd.aio.Client(server.address) as client,
            await client.create_pool([group()], "f32") as pool,
        ):
            channel, (one,) = await pool.channel(), await pool.create_sequences(1)
            async with await channel.begin(pool.batch([StepSequence(6, sequence=one)])):
                await channel.post(0, q, k, v, CAUSAL, want_lse=True)
                return await channel.wait()

    assert_matches(asyncio.run(run()), [reference(q, k, v, CAUSAL)])
