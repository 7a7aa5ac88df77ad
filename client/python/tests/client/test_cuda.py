"""Tensors on a GPU. These need one, and download nothing."""

from collections.abc import Iterator

import pytest
import torch
from layers import Layer
from models import assert_same, generate, left_padded, tiny
from servers import Server, serve
from support import (
    CAUSAL,
    assert_close,
    assert_matches,
    assert_projects,
    group,
    normal,
    reference,
    step,
    tokens,
)

import attnd
from attnd import StepSequence
from attnd.torch import Linear, scaled_dot_product_attention
from attnd.transformers import attach

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    """`client` then reaches this one: through GPU regions, or inline."""
    with serve("--gpu-regions", "--device", "cpu", device="cuda:0") as server:
        yield server


def on_gpu(arrays: list[object]) -> list[torch.Tensor]:
    return [torch.as_tensor(array).to("cuda", torch.bfloat16) for array in arrays]


def registered(server: Server) -> float:
    """How many GPU regions it has taken. Host regions do not come by this call."""
    calls = server.metric("attnd_calls_total", '"RegisterRegion"')
    return calls - server.metric("attnd_errors_total", '"RegisterRegion"')


def test_steps_grow_their_region(client: attnd.Client, server: Server, regions: bool) -> None:
    tensors = on_gpu(tokens(0, 1503, 128))
    before = registered(server)
    with client.create_pool([group(pages=100, dim=128, page_size=16)], "bf16") as pool:
        (one,) = pool.create_sequences(1)
        with torch.inference_mode():
            step(pool, one, tensors, 0, 1)
        step(pool, one, tensors, 1, 2)
        step(pool, one, tensors, 2, 1502)
        with torch.cuda.stream(torch.cuda.Stream()):
            step(pool, one, tensors, 1502, 1503)
    assert registered(server) - before == 2 * regions


def test_waits_for_inputs_that_are_still_being_computed(client: attnd.Client) -> None:
    q, k, v = on_gpu(tokens(1, 64, 128))
    client.attend(q, k, v)
    torch.cuda._sleep(200_000_000)
    v = -v
    result = client.attend(q, k, v, CAUSAL)
    assert (result.out.device, result.lse.device) == (q.device, q.device)
    assert_matches(result, [reference(q, k, v, CAUSAL)])


def test_buffers_stay_on_the_gpu(client: attnd.Client) -> None:
    q, k, v = on_gpu(tokens(5, 3, 128))
    with client.create_pool([group(dim=128)], "bf16") as pool, pool.buffers(0, q, k, v) as own:
        batch = pool.batch([StepSequence(3, sequence=pool.create_sequences(1)[0])])
        own.q.neg_()
        pool.step(batch, 0, own.q, own.k, own.v, out=own.out)
        assert own.out.is_cuda
        assert_close(own.out, reference(-q, k, v)[0])


def test_a_pool_on_another_device(client: attnd.Client) -> None:
    with client.create_pool([group()], "bf16", device="cpu") as pool:
        step(pool, pool.create_sequences(1)[0], on_gpu(tokens(2, 9)), 0, 9)


def test_a_missed_deadline_is_fenced(client: attnd.Client, server: Server) -> None:
    tensors = q, k, v = on_gpu(tokens(3, 4, 128))
    with client.create_pool([group(dim=128)], "bf16") as pool:
        (one,) = pool.create_sequences(1)
        step(pool, one, tensors, 0, 2)
        batch = pool.batch([StepSequence(2, sequence=one, position=2)])
        with server.frozen(), pytest.raises(attnd.DeadlineExceeded):
            pool.step(batch, 0, q[:2], k[:2], v[:2], timeout=0.2)
        pool.truncate([one], [2])
        step(pool, one, tensors, 2, 4)


def test_the_drop_in(client: attnd.Client) -> None:
    q, k, v = on_gpu([*normal(4, *[(2, 4, 70, 64)] * 3)])
    mask = torch.rand(70, 70, device="cuda") > 0.3
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask
    )
    assert_close(scaled_dot_product_attention(q, k, v, mask, client=client), expected)


@pytest.mark.parametrize(
    ("kind", "fused"),
    [("llama", False), ("gemma2", False), ("llama", True), ("qwen2", True), ("qwen3", True)],
)
def test_beam_search_on_a_padded_batch(client: attnd.Client, kind: str, fused: bool) -> None:
    model = tiny(kind).cuda()
    inputs = {name: tensor.cuda() for name, tensor in left_padded(25, 11).items()}
    expected = generate(model, inputs, 16, num_beams=2)
    with attach(model, client, fused=fused):
        assert_same(generate(model, inputs, 16, num_beams=2), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_projections(
    client: attnd.Client, server: Server, regions: bool, dtype: torch.dtype
) -> None:
    arrays = normal(6, (300, 520), (264, 520), (264,))
    x, weight, bias = (torch.as_tensor(array).to("cuda", dtype) for array in arrays)
    with client.upload_weight(weight, bias) as resident:
        before = server.received("Project")
        for count in (1, 17, 300):
            result = client.project(x[:count], resident)
            assert (result.out.device, result.execution.device) == (x.device, "cuda:0")
            assert_projects(result.out, x[:count], weight, bias)
        assert (server.received("Project") - before < 1000) == regions
    assert_projects(client.project(x, weight, bias).out, x, weight, bias)


def test_a_weight_on_another_device(client: attnd.Client) -> None:
    x, weight = on_gpu([*normal(7, (5, 33), (9, 33))])
    with client.upload_weight(weight, device="cpu") as resident:
        result = client.project(x, resident)
    assert (result.out.device, result.execution.device) == (x.device, "cpu")
    assert_projects(result.out, x, weight)


@torch.no_grad()
def test_linear(client: attnd.Client) -> None:
    local = torch.nn.Linear(128, 70, device="cuda", dtype=torch.bfloat16)
    (x,) = on_gpu([*normal(8, (2, 9, 128))])
    assert_projects(Linear(local, client=client)(x), x, local.weight, local.bias)


def test_fused_steps_in_buffers(client: attnd.Client, server: Server, regions: bool) -> None:
    layer = Layer(9, dim=64)
    weights, hidden = layer.upload(client), layer.hidden(70)
    expected = layer.reference(hidden)
    rows = torch.as_tensor(hidden).cuda()
    with client.create_pool([group(dim=64)], "f32") as pool:
        (one,) = pool.create_sequences(1)
        batch = pool.batch([StepSequence(67, sequence=one)])
        assert_close(pool.fused_step(batch, 0, rows[:67], weights, CAUSAL).out, expected[:67])
        before = registered(server)
        with pool.fused_buffers(rows[:1], weights) as own:
            for position in range(67, 70):
                own.hidden[0] = rows[position]
                batch = pool.batch([StepSequence(1, sequence=one, position=position)])
                pool.fused_step(batch, 0, own.hidden, weights, CAUSAL, out=own.out)
                assert own.out.is_cuda
                assert_close(own.out[0], expected[position])
        assert registered(server) - before == regions


@torch.no_grad()
def test_fused_layers_in_bf16(client: attnd.Client) -> None:
    """They are about as near to the f32 run as the local layers are."""
    model = tiny("qwen3", head_dim=128, initializer_range=0.05).cuda()
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    ids = left_padded(200, 200)["input_ids"].cuda()
    exact = model(ids).logits
    local = model.bfloat16()(ids).logits
    with attach(model, client, fused=True):
        remote = model(ids).logits
    assert (remote - exact).norm() < 1.2 * (local - exact).norm()
