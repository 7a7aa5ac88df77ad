"""The worker: it opens one pool on attnd where vLLM's own would allocate the KV cache."""

import contextlib
import copy
import functools
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

from attnd._ranks import Rank, targets_in
from attnd.torch._engines import gpu_uuid
from attnd.vllm import SERVER_VARIABLE, _layout, _settings
from attnd.vllm._graphs import recorded_graphs
from attnd.vllm._passes import Passes
from attnd.vllm.backend import AttndImpl

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

_log = init_logger("vllm.attnd")
# The least that a pool leaves of its rank's GPU, for the graphs and channels that come after it.
_GPU_HEADROOM = 2 << 30
# vLLM checks a cache's size against the host's memory, or on a GPU takes video decoders' from it.
_PLACEHOLDER_BYTES = 1 if current_platform.is_cpu() else 1 << 50


class AttndWorker(Worker):
    _passes: Passes | None = None

    @functools.cached_property
    def _remote(self) -> Rank:
        parallel = self.parallel_config
        number, count = self.rank, parallel.world_size
        # Only an external launcher counts the ranks of all data-parallel engines.
        if parallel.distributed_executor_backend != "external_launcher":
            number += parallel.data_parallel_index * count
            count *= _settings.engines(self.vllm_config)
        return Rank(targets_in(SERVER_VARIABLE), number, count, gpu_uuid(self.device))

    def determine_available_memory(self) -> int:
        """The size of the pool."""
        config = self.cache_config
        wanted: int | None = config.kv_cache_memory_bytes
        if on_gpu := self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        # vLLM's own method must run, as it compiles the model. Given a size, it measures nothing.
        config.kv_cache_memory_bytes = _PLACEHOLDER_BYTES
        try:
            for_decoders = _PLACEHOLDER_BYTES - super().determine_available_memory()
        finally:
            config.kv_cache_memory_bytes = wanted
        free = self._room_on_gpu() - for_decoders if on_gpu else 0
        size = wanted or self._remote.default_pool_bytes(free)
        if self.vllm_config.scheduler_config.disable_hybrid_kv_cache_manager:
            return size
        return size // _layout.overhead(self._layers())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._open_pool(kv_cache_config)
        without_memory = copy.copy(kv_cache_config)
        without_memory.kv_cache_tensors = []
        super().initialize_from_config(without_memory)

    def compile_or_warm_up_model(self) -> Any:
        assert self._passes is not None
        with self._ending(), recorded_graphs(self._passes):
            return super().compile_or_warm_up_model()

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._passes is not None and scheduler_output.kv_cache_block_copies:
            sources, targets = zip(*scheduler_output.kv_cache_block_copies, strict=True)
            for group in range(len(self._passes.pool.spec.groups)):
                self._passes.pool.copy_pages(sources, targets, group)
        with self._ending():
            return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with self._ending():  # A draft model runs here.
            return super().sample_tokens(grammar_output)

    def execute_dummy_batch(self) -> None:
        with self._ending():
            super().execute_dummy_batch()

    def shutdown(self) -> None:
        if "_remote" in vars(self):
            self._remote.close()
        super().shutdown()

    def _ending(self) -> contextlib.AbstractContextManager[None]:
        """For a pass that leaves out some of a group's layers, as it does a draft model's."""
        return self._passes.ending() if self._passes else contextlib.nullcontext()

    def _room_on_gpu(self) -> int:
        """What the largest forward pass leaves, within --gpu-memory-utilization."""
        device = self.device
        unused = torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
        unrequested: int = self.init_snapshot.free_memory - self.requested_memory
        return torch.cuda.mem_get_info(device)[0] + unused - max(unrequested, _GPU_HEADROOM)

    def _layers(self) -> dict[str, Any]:
        layers = self.vllm_config.compilation_config.static_forward_context
        return {n: x for n, x in layers.items() if isinstance(getattr(x, "impl", None), AttndImpl)}

    def _open_pool(self, config: Any) -> None:
        layers = self._layers()
        layout = _layout.lay_out(config, layers, self.model_config.dtype)
        if self._passes is not None:
            self._passes.pool.close()
        pool = self._remote.client.create_pool(
            layout.groups, layout.dtype, owner="caller", device=self._remote.device()
        )
        self._passes = Passes(pool, self.device)
        for name, place in layout.places.items():
            layers[name].impl.passes, layers[name].impl.place = self._passes, place
        _log.info(
            "Rank %d keeps its KV cache of %.2f GiB on attnd's %s at %s",
            self.rank,
            pool.inspect().bytes / 2**30,
            pool.spec.device,
            pool.address,
        )
