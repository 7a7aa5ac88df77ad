"""FlashMLA. Its decode kernels take pages of 64, and schedule a batch on their first call."""

from functools import partial

import flash_mla as library
import torch

from bench.lib.batch import Batch
from bench.peers.inputs import Attend, Settings, by_sequence, page_table


def decode(batch: Batch) -> Attend:
    shape = batch.shape
    q, cache = by_sequence(batch, batch.q), batch.k.transpose(1, 2)
    table, keys = page_table(batch), batch.keys.to(q.device)
    schedule = library.get_mla_metadata(keys, shape.heads, 1)
    return lambda: library.flash_mla_with_kvcache(q, cache, table, keys, shape.v_dim, *schedule)[0]


def slots(batch: Batch, indices: torch.Tensor) -> torch.Tensor:
    """Its lists name places in the cache and not positions. Finding those is not timed."""
    page_size, positions = batch.variant.page_size, indices[:, 0].long()
    tables = page_table(batch).repeat_interleave(batch.queries.to(indices.device), 0)
    pages = tables.gather(1, positions.clamp(min=0) // page_size)
    return (pages * page_size + positions % page_size).masked_fill(positions < 0, -1).int()


def sparse_decode(batch: Batch, indices: torch.Tensor, queries: int) -> Attend:
    """From records. Each `queries` rows are passed as one sequence."""
    q, lists = (rows.unflatten(0, (-1, queries)) for rows in (batch.q, slots(batch, indices)))
    cache = batch.k.squeeze(1).unsqueeze(2)
    schedule = library.get_mla_metadata()
    return lambda: library.flash_mla_with_kvcache(
        q, cache, None, None, batch.shape.v_dim, *schedule, is_fp8_kvcache=True, indices=lists
    )[0]


def sparse_prefill(batch: Batch, indices: torch.Tensor) -> Attend:
    """From bf16."""
    shape = batch.shape
    cache, lists = batch.k.view(-1, 1, shape.dim), slots(batch, indices)[:, None]
    return lambda: library.flash_mla_sparse_fwd(batch.q, cache, lists, shape.dim**-0.5)[0]


def settings(batch: Batch) -> Settings:
    indices = batch.indices
    if not batch.variant.v_in_k:
        return {}
    if indices is None:
        return {"dense": partial(decode, batch)}
    if batch.variant.scaling != "record":
        return {"sparse prefill": partial(sparse_prefill, batch, indices)}
    return {
        f"sparse decode by {queries}": partial(sparse_decode, batch, indices, queries)
        for queries in {1, int(batch.queries[0])}
    }
