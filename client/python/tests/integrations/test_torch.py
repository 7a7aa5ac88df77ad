"""The drop-in for scaled_dot_product_attention, against PyTorch's own."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest
import torch
from servers import Server
from support import assert_close, normal
from tensors import UNUSUAL
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

import attnd
from attnd.torch import scaled_dot_product_attention as ours

Shape = tuple[int, ...]


def flags(*shape: int) -> torch.Tensor:
    return torch.from_numpy(normal(0, shape)[0] > -0.5)


def biases(*shape: int) -> torch.Tensor:
    return torch.from_numpy(normal(5, shape)[0]).masked_fill(~flags(*shape), -torch.inf)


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
    "lowest value in a whole row": (Q, KV, KV, {"attn_mask": additive(flags(5, 1), LOWEST)}),
    "bias": (Q, KV, KV, {"attn_mask": biases(2, 4, 5, 9)}),
    "bias by key": (Q, KV, KV, {"attn_mask": biases(1, 9)}),
    "transposed bias": (Q, KV, KV, {"attn_mask": biases(4, 9, 5).mT}),
    "bias in five dimensions": ((3, *Q), (3, *KV), (3, *KV), {"attn_mask": biases(3, 1, 1, 5, 9)}),
    "bias without keys": (Q, (2, 4, 0, 16), (2, 4, 0, 16), {"attn_mask": biases(4, 5, 0)}),
    "long heads": (Q, (2, 4, 2048, 16), (2, 4, 2048, 8), {}),
    "long heads, causal": ((1, 3, 512, 64), (2, 3, 512, 64), (3, 512, 64), {"is_causal": True}),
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


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_own_samples(server: Server) -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    (operator,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    torch.manual_seed(0)
    dtypes = torch.float32, torch.float16, torch.bfloat16
    samples = [sample for dtype in dtypes for sample in operator.sample_inputs("cpu", dtype)]
    assert any("attn_mask" in sample.kwargs for sample in samples)
    with attnd.Client(server.address) as client:
        for sample in samples:
            tensors, options = (sample.input, *sample.args), sample.kwargs | {"dropout_p": 0}
            out = ours(*tensors, **options, client=client)
            assert out.dtype == sample.input.dtype
            wide = {name: x.double() if torch.is_tensor(x) else x for name, x in options.items()}
            assert_close(out, theirs(*(t.double() for t in tensors), **wide))


@pytest.mark.parametrize(
    ("mask", "sent"),
    [
        (flags(8, 1, 400, 400), None),
        (flags(8, 1, 1, 400), (8, 1, 1, 400)),
        (flags(2, 1, 400), (1, 2, 1, 400)),
        (biases(400, 400).expand(8, 2, 400, 400), (1, 1, 400, 400)),
    ],
)
def test_a_broadcast_mask_is_not_expanded(server: Server, mask: Any, sent: Shape | None) -> None:
    q, k, v = map(torch.from_numpy, normal(6, *[(8, 2, 400, 8)] * 3))
    with attnd.Client(server.address) as client:
        with mock.patch.object(client, "attend", wraps=client.attend) as spy:
            assert_close(ours(q, k, v, mask, client=client), theirs(q, k, v, mask))
        assert getattr(spy.call_args.kwargs["bias"], "shape", None) == sent


def test_refuses_dropout(client: attnd.Client) -> None:
    q = torch.zeros(Q)
    with pytest.raises(attnd.Unsupported, match="dropout"):
        ours(q, q, q, dropout_p=0.1, client=client)


@pytest.mark.parametrize("shape", [(5, 8), (3, 1, 5, 9), (1, *Q[:3], 9)])
def test_refuses_a_mask_that_does_not_broadcast(client: attnd.Client, shape: Shape) -> None:
    q, k = torch.zeros(Q), torch.zeros(KV)
    with pytest.raises(attnd.InvalidArgument, match="attn_mask has shape"):
        ours(q, k, k, torch.ones(shape), client=client)


def test_refuses_grouped_heads_unless_asked(client: attnd.Client) -> None:
    k = torch.zeros(2, 2, 9, 16)
    with pytest.raises(attnd.InvalidArgument, match="enable_gqa"):
        ours(torch.zeros(Q), k, k, client=client)


def test_refuses_a_backward_pass(client: attnd.Client) -> None:
    q = torch.zeros(Q, requires_grad=True)
    out = ours(q, q, q, client=client) + q
    with pytest.raises(attnd.Unsupported, match="gradients"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3), (5, 5), (1, 9)])
def test_causal_biases(client: attnd.Client, bias: Any, queries: int, keys: int) -> None:
    shapes = ((2, 4, tokens, 16) for tokens in (queries, keys, keys))
    q, k, v = map(torch.from_numpy, normal(3, *shapes))
    mask = bias(queries, keys)
    assert_close(ours(q, k, v, mask, client=client), theirs(q, k, v, mask))
    with pytest.raises(attnd.InvalidArgument, match="is_causal"):
        ours(q, k, v, mask, is_causal=True, client=client)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", UNUSUAL)
@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask"])
def test_refuses_tensors_that_are_not_plain(server: Server, kind: str, name: str) -> None:
    tensors: dict[str, Any] = {n: torch.zeros(4, 4) for n in ("query", "key", "value", "attn_mask")}
    tensors[name] = UNUSUAL[kind](tensors[name])
    refusal = pytest.raises(attnd.Unsupported, match=f"{name} .*{kind}")
    with attnd.Client(server.address) as client, refusal:
        ours(**tensors, client=client)


def with_tangent(function: Callable[..., torch.Tensor], x: torch.Tensor) -> None:
    with torch.autograd.forward_ad.dual_level():
        function(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (lambda function, x: torch.vmap(function)(x), "torch.func"),
        (lambda function, x: torch.jit.trace(function, x), "traced"),
        (with_tangent, "forward-mode"),
    ],
)
def test_refuses_transforms(client: attnd.Client, transform: Any, words: str) -> None:
    with pytest.raises(attnd.Unsupported, match=words):
        transform(lambda x: ours(x, x, x, client=client), torch.ones(Q))


@pytest.mark.parametrize("types", ["fff", "bff", "fbh"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(client: attnd.Client, types: str, dtype: torch.dtype) -> None:
    named = {"f": torch.float32, "b": torch.bfloat16, "h": torch.float16}
    arrays = normal(4, Q, KV, KV)
    q, k, v = (torch.from_numpy(t).to(named[name]) for t, name in zip(arrays, types, strict=True))
    mask = additive(flags(5, 9), LOWEST)
    with torch.autocast("cpu", dtype):
        out = ours(q, k, v, mask, client=client)
        assert out.dtype == theirs(q, k, v, mask).dtype == dtype
    q, k, v = (t.to(dtype).double() for t in (q, k, v))
    assert_close(out, theirs(q, k, v, mask.double()))


def test_the_default_client_follows_its_variable(
    server: Server, own_server: Server, monkeypatch: pytest.MonkeyPatch
) -> None:
    q = torch.ones(Q)
    for named in (server, own_server):
        monkeypatch.setenv("ATTND_SERVER", named.address)
        before = named.metric("attnd_calls_total", "Attend")
        ours(q, q, q)
        assert named.metric("attnd_calls_total", "Attend") == before + 1
