"""FlashInfer's batch wrappers, which plan on the host before they are timed."""

from functools import cache, partial

import flashinfer as library
import torch

from bench.lib.batch import Batch
from bench.lib.harness import MIB
from bench.peers.inputs import Attend, Settings, latent_and_rotary

# It takes D = 96 too, but then reads outside its buffers, which ends the whole run.
VALUE_DIMS = (64, 128, 256)


@cache
def workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(512 * MIB, dtype=torch.uint8, device=device)


def offsets(batch: Batch, counts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int().to(batch.q.device)


def page_lists(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each sequence's pages begin, and all the pages."""
    counts = torch.tensor([len(table) for table in batch.tables])
    return offsets(batch, counts), batch.pages.to(batch.q.device)


def prefill(batch: Batch, backend: str) -> Attend:
    shape, q = batch.shape, batch.q
    wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace(q.device), backend=backend)
    wrapper.plan(
        *(offsets(batch, batch.queries), offsets(batch, batch.keys)),
        *(shape.heads, shape.kv_heads, shape.dim),
        head_dim_vo=shape.v_dim,
        causal=shape.causal,
        q_data_type=q.dtype,
    )
    return partial(wrapper.run, q, batch.k.squeeze(2), batch.v.squeeze(2))


def decode(batch: Batch, tensor_cores: bool, split: bool = True) -> Attend:
    shape, q, page_size = batch.shape, batch.q, batch.variant.page_size
    wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
        workspace(q.device), "HND", use_tensor_cores=tensor_cores
    )
    in_last_page = ((batch.keys - 1) % page_size + 1).to(q.device)
    wrapper.plan(
        *(*page_lists(batch), in_last_page, shape.heads, shape.kv_heads, shape.dim, page_size),
        q_data_type=q.dtype,
        kv_data_type=batch.k.dtype,
        disable_split_kv=not split,
    )
    return partial(wrapper.run, q, (batch.k, batch.v))


def mla(batch: Batch, backend: str) -> Attend:
    shape, q = batch.shape, batch.q
    wrapper = library.mla.BatchMLAPagedAttentionWrapper(workspace(q.device), backend=backend)
    wrapper.plan(
        *(offsets(batch, batch.queries), *page_lists(batch), batch.keys.to(q.device)),
        *(shape.heads, shape.v_dim, shape.dim - shape.v_dim, batch.variant.page_size),
        *(shape.causal, shape.dim**-0.5, q.dtype, batch.k.dtype),
    )
    return partial(
        wrapper.run, *latent_and_rotary(batch, q), *latent_and_rotary(batch, batch.k.squeeze(1))
    )


def settings(batch: Batch) -> Settings:
    if batch.shape.v_dim not in VALUE_DIMS and not batch.variant.v_in_k:
        return {}
    if batch.variant.page_size and not batch.variant.v_in_k:
        return {
            "tensor cores": partial(decode, batch, True),
            "tensor cores, no splits": partial(decode, batch, True, False),
            "CUDA cores": partial(decode, batch, False),
        }
    prepare = mla if batch.variant.v_in_k else prefill
    return {backend: partial(prepare, batch, backend) for backend in ("fa2", "fa3")}
