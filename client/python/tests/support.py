"""Random tensors, and a plain model of what a server computes from them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import attnd

CAUSAL = attnd.AttentionOptions(causal=True)

Array = NDArray[Any]


def normal(seed: int, *shapes: tuple[int, ...]) -> list[Array]:
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def f64(tensor: Any) -> Array:
    return np.asarray(tensor if isinstance(tensor, np.ndarray) else tensor.cpu().double(), float)


def reference(
    q: Any,
    k: Any,
    v: Any,
    options: attnd.AttentionOptions | None = None,
    mask: Any = None,
    bias: Any = None,
) -> tuple[Array, Array]:
    """out and lse of one sequence, in f64."""
    options = options or attnd.AttentionOptions()
    q = f64(q).transpose(1, 0, 2)
    k, v = (f64(t).transpose(1, 0, 2).repeat(len(q) // t.shape[1], axis=0) for t in (k, v))
    queries, keys = q.shape[1], k.shape[1]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[2])
    if bias is not None:
        scores += bias
    if options.alibi_slopes:
        scores -= np.array(options.alibi_slopes)[:, None, None] * np.abs(behind)
    visible = behind >= 0 if options.causal else np.ones_like(behind, bool)
    if options.HasField("window_left"):
        visible &= behind <= options.window_left
    if mask is not None:
        visible[:, keys - mask.shape[1] :] &= np.asarray(mask)
    weights = np.exp(scores) * visible
    total = weights.sum(2) + (np.exp(options.sinks)[:, None] if options.sinks else 0)
    with np.errstate(divide="ignore"):
        out = weights @ v / np.maximum(total, 1e-300)[..., None]
        return out.transpose(1, 0, 2), np.log(total).T


def assert_close(out: Any, expected: Any, f16: float = 1e-3, bf16: float = 6e-3) -> None:
    """Within the documented error of out's type."""
    name = str(out.dtype).removeprefix("torch.")
    tolerance = {"float32": 1e-5, "float16": f16, "bfloat16": bf16}[name]
    assert tuple(out.shape) == tuple(expected.shape)
    error = np.linalg.norm(f64(out) - f64(expected))
    assert error <= tolerance * np.linalg.norm(f64(expected))


def assert_projects(y: Any, x: Any, weight: Any, bias: Any = None) -> None:
    """Within a projection's documented error, and of x's kind."""
    assert (type(y), y.dtype) == (type(x), x.dtype)
    expected = f64(x) @ f64(weight).T + (0 if bias is None else f64(bias))
    assert_close(y, expected, f16=5e-4, bf16=4e-3)


def assert_matches(result: attnd.Result[Any], expected: list[tuple[Array, Array]]) -> None:
    """Against the references of the batch's sequences."""
    assert_close(result.out, np.concatenate([out for out, _ in expected]))
    lse = np.concatenate([lse for _, lse in expected])
    np.testing.assert_allclose(f64(result.lse), lse, rtol=0, atol=1e-2)


def group(layers: int = 1, pages: int = 64, dim: int = 16, **more: Any) -> attnd.LayerGroup:
    shape = {"kv_heads": 2, "key_dim": dim, "value_dim": dim, "page_size": 4} | more
    return attnd.LayerGroup(layers=range(layers), pages=pages, **shape)


def tokens(seed: int, count: int, dim: int = 16) -> list[Any]:
    return normal(seed, (count, 4, dim), (count, 2, dim), (count, 2, dim))


def step(pool: attnd.Pool, sequence: int, tensors: list[Any], start: int, stop: int) -> None:
    """Steps tokens [start, stop) of layer 0, and checks the result."""
    q, k, v = tensors
    batch = pool.batch([attnd.StepSequence(stop - start, sequence=sequence, position=start)])
    result = pool.step(batch, 0, q[start:stop], k[start:stop], v[start:stop], CAUSAL, want_lse=True)
    assert_matches(result, [reference(q[start:stop], k[:stop], v[:stop], CAUSAL)])
