"""Turns the masks of a forward pass into batches, which leave out left padding."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import attnd
from attnd.transformers._cache.sequences import Sequences
from attnd.transformers._masks import Mask


@dataclass(frozen=True)
class Plan:
    """One forward pass, as the server sees it."""

    batch: attnd.Batch
    queries: int
    #: The rows of [batch * queries] that are not left padding, if any are.
    rows: Tensor | None

    def without_padding(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.rows is None:
            return tensors
        return [t[self.rows.to(t.device)] for t in tensors]

    def with_padding(self, out: Tensor, batch: int, fill: Tensor | None = None) -> Tensor:
        """[batch, queries, ...], with `fill` or zeros for left padding."""
        if self.rows is not None:
            padded = out.new_zeros(batch * self.queries, *out.shape[1:])
            if fill is not None:
                padded.copy_(fill)
            out = padded.index_copy_(0, self.rows.to(out.device), out)
        return out.view(batch, self.queries, *out.shape[1:])


class Planner:
    def __init__(self, sequences: Sequences, stores_padding: bool) -> None:
        self._sequences, self._stores_padding = sequences, stores_padding
        #: For each row, the tokens before its first stored one.
        self.padding: list[int] = []
        self._plans: dict[Mask, Plan] = {}  # Of the forward pass in progress.

    def begin(self) -> None:
        self._plans.clear()

    def plan(
        self,
        mask: Mask,
        position: int,
        tokens: int,
        queries: int,
        device: torch.device,
        positions: NDArray[np.int64] | None = None,
    ) -> Plan:
        """For `tokens` new ones after `position`, of which the last `queries` attend."""
        plan = self._plans.get(mask)
        if plan is None or plan.queries != queries:
            self._check(mask, position, tokens, queries)
            # Windowed and full layers then share one batch.
            same = (plan for other, plan in self._plans.items() if other.hides_the_same(mask))
            plan = next(same, None) or self._make(mask, position, device, positions)
            self._plans[mask] = plan
        return plan

    def as_stored(self, indices: Tensor) -> Tensor:
        """Positions [batch, ...] that count left padding, as those of the server's sequences."""
        if not any(self.padding):
            return indices
        padding = torch.tensor(self.padding, dtype=indices.dtype)
        padding = padding.to(indices.device, non_blocking=True)
        return (indices - padding.view(-1, *[1] * (indices.dim() - 1))).clamp_(min=-1)

    def _check(self, mask: Mask, position: int, tokens: int, queries: int) -> None:
        end = position + tokens
        if (mask.first_query, mask.keys) != (end - queries, end) or queries > tokens:
            raise attnd.InvalidArgument(
                f"the mask is for {mask.keys} tokens, but the cache has {position} and is given "
                f"{tokens} more"
            )
        if mask.spreads_a_real_token():
            raise attnd.Unsupported(
                "a row of the attention mask hides every key with a finite value, which in PyTorch "
                "hides none: use -inf or a boolean mask"
            )
        if mask.rules.chunk is not None and any(
            held < leading and (held < position or self._stores_padding)
            for held, leading in zip(
                self.padding, mask.leading_padding(len(self.padding)), strict=True
            )
        ):
            raise attnd.Unsupported("chunks start after the left padding, which this cache holds")

    def _make(
        self, mask: Mask, position: int, device: torch.device, positions: NDArray[np.int64] | None
    ) -> Plan:
        pool, handles = self._sequences.pool, self._sequences.handles
        assert pool is not None
        queries, sequences = mask.keys - mask.first_query, []
        for row, leading in enumerate(mask.leading_padding(len(handles))):
            padding = self.padding[row]
            if padding == position and not self._stores_padding and not self._plans:
                padding = self.padding[row] = max(padding, leading)
            if leading < padding and not mask.hides(row, padding):
                raise attnd.Unsupported(
                    f"row {row} of the attention mask shows tokens that were left padding before, "
                    "and which the cache therefore does not hold"
                )
            skipped, appended = (
                max(padding - mask.first_query, 0),
                mask.keys - max(padding, position),
            )
            sequences.append(
                attnd.StepSequence(
                    queries - skipped,
                    sequence=handles[row],
                    position=max(position - padding, 0),
                    appended=None if appended == queries - skipped else appended,
                    mask=mask.of_row(row, queries, padding, skipped),
                )
            )
        rows = None
        if positions is not None:
            positions = np.broadcast_to(positions, (len(handles), queries)).ravel()
        if max(self.padding) > mask.first_query:
            real = np.arange(mask.first_query, mask.keys) >= np.array(self.padding)[:, None]
            rows = torch.from_numpy(np.flatnonzero(real)).to(device, non_blocking=True)
            positions = None if positions is None else positions[real.ravel()]
        if isinstance(pool, attnd.ShardedPool):
            return Plan(pool.batch(sequences), queries, rows)
        return Plan(pool.batch(sequences, positions=positions), queries, rows)


def token_rows(tensor: Tensor) -> Tensor:
    """[batch, heads, tokens, D] as [batch * tokens, heads, D]."""
    return tensor.select(2, 0) if tensor.shape[2] == 1 else tensor.transpose(1, 2).flatten(0, 1)
