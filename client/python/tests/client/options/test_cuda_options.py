"""Index lists, a bias and Select with tensors on a GPU. These need one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest
import torch
from channels import UCX
from scores import Case, Indexer, hidden_by
from servers import Server, serve
from support import CAUSAL, assert_close, group, normal, reference, tokens

import attnd
from attnd import SELECTION, StepSequence
from attnd.torch import scaled_dot_product_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DIM = 64
RAGGED = [(3, 21), (0, 2), (9, 9), (1, 30)]
PLACES = [("cuda:0", "memory"), ("cpu", "memory"), ("cuda:0", "ucx"), ("cuda:0", "stream")]


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serve(*UCX, "--device", "cpu", device="cuda:0", regions=None) as server:
        yield server


@pytest.fixture
def client(server: Server) -> Iterator[attnd.Client]:
    with attnd.Client(server.address) as client:
        yield client


def on_gpu(array: Any) -> torch.Tensor:
    return torch.from_numpy(array).cuda()


def run(client: attnd.Client, case: Case, way: str) -> attnd.Result[Any]:
    inputs = *map(on_gpu, case.tensors), case.options
    extras: Any = {name: on_gpu(tensor) for name, tensor in case.extras.items()}
    if way == "attend":
        sequences = [attnd.Sequence(*lengths) for lengths in case.lengths]
        place = attnd.Placement(device="cuda:0")
        return client.attend(
            *inputs, sequences=sequences, placement=place, in_stream=True, **extras
        )
    with client.create_pool([case.group()], "f32", device="cuda:0") as pool:
        if way == "step":
            return pool.step(case.batch(pool), 0, *inputs, want_lse=True, **extras)
        channel = pool.channel("cuda", way)
        with channel.begin(case.batch(pool)):
            return channel.step(0, *inputs, want_lse=True, **extras)


@pytest.mark.parametrize("way", ["attend", "step", "memory", "ucx", "stream"])
@pytest.mark.parametrize("entry", [21, -2, 2**31 - 1, 2**32])
def test_an_index_out_of_range_is_an_error(client: attnd.Client, way: str, entry: int) -> None:
    case = Case(RAGGED, (2, 6), "s1qk", dim=DIM)
    lists = case.extras["indices"] = case.extras["indices"].astype(np.int64)
    case.check(run(client, case, way))
    good, lists[2, 1, 3] = lists[2, 1, 3], entry
    with pytest.raises(attnd.InvalidArgument, match=r"indices\[2\] has"):
        run(client, case, way)
    lists[2, 1, 3] = good
    case.check(run(client, case, way))


@pytest.mark.parametrize("place", PLACES, ids="-".join)
@pytest.mark.parametrize("how", ["eager", "graph", "blocking"])
def test_a_kept_selection_and_a_bias(client: attnd.Client, place: Any, how: str) -> None:
    """The graph has more rows and sequences than any batch."""
    indexer, (q, k, v), (bias,) = Indexer(30, dim=DIM), tokens(0, 30, DIM), normal(1, (2, 4, 1, 30))
    best = indexer.best(5)
    expected = reference(q, k, v, CAUSAL, bias=hidden_by(best, 30) + bias[0])[0]
    whole = [on_gpu(each) for each in (indexer.q, indexer.k, indexer.weights, q, k, v)]
    added = on_gpu(bias)

    def model(inputs: list[torch.Tensor], bias: torch.Tensor) -> list[torch.Tensor]:
        heads, keys, weights, *qkv = inputs
        channel.select(9, heads, keys, 5, indexer.OPTIONS, weights=weights, keep=True)
        kept = channel.step(0, *qkv, CAUSAL, indices=SELECTION, bias=bias).out
        lists = channel.select(9, heads, None, 5, indexer.OPTIONS, weights=weights).out
        return [lists, kept, channel.step(1, *qkv, CAUSAL, indices=lists.long(), bias=bias).out]

    with client.create_pool([group(2, dim=DIM), indexer.group], "f32", device=place[0]) as pool:
        channel, (sequence,) = pool.channel("cuda", place[1]), pool.create_sequences(1)
        fixed, graph, recording = [each.clone() for each in whole], torch.cuda.CUDAGraph(), None
        if how == "graph":
            with channel.record() as recording, torch.cuda.graph(graph):
                outputs = model(fixed, added)
        for start, stop in (0, 27), (27, 28), (28, 30):
            batch = pool.batch([StepSequence(stop - start, sequence=sequence, position=start)])
            inputs = [each[start:stop] for each in whole]
            with channel.begin(batch, recording, layer_bytes=1 << 40 if how == "blocking" else 0):
                if recording is None:
                    outputs = model(inputs, added[:1])
                else:
                    for target, source in zip(fixed, inputs, strict=True):
                        target[: len(source)] = source
                    graph.replay()
            lists, *outs = (each[: stop - start].cpu() for each in outputs)
            np.testing.assert_array_equal(lists, best[start:stop])
            for out in outs:
                assert_close(out, expected[start:stop])


def test_the_drop_in_takes_a_bias_in_stream(client: attnd.Client) -> None:
    q, k, v = (on_gpu(each).bfloat16() for each in normal(2, *[(2, 4, 40, DIM)] * 3))
    for seed in range(3):
        bias = on_gpu(normal(seed, (4, 40, 40))[0]).bfloat16()
        wide = (each.double() for each in (q, k, v, bias))
        expected = torch.nn.functional.scaled_dot_product_attention(*wide)
        assert_close(scaled_dot_product_attention(q, k, v, bias, client=client), expected)
