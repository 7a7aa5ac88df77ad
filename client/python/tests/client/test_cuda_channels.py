"""Channels and the drop-ins in the order of a GPU's stream. These need a GPU."""

import gc
from collections.abc import Iterator

import pytest
import torch
from channels import LAYERS, TRANSPORTS, UCX, Conversation, Turn, lengths
from models import assert_logits_close, left_padded, tiny
from servers import Server, serve
from support import CAUSAL, assert_close, assert_projects, group

import attnd
from attnd.torch import Linear, scaled_dot_product_attention
from attnd.transformers import CACHE_ARGUMENT, attach

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DIM = 64
PLACES = [("cuda:0", "memory"), ("cpu", "memory"), *(("cuda:0", each) for each in TRANSPORTS[1:])]


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serve(*UCX, "--device", "cpu", device="cuda:0", regions=None) as server:
        yield server


@pytest.fixture
def client(server: Server) -> Iterator[attnd.Client]:
    with attnd.Client(server.address) as client:
        yield client


@pytest.fixture(params=PLACES, ids="-".join)
def opened(client: attnd.Client, request: pytest.FixtureRequest) -> Iterator[tuple]:
    device, transport = request.param
    with client.create_pool([group(LAYERS, dim=DIM)], "f32", device=device) as pool:
        yield pool, pool.channel("cuda", transport)


def after_a_long_kernel() -> torch.cuda.Event:
    """The event is complete if anything has waited for the stream."""
    torch.cuda._sleep(1_500_000_000)
    (event := torch.cuda.Event()).record()
    return event


class Graph:
    """All layers of a step with at most `rows` tokens."""

    def __init__(self, channel: attnd.Channel, rows: int) -> None:
        self._channel, self._graph = channel, torch.cuda.CUDAGraph()
        self._inputs = [
            [torch.zeros(rows, heads, DIM, device="cuda") for heads in (4, 2, 2)]
            for _ in range(LAYERS)
        ]
        with channel.record() as self.recording, torch.cuda.graph(self._graph):
            self.outputs = [channel.step(n, *self._inputs[n], CAUSAL).out for n in range(LAYERS)]

    def replay(self, turn: Turn) -> None:
        for layer, tensors in enumerate(self._inputs):
            for target, source in zip(tensors, turn.inputs(layer), strict=True):
                target[: len(source)] = source
        self._graph.replay()

    def run(self, turn: Turn) -> None:
        with self._channel.begin(turn.batch, self.recording):
            self.replay(turn)
        turn.check(self.outputs)


def test_layers_do_not_wait_for_the_stream(opened: tuple) -> None:
    pool, channel = opened
    one = Conversation(pool, 0, DIM, "cuda")
    Turn(pool, {one: 20}).run(channel)
    turn = Turn(pool, {one: 1})
    event = after_a_long_kernel()
    with channel.begin(turn.batch):
        outputs = [channel.step(n, *turn.inputs(n), CAUSAL).out for n in range(LAYERS)]
        assert not event.query()
    turn.check(outputs)
    with torch.cuda.stream(torch.cuda.Stream()):
        Turn(pool, {one: 2}).run(channel)


def test_graphs_replay_while_the_batch_changes(opened: tuple) -> None:
    pool, channel = opened
    a, b, c = (Conversation(pool, seed, DIM, "cuda") for seed in range(3))
    small, large = Graph(channel, 3), Graph(channel, 24)
    large.run(Turn(pool, {a: 15, b: 9}))
    for _ in range(6):
        small.run(Turn(pool, {a: 1, b: 1}))
    Turn(pool, {c: 11}).run(channel)
    small.run(Turn(pool, {c: 1, b: 1, a: 1}))
    small.run(Turn(pool, {b: 2}))
    with pytest.raises(attnd.InvalidArgument, match="recorded"):
        small.run(Turn(pool, {a: 4}))


