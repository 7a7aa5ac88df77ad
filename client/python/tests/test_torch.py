"""The drop-in for scaled_dot_product_attention, against PyTorch's own."""

from typing import Any

import pytest
import torch
from support import assert_close, normal
from torch.nn.functional import scaled_dot_product_attention as theirs

import attnd
from attnd.torch import scaled_dot_product_attention as ours

Shape = tuple[int, ...]


def flags(*shape: int) -> torch.Tensor:
    return torch.from_numpy(normal(0, shape)[0] > -0.5)


def additive(mask: torch.Tensor, hidden: float) -> torch.Tensor:
    return torch.zeros(mask.shape).masked_fill(~mask, hidden)


LOWEST = torch.finfo(torch.float32).min
Q, KV = (2, 4, 5, 16), (2, 4, 9, 16)
CASES: dict[str, tuple[Shape, Shape, Shape, dict[str, Any]]] = {
    "plain": (Q, KV, (2, 4, 9, 8), {"scale": 0.4}),
    "causal from the top left": (Q, KV, KV, {"is_causal": True}),
    "causal with more queries": (KV, Q, Q, {"is_causal": True}),
    "grouped": (Q, (2, 2, 9, 16), (2, 2, 9, 16), {"enable_gqa": True}),
    "grouped unevenly": (Q, (2, 2, 9, 16), (2, 1, 9, 16), {"enable_gqa": True}),
    "broadcast keys": (Q, (1, 1, 9, 16), (9, 16), {}),
    "broadcast queries": ((5, 16), KV, KV, {}),
    "two dimensions": ((5, 16), (9, 16), (9, 16), {"attn_mask": flags(5, 9)}),
    "three dimensions": (Q[1:], KV[1:], KV[1:], {"attn_mask": flags(4, 5, 9)}),
    "five dimensions": ((3, *Q), (3, *KV), (3, *KV), {"attn_mask": flags(2, 1, 5, 9)}),
    "padding mask": (Q, KV, KV, {"attn_mask": flags(2, 1, 1, 9)}),
    "mask for each head": (
        Q,
        (2, 2, 9, 16),
        (2, 2, 9, 16),
        {"attn_mask": flags(2, 4, 5, 9), "enable_gqa": True},
    ),
    "rows without keys": (Q, KV, KV, {"attn_mask": additive(flags(5, 1), -torch.inf)}),
    "lowest value hides": (Q, KV, KV, {"attn_mask": additive(flags(5, 9), LOWEST)}),
    "no queries": ((2, 4, 0, 16), KV, KV, {}),
    "no keys": (Q, (2, 4, 0, 16), (2, 4, 0, 16), {}),
    "no batch": ((0, *Q[1:]), (0, *KV[1:]), (0, *KV[1:]), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_follows_pytorch(client: attnd.Client, case: str) -> None:
    *shapes, options = CASES[case]
    q, k, v = map(torch.from_numpy, normal(1, *shapes))
    assert_close(ours(q, k, v, **options, client=client), theirs(q, k, v, **options))


def test_bf16(client: attnd.Client) -> None:
    q, k, v = (torch.from_numpy(t).bfloat16() for t in normal(2, Q, KV, KV))
    expected = theirs(q.double(), k.double(), v.double(), is_causal=True)
    assert_close(ours(q, k, v, is_causal=True, client=client), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_p": 0.1}, "dropout"),
        ({"attn_mask": torch.ones(5, 9)}, "bias"),
        ({"attn_mask": torch.full((5, 9), LOWEST)}, "finite value"),
    ],
)
def test_refuses_what_it_cannot_do(client: attnd.Client, options: Any, message: str) -> None:
    q, k = torch.zeros(Q), torch.zeros(KV)
    with pytest.raises(attnd.Unsupported, match=message):
        ours(q, k, k, **options, client=client)


def test_refuses_grouped_heads_unless_asked(client: attnd.Client) -> None:
    k = torch.zeros(2, 2, 9, 16)
    with pytest.raises(attnd.InvalidArgument, match="enable_gqa"):
        ours(torch.zeros(Q), k, k, client=client)


def test_refuses_a_backward_pass(client: attnd.Client) -> None:
    q = torch.zeros(Q, requires_grad=True)
    out = ours(q, q, q, client=client) + q
    with pytest.raises(attnd.Unsupported, match="gradients"):
        out.sum().backward()
