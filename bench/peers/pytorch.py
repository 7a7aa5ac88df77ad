"""PyTorch's own attention, on a contiguous copy of the batch."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.lib.batch import Batch
from bench.peers.inputs import Attend, Settings, by_sequence


def attention(batch: Batch, backend: SDPBackend) -> Attend:
    shape = batch.shape
    q = by_sequence(batch, batch.q).transpose(1, 2).contiguous()
    k, v = (
        torch.stack([batch.history(cache, i, q.dtype) for i in range(shape.batch)])
        for cache in (batch.key_cache, batch.value_cache)
    )

    def attend() -> torch.Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads
            ).transpose(1, 2)

    return attend


def settings(batch: Batch) -> Settings:
    if batch.variant.v_in_k:
        return {}
    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if batch.q.is_cuda and batch.shape.dim > 256:
        backends = {"memory-efficient": SDPBackend.EFFICIENT_ATTENTION}
    elif batch.q.is_cuda:
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    return {name: partial(attention, batch, backend) for name, backend in backends.items()}
