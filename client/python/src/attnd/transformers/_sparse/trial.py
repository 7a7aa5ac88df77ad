"""Checks that an indexer chooses the keys that Select would, among more than it can list."""

from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.transformers._masks import Mask, is_counts
from attnd.transformers._sparse.capture import KeyCache
from attnd.transformers._sparse.indexers import Indexer
from attnd.transformers._sparse.lists import IndexQuery

# One key in 2^heads scores exactly 0. With fewer heads than this such ties often reach the end of
# a list, and PyTorch breaks them in an order that Select cannot know.
_LEAST_HEADS = 16
_TOLERANCE = 2e-3  # Of the scores' largest magnitude. A GPU may multiply with ten bits of fraction.


def context_for(indexers: list[Indexer]) -> int:
    """Twice what they can list, and a little more, so that the last block is not whole."""
    return max(2 * count * (block or 1) + 5 for count, block, _ in map(Indexer.sizes, indexers))


def try_indexer(indexer: Indexer, given: dict[str, Any]) -> Any:
    """Runs it on random earlier keys, and raises unless Select can take its place."""
    query, mask = indexer.query(given)
    if not query.block and (heads := query.q.shape[2]) < _LEAST_HEADS:
        raise attnd.Unsupported(
            f"with {heads} index heads many scores tie, and Select would choose other keys among "
            f"them than PyTorch: it needs {_LEAST_HEADS}"
        )
    batch, tokens, dim = query.k.shape
    drawn = torch.randn(batch, mask.first_query, dim, generator=torch.Generator().manual_seed(0))
    earlier = drawn.to(query.k) * query.k.std()

    def extend(new: Tensor, counts: Tensor | None) -> Tensor:
        """A cache that is given counts leaves out the keys that they do not count."""
        keys = torch.cat([earlier, new], dim=1)
        if counts is None:
            return keys
        left_out = (mask.first_query - counts[:, -tokens - 1]).tolist()
        return torch.stack([row.roll(-n, 0) for row, n in zip(keys, left_out, strict=True)])

    result = indexer.run(given, KeyCache(extend))
    indices, *rest = result if isinstance(result, tuple) else [result]
    indexer.nones = len(rest) if isinstance(result, tuple) else None
    scores = _scores(query, torch.cat([earlier, query.k], dim=1), mask)
    listed = torch.zeros(*scores.shape[:-1], scores.shape[-1] + 1, dtype=torch.bool)
    listed = listed.scatter(-1, indices.cpu().long() % listed.shape[-1], True)[..., :-1]
    if not is_counts(given["attention_mask"]):  # Attention then applies the mask too.
        listed &= scores > -torch.inf
    worst = scores.masked_fill(~listed, torch.inf).amin(-1)
    best_left = scores.masked_fill(listed, -torch.inf).amax(-1)
    largest = scores.nan_to_num(posinf=0, neginf=0).abs().amax(-1)
    if (
        any(each is not None for each in rest)
        or not (listed.sum(-1) == query.count).all()
        or not ((worst + _TOLERANCE * largest > best_left) & (largest > 0)).all()
    ):
        raise attnd.Unsupported("the indexer does not choose as Select does")
    return result


def _scores(query: IndexQuery, keys: Tensor, mask: Mask) -> Tensor:
    """[batch, tokens, keys], or [batch, index heads, tokens, blocks]. -inf is for no candidate."""
    products = query.q.cpu().double().transpose(1, 2) @ keys.cpu().double()[:, None].mT
    own = torch.arange(mask.first_query, mask.keys)[:, None]
    hidden = (torch.arange(mask.keys) > own)[None]
    if mask.real is not None:
        hidden = hidden | ~torch.from_numpy(mask.real)[:, None]
    if mask.dense is not None:
        hidden = ~torch.tensor(mask.dense)
    if query.weights is not None:
        weights = query.weights.cpu().double().transpose(1, 2)[..., None]
        return (weights * products.relu()).sum(1).masked_fill(hidden, -torch.inf)
    products = products.masked_fill(hidden[:, None], -torch.inf)
    scores = torch.stack([block.amax(-1) for block in products.split(query.block, -1)], dim=-1)
    behind = own // query.block - torch.arange(scores.shape[-1])
    return scores.masked_fill((behind >= 0) & (behind < query.local_blocks), torch.inf)
