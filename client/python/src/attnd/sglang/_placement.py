"""The server of this process's rank, and the size of its pool."""

import functools
import gc
from typing import Any

import torch
from sglang.srt.mem_cache.kv_cache_configurator import mm_runtime_reservation_gb
from sglang.srt.runtime_context import get_mm, get_parallel, get_schedule
from sglang.srt.utils.device import get_available_gpu_memory

from attnd._ranks import Rank, targets_in
from attnd.sglang import SERVER_VARIABLE
from attnd.torch._engines import gpu_uuid


@functools.cache
def rank(device: str, gpu_id: int) -> Rank:
    parallel = get_parallel()
    size = parallel.launch_world_size  # Of one data-parallel replica.
    number = (parallel.dp_rank or 0) * size + parallel.launch_world_rank
    uuid = gpu_uuid(torch.device(device, gpu_id))
    return Rank(targets_in(SERVER_VARIABLE), number, parallel.dp_size * size, uuid)


def pool_bytes(configurator: Any, gib_before_loading: float, share: float) -> int:
    """The `share` of a pool that is K and V.

    The ranks of a replica share their slots, so all take the least that any has room for.
    """
    place = configurator.device, configurator.gpu_id
    gib_for_activations = gib_before_loading * (1 - get_schedule().mem_fraction_static)
    gib_for_images = mm_runtime_reservation_gb(
        is_multimodal=configurator.model_config.is_multimodal,
        mm_feature_transport=get_mm().mm_feature_transport,
    )
    gc.collect()  # Loading leaves tensors in cycles.
    gib_free = get_available_gpu_memory(*place) - gib_for_activations - gib_for_images
    free_on_gpu = int(gib_free * 2**30)
    room = torch.tensor(int(share * rank(*place).default_pool_bytes(free_on_gpu)), device="cpu")
    group = get_parallel().world_group.cpu_group
    torch.distributed.all_reduce(room, torch.distributed.ReduceOp.MIN, group)
    return int(room)
