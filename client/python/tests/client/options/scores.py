"""Random batches with index lists and a bias, and a plain model of Select."""

from typing import Any

import numpy as np
from support import CAUSAL, Array, assert_matches, f64, group, normal, reference

import attnd

Lengths = list[tuple[int, int]]  # Each sequence's queries and keys.


def hidden_by(lists: Array, keys: int, block: int = 1) -> Array:
    """The bias [4 heads, queries, keys] that hides what the lists do not name."""
    lists = np.asarray(lists).reshape(len(lists), -1 if lists.ndim == 3 else 1, lists.shape[-1])
    named = np.zeros((*lists.shape[:2], -(-keys // block) + 1), bool)
    np.put_along_axis(named, lists, True, axis=2)
    named = named[..., np.arange(keys) // block].transpose(1, 0, 2)
    return np.where(named, 0, -np.inf).repeat(4 // len(named), axis=0)


class Case:
    """A causal batch with 4/2 heads.

    Args:
        lists: The shape of a query's lists.
        bias: A letter for each of its dimensions: "shqk", or "1" for one that is broadcast.
    """

    def __init__(
        self,
        lengths: Lengths,
        lists: tuple[int, ...] | None = None,
        bias: str | None = None,
        block: int = 1,
        dim: int = 16,
    ) -> None:
        self.lengths, self.block, self.dim = lengths, block, dim
        queries, keys = np.array(lengths).T
        self.tensors = normal(0, (sum(queries), 4, dim), *[(sum(keys), 2, dim)] * 2)
        self.options = attnd.AttentionOptions(causal=True, index_block=block if block > 1 else None)
        self.extras: dict[str, Any] = {}
        if lists is not None:
            draw = np.random.default_rng(1).integers
            parts = [draw(-1, -(-n // block), (rows, *lists)) for rows, n in lengths if rows]
            self.extras["indices"] = np.concatenate(parts).astype(np.int32)
        if bias is not None:
            sizes = {
                "s": len(lengths),
                "h": 4,
                "q": max(queries) + 1,
                "k": max(keys[queries > 0]) + 2,
                "1": 1,
            }
            (values,) = normal(2, tuple(sizes[letter] for letter in bias))
            self.extras["bias"] = np.where(values < -1.5, -np.inf, values).astype(np.float32)

    def group(self, **more: Any) -> attnd.LayerGroup:
        return group(pages=sum(n // 4 + 1 for _, n in self.lengths), dim=self.dim, **more)

    def batch(self, pool: Any) -> attnd.Batch:
        handles = pool.create_sequences(len(self.lengths))
        return pool.batch(
            attnd.StepSequence(queries, sequence=handle, appended=keys)
            for (queries, keys), handle in zip(self.lengths, handles, strict=True)
        )

    def check(self, result: attnd.Result[Any]) -> None:
        (q, k, v), expected, row, key = self.tensors, [], 0, 0
        for index, (queries, keys) in enumerate(self.lengths):
            rows, own = slice(row, row := row + queries), slice(key, key := key + keys)
            if queries == 0:
                continue
            added = np.zeros((4, queries, keys))
            if (bias := self.extras.get("bias")) is not None:
                bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
                added += bias[index % len(bias), :, :queries, :keys]
            if "indices" in self.extras:
                added += hidden_by(self.extras["indices"][rows], keys, self.block)
            expected.append(reference(q[rows], k[own], v[own], CAUSAL, bias=added))
        assert_matches(result, expected)


class Indexer:
    """One causal sequence's index heads and keys: small integers, so that scores are exact."""

    OPTIONS = attnd.AttentionOptions(causal=True, scale=1)

    def __init__(self, tokens: int, seed: int = 0, dim: int = 16) -> None:
        draw = np.random.default_rng(seed).integers
        shapes = (tokens, 2, dim), (tokens, 1, dim), (tokens, 2)
        self.q, self.k, self.weights = (draw(-3, 4, shape).astype(np.float32) for shape in shapes)
        self.group = attnd.LayerGroup(
            layers=[9], kv_heads=1, key_dim=dim, value_dim=dim, v_in_k=True, page_size=4
        )
        self.group.pages = tokens // 4 + 1

    def best(self, count: int, block: int = 0, local_blocks: int = 0) -> Array:
        dots, rows = f64(self.q) @ f64(self.k[:, 0]).T, []
        for token, (heads, weights) in enumerate(zip(dots, self.weights, strict=True)):
            seen = heads[:, : token + 1]
            if block:
                scores = np.maximum.reduceat(seen, np.arange(0, token + 1, block), axis=1)
                scores[:, max(0, scores.shape[1] - local_blocks) :] = np.inf
            else:
                scores = weights[None] @ np.maximum(seen, 0)
            top = np.sort(np.argsort(-scores, kind="stable")[:, :count])
            rows.append(np.pad(top, [(0, 0), (0, count - top.shape[1])], constant_values=-1))
        return np.stack(rows) if block else np.concatenate(rows)
