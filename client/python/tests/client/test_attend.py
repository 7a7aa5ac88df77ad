"""Stateless calls."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import ml_dtypes
import numpy as np
import pytest
import torch
from servers import Server, serve
from support import CAUSAL, assert_close, assert_matches, normal, reference

import attnd
from attnd.v1 import attnd_pb2 as pb

TYPES = [np.float32, np.float16, ml_dtypes.bfloat16, torch.float32, torch.float16, torch.bfloat16]


def convert(array: Any, dtype: Any) -> Any:
    return torch.tensor(array).to(dtype) if isinstance(dtype, torch.dtype) else array.astype(dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_takes_strided_tensors_and_answers_in_kind(client: attnd.Client, dtype: Any) -> None:
    q, k, v = (convert(t, dtype) for t in normal(0, (4, 5, 24), (9, 2, 48), (20, 2, 7)))
    q, k, v = q.swapaxes(0, 1), k[:, :, ::2], v[3:12]
    result = client.attend(q, k, v, CAUSAL)
    assert (type(result.out), result.out.dtype) == (type(q), q.dtype)
    assert type(result.lse) is type(q)
    assert result.execution.device == "cpu"
    assert_matches(result, [reference(q, k, v, CAUSAL)])


def test_ragged_batch_with_masks_and_empty_sequences(client: attnd.Client) -> None:
    q, k = normal(1, (7, 2, 16), (15, 1, 16))
    mask = np.tri(3, 4, dtype=bool)
    sequences = [attnd.Sequence(3, 10, mask=mask), attnd.Sequence(0, 5), attnd.Sequence(4, 0)]
    result = client.attend(q, k, 8, sequences=sequences)
    expected = [reference(q[:3], k[:10], k[:10, :, :8], mask=mask)]
    assert_matches(result, [*expected, reference(q[3:], k[:0], k[:0, :, :8])])


@pytest.mark.parametrize("dtype", [np.float32, torch.bfloat16], ids=str)
def test_no_tokens(client: attnd.Client, dtype: Any) -> None:
    q, k = (convert(t, dtype) for t in normal(2, (0, 2, 8), (0, 1, 8)))
    assert client.attend(q, k, k).out.shape == (0, 2, 8)


def test_results_outlive_the_next_call(client: attnd.Client) -> None:
    q, k, v = map(torch.from_numpy, normal(3, *[(4, 1, 8)] * 3))
    with torch.inference_mode():
        first = client.attend(q, k, v)
    second = client.attend(q.requires_grad_(), k, -v)
    assert torch.equal(first.out, -second.out)


def test_513_token_prefill_passes_grpcs_default_limit(client: attnd.Client) -> None:
    q, k, v = (convert(t, torch.bfloat16) for t in normal(4, *[(513, 32, 128)] * 3))
    out = client.attend(q, k, v, CAUSAL).out
    assert_close(out[-3:], reference(q[-3:], k, v, CAUSAL)[0])


@pytest.mark.parametrize(
    ("lengths", "kv_heads"),
    [
        pytest.param([(40, 300)] * 9, 2, id="sequences"),
        pytest.param([(3, 5), (20, 1500), (0, 0)], 3, id="heads"),
        pytest.param([(2500, 100)], 1, id="queries"),
        pytest.param([(5, 9000)], 1, id="keys"),
        pytest.param([(1200, 2200)], 1, id="both"),
    ],
)
def test_splits_what_is_too_large(
    small_client: attnd.Client, small_server: Server, lengths: list[tuple[int, int]], kv_heads: int
) -> None:
    heads = 2 * kv_heads
    sinks, slopes = normal(5, (heads,), (heads,))
    options = attnd.AttentionOptions(causal=True, sinks=sinks, alibi_slopes=abs(slopes) / 1000)
    parts = [
        normal(i, (a, heads, 64), *[(b, kv_heads, 64)] * 2) for i, (a, b) in enumerate(lengths)
    ]
    masks = [normal(6, (a, b // 3))[0] > 0 for a, b in lengths]
    q, k, v = (np.concatenate(tensors) for tensors in zip(*parts, strict=True))
    sequences = [attnd.Sequence(a, b, mask=m) for (a, b), m in zip(lengths, masks, strict=True)]
    calls = small_server.metric("attnd_calls_total", '"Attend"')
    result = small_client.attend(q, k, v, options, sequences=sequences)
    assert small_server.metric("attnd_calls_total", '"Attend"') > calls + 1
    expected = [reference(a, b, c, options, m) for (a, b, c), m in zip(parts, masks, strict=True)]
    assert_matches(result, expected)


def test_splits_bf16_keys_within_its_error(small_client: attnd.Client) -> None:
    q, k = (convert(t, torch.bfloat16) for t in normal(7, (2, 2, 128), (40_000, 1, 128)))
    assert_matches(small_client.attend(q, k, 64), [reference(q, k, k[:, :, :64])])


def test_merges_ranges_of_keys(client: attnd.Client) -> None:
    q, k, v = normal(8, (12, 2, 8), (10, 2, 8), (10, 2, 8))
    parts = [
        client.attend(q, k[a:b], v[a:b], CAUSAL, sequences=[attnd.Sequence(12, b - a, -2, a)])
        for a, b in ((0, 0), (0, 4), (4, 10))
    ]
    assert_matches(attnd.merge(parts), [reference(q, k, v, CAUSAL)])


def test_shares_memory_only_where_the_server_allows_it(server: Server) -> None:
    q, k, v = normal(9, *[(64, 4, 64)] * 3)

    def bytes_sent(to: Server) -> float:
        before = to.received("Attend")
        with attnd.Client(to.address) as client:
            assert_matches(client.attend(q, k, v), [reference(q, k, v)])
        return to.received("Attend") - before

    assert bytes_sent(server) < 1000
    with serve(regions=False) as plain:
        assert bytes_sent(plain) > 3 * q.nbytes


def test_a_server_with_no_flags_shares_memory_with_its_own_user() -> None:
    q, k, v = normal(9, *[(64, 4, 64)] * 3)
    with serve(regions=None) as server, attnd.Client(server.address) as client:
        assert_matches(client.attend(q, k, v), [reference(q, k, v)])
        assert server.received("Attend") < 1000


def test_a_large_call_goes_in_parts_that_overlap(client: attnd.Client, server: Server) -> None:
    lengths = [700, 1, 150, 149]
    options = attnd.AttentionOptions(causal=True, window_left=9, sinks=range(12))
    parts = [normal(n, (n, 12, 128), *[(n, 6, 128)] * 2) for n in lengths]
    q, k, v = (np.concatenate(tensors) for tensors in zip(*parts, strict=True))
    calls = server.metric("attnd_calls_total", '"Attend"')
    result = client.attend(q, k, v, options, sequences=[attnd.Sequence(n, n) for n in lengths])
    assert server.metric("attnd_calls_total", '"Attend"') > calls + len(lengths)
    assert_matches(result, [reference(a, b, c, options) for a, b, c in parts])


Q, K = normal(10, (4, 32, 8), (4, 6, 8))
LONG = np.zeros((9000, 6, 8), np.float32)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((Q, K, K), {}, "k has 6 heads, which does not divide q's 32"),
        ((Q, LONG, LONG), {}, "k has 6 heads, which does not divide q's 32"),
        ((Q.astype(float), Q, Q), {}, "q has type float64, but must have one of f32, f16, bf16"),
        ((Q.astype(">f4"), Q, Q), {}, "q has type >f4"),
        ((Q, Q[0], Q), {}, r"k has shape \[32, 8\], but must have rank 3"),
        ((Q, Q, Q[:2]), {}, "v has shape"),
        ((Q, Q, -1), {}, "v is -1"),
        ((Q, torch.zeros(4, 32, 8), Q), {}, "k is a PyTorch tensor on cpu, but q is a NumPy array"),
        (([1.0], Q, Q), {}, "but got a list"),
        ((LONG, LONG, LONG), {"sequences": [attnd.Sequence(1, 9000)]}, "take 1 rows of q"),
        ((Q, Q, Q), {"sequences": [attnd.Sequence(4, 4, mask=Q[0])]}, r"sequences\[0\].mask has"),
    ],
)
def test_errors_name_the_cause(
    small_client: attnd.Client, arguments: Any, keywords: Any, message: str
) -> None:
    with pytest.raises(attnd.InvalidArgument, match=message):
        small_client.attend(*arguments, **keywords)
    assert_matches(small_client.attend(Q, Q, Q), [reference(Q, Q, Q)])


def test_status_and_plan(client: attnd.Client) -> None:
    assert [device.name for device in client.status().devices] == ["cpu"]
    request = pb.ExplainPlanRequest(
        topology="mi300x", dtype=pb.DATA_TYPE_BF16, q_heads=8, kv_heads=8, key_dim=64, value_dim=64
    )
    request.sequences.add(queries=512, keys=512)
    assert len(client.explain_plan(request).plan.domains) == 8


def test_refuses_a_malformed_address() -> None:
    with pytest.raises(attnd.InvalidArgument, match="HOST:PORT"):
        attnd.Client("http://127.0.0.1:1")


def test_reads_a_response_whose_fields_come_in_another_order() -> None:
    out, lse = normal(11, (4, 32, 8), (4, 32))

    def message(array: Any) -> pb.Tensor:
        return pb.Tensor(dtype=pb.DATA_TYPE_F32, shape=array.shape, data=array.tobytes())

    fields = [
        pb.AttendResponse(execution=pb.Execution(kernel="some")),
        pb.AttendResponse(lse=message(lse)),
        pb.AttendResponse(out=message(out)),
    ]
    answer = b"".join(field.SerializeToString() for field in fields)
    methods = {
        "GetStatus": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "Attend": grpc.unary_unary_rpc_method_handler(lambda *_: answer),
    }
    server = grpc.server(
        ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("attnd.v1.Attnd", methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    result = attnd.Client(f"127.0.0.1:{port}").attend(Q, Q, Q)
    server.stop(0).wait()
    assert (result.out == out).all() and (result.lse == lse).all()
    assert result.execution.kernel == "some"
