"""The worker: it opens one pool on attnd where vLLM's own would allocate the KV cache."""

import dataclasses
import functools
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    KVCacheConfig,
    SlidingWindowSpec,
    UniformTypeKVCacheSpecs,
)

import attnd
from attnd.vllm._ranks import Rank
from attnd.vllm.backend import AttndBackend, AttndImpl, Place, scales_of

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

_log = init_logger("vllm.attnd")
# Their subclasses keep more than each token's K and V, or follow other rules.
_PLAIN_SPECS = (FullAttentionSpec, SlidingWindowSpec, ChunkedLocalAttentionSpec)


class AttndWorker(Worker):
    _pool: attnd.Pool | None = None

    @functools.cached_property
    def _remote(self) -> Rank:
        return Rank(self.rank, self.parallel_config.world_size)

    def determine_available_memory(self) -> int:
        """The size of the pool, which local memory does not limit."""
        config = self.cache_config
        wanted: int | None = config.kv_cache_memory_bytes
        # vLLM's own method must run, as it compiles the model. Given a size, it measures nothing.
        config.kv_cache_memory_bytes = 1
        try:
            super().determine_available_memory()
        finally:
            config.kv_cache_memory_bytes = wanted
        return wanted or self._remote.default_pool_bytes()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if self.vllm_config.kv_transfer_config is not None:
            raise attnd.Unsupported("a KV connector needs a local cache, and attnd leaves none")
        self._open_pool(kv_cache_config)
        super().initialize_from_config(dataclasses.replace(kv_cache_config, kv_cache_tensors=[]))

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._pool is not None and scheduler_output.kv_cache_block_copies:
            sources, targets = zip(*scheduler_output.kv_cache_block_copies, strict=True)
            for group in range(len(self._pool.spec.groups)):
                self._pool.copy_pages(sources, targets, group)
        return super().execute_model(scheduler_output)

    def shutdown(self) -> None:
        self._remote.close()
        super().shutdown()

    def _open_pool(self, config: KVCacheConfig) -> None:
        layers = self.vllm_config.compilation_config.static_forward_context
        fp8 = _is_fp8(layers)
        # Layers share a group when they share their block tables and their shape.
        groups: dict[tuple[int, ...], attnd.LayerGroup] = {}
        placed: list[tuple[Any, int]] = []
        for index, theirs in enumerate(config.kv_cache_groups):
            for name in theirs.layer_names:
                layer, spec = layers[name], theirs.kv_cache_spec
                if isinstance(spec, UniformTypeKVCacheSpecs):
                    spec = spec.kv_cache_specs[name]
                if not _is_ours(layer) or type(spec) not in _PLAIN_SPECS:
                    raise attnd.Unsupported(
                        f"{name} keeps a cache that attnd cannot hold: {type(spec).__name__}"
                    )
                key = index, spec.num_kv_heads, spec.head_size, spec.head_size_v
                group = groups.setdefault(key, _group(spec, config.num_blocks))
                group.layers.append(len(placed))
                if fp8:
                    key_scale, value_scale = scales_of(layer)
                    group.key_scales.extend([key_scale] * spec.num_kv_heads)
                    group.value_scales.extend([value_scale] * spec.num_kv_heads)
                placed.append((layer, list(groups).index(key)))
        if self._pool is not None:
            self._pool.close()
        dtype = "fp8" if fp8 else self.model_config.dtype
        pool = self._pool = self._remote.client.create_pool(groups.values(), dtype, owner="caller")
        for number, (layer, index) in enumerate(placed):
            layer.impl.place = Place(pool, index, number, scales_of(layer) if fp8 else None)
        _log.info(
            "Rank %d keeps its KV cache of %.2f GiB on attnd's %s at %s",
            self.rank,
            pool.inspect().bytes / 2**30,
            pool.spec.device,
            pool.address,
        )


def _is_ours(layer: Any) -> bool:
    return isinstance(getattr(layer, "impl", None), AttndImpl)


def _is_fp8(layers: dict[str, Any]) -> bool:
    """Each layer has its own cache type, which may not be the engine's."""
    kinds = {layer.impl.kv_cache_dtype for layer in layers.values() if _is_ours(layer)}
    for kind in kinds:
        if kind not in AttndBackend.supported_kv_cache_dtypes:
            raise attnd.Unsupported(f"kv_cache_dtype is {kind}, but attnd has auto and fp8 (e4m3)")
    if "auto" in kinds and len(kinds) > 1:
        raise attnd.Unsupported(
            f"the layers have the cache types {' and '.join(sorted(kinds))}, as with "
            "kv_cache_dtype_skip_layers, but attnd's pool has one type"
        )
    return bool(kinds - {"auto"})


def _group(spec: Any, pages: int) -> attnd.LayerGroup:
    return attnd.LayerGroup(
        kv_heads=spec.num_kv_heads,
        key_dim=spec.head_size,
        value_dim=spec.head_size_v,
        page_size=spec.block_size,
        pages=pages,
    )
