"""The worker: it opens one pool on attnd where vLLM's own would allocate the KV cache."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_memory_node_info
from vllm.v1.worker.utils import add_kv_sharing_layers_to_kv_cache_groups

import attnd
from attnd._ranks import Rank, targets_in
from attnd.torch._engines import gpu_uuid
from attnd.vllm import SERVER_VARIABLE, _layout, _settings, _states
from attnd.vllm._graphs import recorded_graphs
from attnd.vllm._passes import Passes
from attnd.vllm._planning import planned_groups
from attnd.vllm.backend import RemoteImpl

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
        """What vLLM would need for as many blocks as the pool will have."""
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
        room = self._room_on_gpu(bool(wanted)) - for_decoders if on_gpu else _room_on_host()
        specs = _layout.specs_in(planned_groups(self.model_runner), self._context)
        counted: int = max(sum(spec.page_size_bytes for spec in each.values()) for each in specs)
        return counted * self._blocks(specs, wanted, room)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        config = copy.deepcopy(kv_cache_config)
        specs = _layout.specs_in(config.kv_cache_groups, self._context)
        self._open_pool(specs, config.num_blocks)
        config.kv_cache_tensors = _states.tensors(specs, config.num_blocks)
        with self._sharing_hidden(config):
            super().initialize_from_config(config)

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

    def _room_on_gpu(self, has_size: bool) -> int:
        """What the largest forward pass leaves.

        As in vLLM, --gpu-memory-utilization bounds only a cache whose size was not given.
        """
        device = self.device
        unused = torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
        unrequested: int = 0 if has_size else self.init_snapshot.free_memory - self.requested_memory
        return torch.cuda.mem_get_info(device)[0] + unused - max(unrequested, _GPU_HEADROOM)

    def _blocks(self, specs: _layout.Specs, pool_bytes: int | None, room: int) -> int:
        """Each has its pages in the pool, and in a hybrid model its states in the rank's `room`."""
        remote = _layout.lay_out(specs, self._layers(), self.model_config.dtype).block_bytes
        local = _states.block_bytes(specs)
        if not pool_bytes:
            blocks = self._remote.default_pool_bytes(room * remote // (remote + local)) // remote
            return min(blocks, max(room, 0) // local) if local else blocks
        blocks = pool_bytes // remote
        if local and blocks * local > room:
            raise attnd.ResourceExhausted(
                f"kv_cache_memory_bytes is {pool_bytes}, whose blocks need {blocks * local} bytes "
                f"of the rank's own memory for recurrent states, but {room} are left: lower it, or "
                "raise block_size"
            )
        return blocks

    @property
    def _context(self) -> dict[str, Any]:
        """All the layers of this rank, by name."""
        layers: dict[str, Any] = self.vllm_config.compilation_config.static_forward_context
        return layers

    def _layers(self) -> dict[str, Any]:
        layers = self._context.items()
        return {n: x for n, x in layers if isinstance(getattr(x, "impl", None), RemoteImpl)}

    def _owners(self) -> dict[str, str]:
        """For each layer that reads another's K and V, that one's name."""
        return {
            name: owner
            for name, layer in self._layers().items()
            if (owner := getattr(layer, "kv_sharing_target_layer_name", None))
        }

    @contextlib.contextmanager
    def _sharing_hidden(self, config: Any) -> Iterator[None]:
        """vLLM would give a layer its owner's tensor, and there is none."""
        owners = self._owners()
        add_kv_sharing_layers_to_kv_cache_groups(owners, config.kv_cache_groups)
        getattr(self.model_runner, "shared_kv_cache_layers", {}).clear()
        for name in owners:
            self._context[name].kv_sharing_target_layer_name = None
        yield
        for name, owner in owners.items():
            self._context[name].kv_sharing_target_layer_name = owner

    def _open_pool(self, specs: _layout.Specs, blocks: int) -> None:
        layers, owners, dtype = self._layers(), self._owners(), self.model_config.dtype
        layout = _layout.lay_out(specs, layers, dtype, blocks)
        for layer in layers.values():
            layer.impl.adopt(layer)
        if self._passes is not None:
            self._passes.pool.close()
        pool = self._remote.client.create_pool(
            layout.groups, dtype, owner="caller", device=self._remote.device()
        )
        self._passes = Passes(pool, self.device)
        for name, layer in layers.items():
            layer.impl.passes, layer.impl.stores = self._passes, name not in owners
            layer.impl.place = layout.places[owners.get(name, name)]
            # vLLM zeroes the new blocks of some models. attnd never reads what is left in one.
            layer.kv_cache = torch.empty(blocks, 0, dtype=torch.uint8, device="meta")
        _log.info(
            "Rank %d keeps its KV cache of %.2f GiB on attnd's %s at %s",
            self.rank,
            pool.inspect().bytes / 2**30,
            pool.spec.device,
            pool.address,
        )


def _room_on_host() -> int:
    """Half of what is free, since the server's pool may take as much."""
    free: int = get_memory_node_info().available_memory
    return free // 2
