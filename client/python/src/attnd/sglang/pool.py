"""The KV pool: SGLang gives out its slots, and attnd has the memory."""

import logging
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

import attnd
from attnd.torch._engines import calibrated
from attnd.v1 import attnd_pb2 as pb


def group_of(layers: list[Any], cache_dtype: torch.dtype) -> attnd.LayerGroup:
    """Without its pages. With no calibrated scales, fp8 keeps one for each token and head."""
    group = attnd.LayerGroup(
        layers=[layer.layer_id for layer in layers],
        kv_heads=layers[0].tp_k_head_num,
        key_dim=layers[0].qk_head_dim,
        value_dim=layers[0].v_head_dim,
    )
    if cache_dtype == torch.float8_e4m3fn:
        group.dtype = pb.DATA_TYPE_FP8
        keys = [float(layer.k_scale or 1) for layer in layers for _ in range(group.kv_heads)]
        values = [float(layer.v_scale or 1) for layer in layers for _ in range(group.kv_heads)]
        if calibrated(keys + values):
            group.key_scales.extend(keys)
            group.value_scales.extend(values)
    return group


class AttndPool(MHATokenToKVPool):
    #: `open` sets these two.
    remote: attnd.Pool
    layers: list[Any]

    def open(self, client: attnd.Client, layers: list[Any], device: str = "") -> None:
        """Makes a caller's pool for `RadixAttention` layers of one shape."""
        group = group_of(layers, self.dtype)
        group.page_size = self.page_size
        group.pages = self.size // self.page_size + 1  # SGLang keeps page 0 for padding.
        for layer in layers:
            layer.allow_fused_kv_store = False  # Or on a GPU the rotary kernel stores K and V.
        dtype = "fp8" if group.dtype == pb.DATA_TYPE_FP8 else self.dtype
        self.remote = client.create_pool([group], dtype, owner="caller", device=device)
        self.layers = layers
        logging.getLogger(__name__).info(
            "The KV cache of %d tokens and %.2f GiB is on attnd's %s at %s",
            self.size,
            self.remote.inspect().bytes / 2**30,
            self.remote.spec.device,
            self.remote.address,
        )

    def _create_buffers(self) -> None:
        self.k_buffer: list[torch.Tensor] = []
        self.v_buffer: list[torch.Tensor] = []

    def _finalize_allocation_log(self, num_tokens: int) -> None:
        """`open` logs in its place."""

    def _no_local_cache(self, *_: object, **__: object) -> NoReturn:
        raise attnd.Unsupported("SGLang has asked for the KV cache's memory, which is on attnd")

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = _no_local_cache
    get_cpu_copy = load_cpu_copy = move_kv_cache = get_contiguous_buf_infos = _no_local_cache
