"""FlashMLA's dense decode, which takes pages of 64 and schedules a batch on its first call."""

import flash_mla as library

from bench.lib.batch import Batch
from bench.peers.inputs import Attend, Settings, by_sequence, page_table


def decode(batch: Batch) -> Attend:
    shape = batch.shape
    q, cache = by_sequence(batch, batch.q), batch.k.transpose(1, 2)
    table, keys = page_table(batch), batch.keys.to(q.device)
    schedule = library.get_mla_metadata(keys, shape.heads, 1)
    return lambda: library.flash_mla_with_kvcache(q, cache, table, keys, shape.v_dim, *schedule)[0]


def settings(batch: Batch) -> Settings:
    return {"dense": lambda: decode(batch)} if batch.variant.v_in_k else {}
