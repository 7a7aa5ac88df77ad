"""Index lists and a bias, on every way to a server."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
import torch
from channels import TRANSPORTS, UCX
from layers import Layer
from scores import Case, hidden_by
from servers import SMALL_MESSAGES, Cluster, Server, serve
from support import CAUSAL, assert_close, assert_matches, group, normal, reference, tokens

import attnd
from attnd import StepSequence

WAYS = ["attend", "step", "slots", *TRANSPORTS, "heads", "keys", "heads channel", "keys channel"]
RAGGED = [(3, 21), (0, 40), (9, 9), (1, 30)]
SMALL = {
    "lists": Case(RAGGED, (6,)),
    "blocks for each head": Case(RAGGED, (2, 3), block=4),
    "whole bias": Case(RAGGED, bias="shqk"),
    "bias by key": Case(RAGGED, bias="s11k"),
    "bias by query": Case(RAGGED, bias="hq1"),
    "both": Case(RAGGED, (12,), "qk"),
}
# None fits a message of 1 MiB.
LARGE = {
    "many sequences": lambda: Case([(40, 90)] * 20, (2, 30), "shqk", dim=64),
    "a large shared bias": lambda: Case([(600, 600), (2, 5)], bias="qk"),
    "long lists": lambda: Case([(1, 4), (300, 300)], (1000,), "h1k"),
    "many keys": lambda: Case([(3, 5000), (2, 7)], (2, 200), "s1qk", block=8, dim=64),
}

Run = Callable[[Case], attnd.Result[Any]]


@pytest.fixture(scope="module")
def small_server() -> Iterator[Server]:
    with serve(*UCX, *SMALL_MESSAGES) as server:
        yield server


def in_slots(pool: attnd.Pool, case: Case) -> attnd.Batch:
    pages = [n // 4 + 1 for _, n in case.lengths]
    firsts = np.cumsum([0, *pages[:-1]])
    slots = [4 * first + np.arange(n) for first, (_, n) in zip(firsts, case.lengths, strict=True)]
    tables = attnd.Tables(firsts[:, None] + np.arange(max(pages)), np.concatenate(slots))
    return pool.batch([StepSequence(rows, keys=n) for rows, n in case.lengths], {0: tables})


@pytest.fixture(params=WAYS)
def run(request: pytest.FixtureRequest, small_server: Server, cluster: Cluster) -> Iterator[Run]:
    way = request.param

    def make_pool(case: Case) -> Any:
        if way.startswith("heads"):
            return attnd.shard_by_heads(client.servers()[:2], [case.group()], "f32")
        if way.startswith("keys"):
            return attnd.shard_by_keys(client.servers(), [case.group()], "f32", 8)
        owner: Any = "caller" if way == "slots" else "server"
        return client.create_pool([case.group()], "f32", owner=owner)

    def run(case: Case) -> attnd.Result[Any]:
        if way == "attend":
            sequences = [attnd.Sequence(*lengths) for lengths in case.lengths]
            return client.attend(*case.tensors, case.options, sequences=sequences, **case.extras)
        layer, more = (0, *case.tensors, case.options), {"want_lse": True, **case.extras}
        with make_pool(case) as pool:
            batch = in_slots(pool, case) if way == "slots" else case.batch(pool)
            if way not in TRANSPORTS and "channel" not in way:
                return pool.step(batch, *layer, **more)
            channel = pool.channel(transport=way if way in TRANSPORTS else "auto")
            with channel.begin(batch):
                channel.post(*layer, **more)
                return channel.wait()

    sharded = way.startswith(("heads", "keys"))
    with attnd.Client(cluster.target if sharded else small_server.address) as client:
        yield run


@pytest.mark.parametrize("name", SMALL)
def test_every_way(run: Run, name: str) -> None:
    SMALL[name].check(run(SMALL[name]))


@pytest.mark.parametrize("run", ["attend", "step", "slots", "stream", "keys"], indirect=True)
@pytest.mark.parametrize("name", LARGE)
def test_split_calls(run: Run, name: str) -> None:
    case = LARGE[name]()
    case.check(run(case))


@pytest.mark.parametrize("entry", [21, -2, 2**31 - 1, 2**32, 2**32 - 1])
def test_an_index_out_of_range_is_an_error(run: Run, entry: int) -> None:
    """21 is a key of another sequence, and the last two would wrap to 0 and -1."""
    case = Case(RAGGED, (6,))
    case.extras["indices"] = case.extras["indices"].astype(np.int64)
    case.check(run(case))
    case.extras["indices"][2, 3] = entry
    with pytest.raises(attnd.InvalidArgument, match=rf"indices(\[2\])? has {entry},"):
        run(case)


@pytest.mark.parametrize("run", ["attend", "step", "slots"], indirect=True)
def test_an_index_out_of_range_in_a_split_call(run: Run) -> None:
    case = LARGE["many keys"]()
    case.extras["indices"][2, 1, 7] = 5000 // 8
    with pytest.raises(attnd.InvalidArgument, match="has 625,"):
        run(case)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("indices", np.zeros((12, 6), np.int32)),
        ("indices", np.zeros((13, 4, 6), np.int32)),
        ("indices", np.zeros((13, 6), np.float32)),
        ("indices", torch.zeros(13, 6, dtype=torch.int32)),
        ("bias", np.zeros((9, 29), np.float32)),
        ("bias", np.zeros((8, 30), np.float32)),
        ("bias", np.zeros((2, 9, 30), np.float32)),
        ("bias", np.zeros((2, 1, 9, 30), np.float32)),
        ("bias", np.zeros((9, 30), np.float16)),
    ],
)
@pytest.mark.parametrize("run", ["attend", "step", "memory", "heads", "keys"], indirect=True)
def test_a_tensor_that_does_not_suit_is_named(run: Run, name: str, tensor: Any) -> None:
    case = Case(RAGGED)
    case.extras[name] = tensor
    with pytest.raises(attnd.InvalidArgument, match=name):
        run(case)


@pytest.mark.parametrize("run", ["keys"], indirect=True)
def test_a_block_cannot_lie_on_two_shards(run: Run) -> None:
    with pytest.raises(attnd.Unsupported, match="index_block is 3"):
        run(Case(RAGGED, (2,), block=3))


def test_a_bias_that_all_queries_share_is_not_sent_for_each(server: Server) -> None:
    """The step is large enough to go through shared memory in parts, and is mostly its bias."""
    keys, options = 1 << 17, attnd.AttentionOptions(causal=True, window_left=7)
    q, k, bias = normal(7, (24, 32, 4), (keys, 2, 4), (32, 1, keys))
    with attnd.Client(server.address) as client:
        pool = client.create_pool([group(pages=keys // 4, dim=4)], "f32")
        batch = pool.batch([StepSequence(24, sequence=pool.create_sequences(1)[0], appended=keys)])
        before = server.metric("attnd_calls_total", "Step")
        result = pool.step(batch, 0, q, k, k, options, bias=bias, want_lse=True)
        assert server.metric("attnd_calls_total", "Step") - before <= 1
    assert_matches(result, [reference(q, k[-31:], k[-31:], options, bias=bias[..., -31:])])


def test_ranges_of_keys_keep_their_positions(small_client: attnd.Client) -> None:
    q, k, v = tokens(3, 5000, 64)
    lists = np.random.default_rng(0).integers(0, 5000, (2, 300))
    sequences = [attnd.Sequence(2, 5000, key_position=77)]
    result = small_client.attend(q[:2], k, v, sequences=sequences, indices=lists + 77)
    assert_matches(result, [reference(q[:2], k, v, bias=hidden_by(lists, 5000))])


def test_pytorch_tensors_of_any_strides_under_asyncio(server: Server, regions: bool) -> None:
    q, k, v = (torch.from_numpy(t).bfloat16() for t in tokens(4, 9))
    lists = torch.arange(36).remainder(9).view(4, 9).T
    bias = torch.from_numpy(normal(5, (9, 9))[0]).bfloat16().T.expand(4, 9, 9)

    async def main() -> attnd.Result[Any]:
        async with attnd.aio.Client(server.address, regions=regions) as client:
            return await client.attend(q, k, v, indices=lists, bias=bias)

    added = hidden_by(lists.numpy(), 9) + bias.double().numpy()
    assert_matches(asyncio.run(main()), [reference(q, k, v, bias=added)])


@pytest.mark.parametrize("transport", [None, *TRANSPORTS])
@pytest.mark.parametrize("count", [12, 700])
def test_fused_steps(small_server: Server, transport: Any, count: int) -> None:
    """The longer is split, though its lists name keys that a later part stores."""
    layer = Layer(0)
    lists = np.random.default_rng(0).integers(-1, count, (count, count // 2))
    hidden, (bias,) = layer.hidden(count), normal(6, (count, count))
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(attnd.Client(small_server.address))
        pool = client.create_pool([group(pages=200)], "f32")
        step = 0, hidden, layer.upload(client), CAUSAL
        batch = pool.batch([StepSequence(count, sequence=pool.create_sequences(1)[0])])
        if transport is None:
            result = pool.fused_step(batch, *step, indices=lists, bias=bias)
        else:
            channel = pool.channel(transport=transport)
            stack.enter_context(channel.begin(batch))
            result = channel.fused_step(*step, indices=lists, bias=bias)
    assert_close(result.out, layer.reference(hidden, bias=bias + hidden_by(lists, count)))
