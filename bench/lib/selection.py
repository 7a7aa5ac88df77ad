"""A Select on a batch's keys, and its check against float64."""

import torch

from bench.lib.batch import Batch, by_block
from bench.lib.harness import Failure

# How far a key that is left out may score above one that is chosen, as a share of the row's
# largest score. It allows for sums in f32.
TOLERANCE = 1e-5


class Selection:
    """The batch's heads are index heads, on one KV head that has V in K.

    With a `block`, each head lists blocks. Otherwise the heads have random weights, and share a
    list of keys.
    """

    def __init__(self, batch: Batch, count: int, block: int = 0, local_blocks: int = 0) -> None:
        self.batch = batch
        self.count, self.block, self.local_blocks = count, block, local_blocks
        rows, heads, _ = batch.q.shape
        self.weights = None if block else torch.randn(rows, heads, device=batch.q.device)
        self.indices = batch.q.new_full((rows, heads if block else 1, count), -2, dtype=torch.int32)
        if batch.q.is_cuda:
            torch.cuda.synchronize(batch.q.device)

    def _scores(self, sequence: int, first: int, queries: torch.Tensor) -> torch.Tensor:
        """[queries, lists, candidates], with -inf for those that are hidden."""
        batch = self.batch
        k = batch.history(batch.key_cache, sequence, torch.float64)[0]
        scores = batch.q[first + queries].double() @ k.T / batch.shape.dim**0.5
        if self.weights is not None:
            scores = self.weights[first + queries, None].double() @ scores.relu_()
        scores.masked_fill_(~batch.visible(sequence, queries)[:, None], -torch.inf)
        if not self.block:
            return scores
        scores = by_block(scores, self.block, -torch.inf).amax(-1)
        own = (queries + len(k) - int(batch.queries[sequence])) // self.block
        behind = own[:, None, None] - torch.arange(scores.shape[-1], device=k.device)
        local = (behind >= 0) & (behind < self.local_blocks) & (scores > -torch.inf)
        return scores.masked_fill_(local, torch.inf)

    def _is_right(self, entries: torch.Tensor, scores: torch.Tensor) -> bool:
        count = min(self.count, int((scores > -torch.inf).sum()))
        chosen = entries[:count].long()
        bounded = torch.cat([chosen.new_tensor([-1]), chosen, chosen.new_tensor([len(scores)])])
        if (entries[count:] != -1).any() or (bounded.diff() <= 0).any():
            return False
        slack = TOLERANCE * scores.nan_to_num(posinf=0, neginf=0).abs().max()
        return bool(scores.index_fill(0, chosen, -torch.inf).max() <= scores[chosen].min() + slack)

    def check(self) -> None:
        """Checks the lists of four queries in each of three sequences."""
        batch = self.batch
        for sequence in {0, batch.shape.batch // 2, batch.shape.batch - 1}:
            first, queries = batch.sample_rows(sequence, 4)
            lists = self.indices[first + queries].flatten(0, 1)
            scores = self._scores(sequence, first, queries).flatten(0, 1)
            if not all(map(self._is_right, lists, scores)):
                raise Failure(f"{batch.shape} is wrong: a list of sequence {sequence}")
