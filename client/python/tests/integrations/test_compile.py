"""attnd's operators under torch.compile."""

import gc
from collections.abc import Iterator
from typing import Any

import pytest
import torch
from models import assert_same, generate, left_padded, tiny
from servers import Server
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as local_attention

import attnd
from attnd.torch import Linear, Stepper, scaled_dot_product_attention
from attnd.transformers import attach


@pytest.fixture
def client(server: Server) -> Iterator[attnd.Client]:
    torch.manual_seed(0)
    torch.compiler.reset()
    with attnd.Client(server.address) as client:
        yield client


def traced(function: Any, **options: Any) -> Any:
    """Goes through all of the compiler but its generator of code, which is slow."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 16)], {"is_causal": True, "scale": 0.2}),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True}),
        ([(1, 1, 5, 8), (3, 2, 7, 8), (3, 2, 7, 8)], {}),
        ([(5, 8), (7, 8), (7, 8)], {"attn_mask": torch.ones(5, 7, dtype=torch.bool).tril(1)}),
        ([(4, 5, 8), (4, 7, 8), (4, 7, 8)], {"attn_mask": torch.arange(28.0).view(4, 1, 7) / 9}),
        ([(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)], {"attn_mask": causal_lower_right(5, 7)}),
    ],
)
def test_attention(client: attnd.Client, shapes: Any, options: Any) -> None:
    tensors = [torch.randn(shape) for shape in shapes]
    compiled = traced(
        lambda *t: scaled_dot_product_attention(*t, **options, client=client).view(-1)
    )
    torch.testing.assert_close(compiled(*tensors), local_attention(*tensors, **options).flatten())


def test_each_client_gets_its_own_calls(client: attnd.Client, own_server: Server) -> None:
    q = torch.randn(1, 2, 3, 8)
    compiled = traced(lambda to: scaled_dot_product_attention(q, q, q, client=to))
    compiled(client)
    with attnd.Client(own_server.address) as other:
        before = own_server.metric("attnd_calls_total", 'method="Attend')
        compiled(other)
    assert own_server.metric("attnd_calls_total", 'method="Attend') == before + 1


def test_a_block_with_generated_code_and_any_length(client: attnd.Client) -> None:
    def block(x: torch.Tensor, project: Any, attend: Any, **options: Any) -> torch.Tensor:
        q, k, v = project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return attend(q, k, v, is_causal=True, **options).transpose(1, 2).flatten(2) + x

    local = torch.nn.Linear(16, 48)
    remote, compiled = (
        Linear(local, client=client),
        torch.compile(block, fullgraph=True, dynamic=True),
    )
    with torch.no_grad():
        for tokens in (5, 9):
            x = torch.randn(3, tokens, 16)
            out = compiled(x, remote, scaled_dot_product_attention, client=client)
            torch.testing.assert_close(out, block(x, local, local_attention))
            local.weight.mul_(2)


def test_equal_blocks_share_a_graph(client: attnd.Client) -> None:
    compiled, x = traced(lambda block, x: block(x)), torch.randn(3, 8)
    with torch.no_grad():
        for local in [torch.nn.Linear(8, 8) for _ in range(12)]:
            torch.testing.assert_close(compiled(Linear(local, client=client), x), local(x))


def test_autocast_and_gradients(client: attnd.Client) -> None:
    linear, x = Linear(torch.nn.Linear(8, 8), client=client), torch.randn(2, 3, 8)

    def both(x: torch.Tensor) -> torch.Tensor:
        return scaled_dot_product_attention(linear(x), x, x, client=client)

    with torch.autocast("cpu"):
        assert torch.equal(out := traced(both)(x), both(x))
    assert out.dtype == torch.bfloat16
    out = traced(both)(x.requires_grad_())
    with pytest.raises(attnd.Unsupported, match="no gradients"):
        out.sum().backward()


def test_an_operator_keeps_nothing_alive(client: attnd.Client) -> None:
    handle = Linear(torch.nn.Linear(8, 8), client=client)._handle
    gc.collect()
    with pytest.raises(attnd.FailedPrecondition, match="outlived"):
        torch.ops.attnd.linear(torch.ones(1, 8), handle, 8)


@pytest.mark.parametrize("wrap", [traced, lambda function: function])
def test_a_stepper_skips_padding_and_undoes_a_failed_pass(client: attnd.Client, wrap: Any) -> None:
    group = attnd.LayerGroup(
        layers=[0, 1], kv_heads=2, key_dim=8, value_dim=8, page_size=4, pages=4
    )
    x = torch.randn(7, 2, 8)
    with client.create_pool([group], "f32") as pool, pool.create_sequences(1) as (sequence,):
        stepper = Stepper(pool, x.device)
        stepper.options = dict.fromkeys((0, 1), attnd.AttentionOptions(causal=True))

        @wrap
        def model(x: torch.Tensor) -> torch.Tensor:
            for layer in (0, 1):
                stepper.attend(layer, x, x, x, out := torch.zeros_like(x))
                x = out
            return x

        def run(first: int, rows: int) -> torch.Tensor:
            batch = pool.batch([attnd.StepSequence(rows, sequence=sequence, position=first)])
            stepper.begin(batch, rows)
            return model(torch.cat([x[first : first + rows], x[: 4 - rows] * torch.nan]))

        with stepper.ending():
            early = run(0, 4)
        with pytest.raises(ZeroDivisionError), stepper.ending():
            _ = run(4, 2), 1 / 0
        with stepper.ending():
            late = run(4, 3)
        with pytest.raises(attnd.FailedPrecondition, match="outside a forward pass"):
            model(x[:4])
    expected = x.transpose(0, 1)
    for _ in range(2):
        expected = local_attention(expected, expected, expected, is_causal=True)
    expected = torch.cat([expected.transpose(0, 1), torch.zeros(1, 2, 8)])
    torch.testing.assert_close(torch.cat([early, late]), expected)


def test_a_compiled_attached_model_generates(server: Server) -> None:
    model, prompts = tiny("qwen2"), left_padded(11, 4)
    expected = generate(model, prompts, 6)
    torch.compiler.reset()
    with attach(model, server.address):
        model.compile(backend="aot_eager")
        assert_same(generate(model, prompts, 6), expected)
