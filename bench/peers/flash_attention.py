"""FlashAttention-3, from the hopper/ folder of Dao-AILab/flash-attention."""

from functools import partial

import flash_attn_interface as library

from bench.lib.batch import Batch
from bench.peers.inputs import Attend, Settings, by_sequence, latent_and_rotary, page_table

SPLITS = (0, 1, 2, 4, 8, 16, 32)  # 0 is its own choice.


def prefill(batch: Batch, packed: bool) -> Attend:
    q, k, v = (by_sequence(batch, rows) for rows in (batch.q, batch.k, batch.v))
    return partial(library.flash_attn_func, q, k, v, causal=batch.shape.causal, pack_gqa=packed)


def decode(batch: Batch, splits: int, planned: bool) -> Attend:
    """With `planned`, the kernel that schedules the batch runs once and is not timed."""
    shape, page_size = batch.shape, batch.variant.page_size
    q, qv = by_sequence(batch, batch.q), None
    k, v = batch.k.transpose(1, 2), batch.v.transpose(1, 2)
    if batch.variant.v_in_k:
        (qv, q), (v, k) = latent_and_rotary(batch, q), latent_and_rotary(batch, k)
    table = page_table(batch)
    options = {"cache_seqlens": batch.keys.to(q.device), "num_splits": splits, "pack_gqa": True}
    if planned:
        options["scheduler_metadata"] = library.get_scheduler_metadata(
            *(shape.batch, 1, table.shape[1] * page_size, shape.heads, shape.kv_heads, q.shape[-1]),
            qkv_dtype=q.dtype,
            headdim_v=shape.v_dim,
            page_size=page_size,
            **options,
        )
    options.update(qv=qv, page_table=table, softmax_scale=shape.dim**-0.5)
    return partial(library.flash_attn_with_kvcache, q, k, v, **options)


def settings(batch: Batch) -> Settings:
    if batch.variant.page_size:
        planned: Settings = {
            f"splits: {splits or 'auto'}": partial(decode, batch, splits, True) for splits in SPLITS
        }
        return {**planned, "unplanned": partial(decode, batch, 0, False)}
    offer: Settings = {"plain": partial(prefill, batch, False)}
    if batch.shape.heads != batch.shape.kv_heads:
        offer["packed GQA"] = partial(prefill, batch, True)
    return offer