def test_things_can_be_dropped_during_a_capture(opened: tuple, client: attnd.Client) -> None:
    """The garbage collector may drop them at any time."""
    pool, _ = opened
    x = torch.ones(3, DIM, device="cuda")
    things = [pool.channel("cuda"), Linear(torch.nn.Linear(DIM, DIM).cuda(), client=client)]
    Turn(pool, {Conversation(pool, 0, DIM, "cuda"): 2}).run(things[0])
    for _ in range(2):
        things[1](x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x += 1
        things.clear()
        gc.collect()
        x += 1
    graph.replay()
    assert (x == 3).all()


@pytest.mark.parametrize("place", ["cuda:0", "cpu"])
def test_a_dropped_channel_outlasts_its_queued_copies(client: attnd.Client, place: str) -> None:
    with client.create_pool([group(LAYERS, dim=DIM)], "f32", device=place) as pool:
        channel = pool.channel("cuda")
        graph = Graph(channel, 2)._graph
        after_a_long_kernel()
        graph.replay()
        del channel
        gc.collect()
    torch.cuda.synchronize()  # It raises if the graph met freed memory.


def test_a_graph_that_is_misused_gives_an_error(opened: tuple) -> None:
    pool, channel = opened
    one = Conversation(pool, 0, DIM, "cuda")
    turn, graph, other = Turn(pool, {one: 2}), Graph(channel, 2), Graph(channel, 2)
    with (
        pytest.raises(attnd.FailedPrecondition, match="own recording"),
        channel.begin(turn.batch, other.recording),
    ):
        graph.replay(turn)
    graph.run(turn)
    graph.replay(turn := Turn(pool, {one: 1}))
    torch.cuda.synchronize()
    with pytest.raises(attnd.FailedPrecondition, match="outside a step"):
        graph.run(turn)
    graph.run(turn)


def test_a_failed_layer_releases_the_stream(opened: tuple) -> None:
    pool, channel = opened
    one = Conversation(pool, 0, DIM, "cuda")
    turn = Turn(pool, {one: 5})

    def run() -> None:
        with channel.begin(turn.batch):
            for layer in range(LAYERS):
                options = attnd.AttentionOptions(softcap=-1) if layer == 1 else CAUSAL
                channel.step(layer, *turn.inputs(layer), options)
            torch.cuda.synchronize()

    with pytest.raises(attnd.InvalidArgument, match="softcap"):
        run()
    assert lengths(pool, one) == [0] * LAYERS
    turn.run(channel)


def test_a_stopped_server_releases_the_stream(opened: tuple, server: Server) -> None:
    pool, channel = opened
    one = Conversation(pool, 0, DIM, "cuda")
    Turn(pool, {one: 5}).run(channel)
    turn = Turn(pool, {one: 1})
    channel.begin(turn.batch, timeout=0.5)
    with server.frozen():
        channel.step(0, *turn.inputs(0), CAUSAL)
        torch.cuda.synchronize()
        with pytest.raises(attnd.DeadlineExceeded):
            channel.end()
    pool.truncate([one.handle], [5])
    turn.run(channel)


@pytest.mark.parametrize(("kind", "fused"), [("llama", False), ("gpt_oss", False), ("llama", True)])
@torch.no_grad()
def test_an_attached_model_does_not_wait_between_layers(
    client: attnd.Client, kind: str, fused: bool
) -> None:
    model, ids = tiny(kind).cuda(), left_padded(12)["input_ids"].cuda()
    expected, seen = model(ids).logits, []
    with attach(model, client, fused=fused) as attachment:
        cache = {CACHE_ARGUMENT: attachment.new_cache()}
        model(ids[:, :10], **cache)
        model(ids[:, 10:11], **cache)
        attention = model.model.layers[1].self_attn
        with (
            attention.register_forward_pre_hook(lambda *_: seen.append(after_a_long_kernel())),
            attention.register_forward_hook(lambda *_: seen.append(seen[0].query())),
        ):
            logits = model(ids[:, 11:], **cache).logits
    assert seen[1] is False
    assert_logits_close(logits, expected[:, 11:])


@torch.no_grad()
def test_the_drop_ins_do_not_wait_for_the_stream(client: attnd.Client) -> None:
    local = torch.nn.Linear(DIM, DIM, device="cuda")
    linear = Linear(local, client=client)

    def run(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y = linear(x)
        return y, scaled_dot_product_attention(y, x, x, is_causal=True, client=client)

    x = torch.randn(2, 4, 70, DIM, device="cuda")
    for _ in range(2):
        run(-2 * x)
    event = after_a_long_kernel()
    y, out = run(x := -2 * x)
    assert not event.query()
    linear.close()
    assert_projects(y, x, local.weight, local.bias)
    exact = (t.double() for t in (y, x, x))
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True))


def test_a_drop_in_that_fails_later_gives_nan_and_then_an_error(server: Server) -> None:
    q = torch.randn(1, 2, 9, DIM, device="cuda")
    with attnd.Client(server.address, timeout=1) as client:
        good = [scaled_dot_product_attention(q, q, q, client=client) for _ in range(2)]
        assert torch.equal(*good)
        with server.frozen():
            assert scaled_dot_product_attention(q, q, q, client=client).isnan().all()
        with pytest.raises(attnd.Aborted, match="earlier call"):
            scaled_dot_product_attention(q, q, q, client=client)
        assert torch.equal(scaled_dot_product_attention(q, q, q, client=client), good[0])
