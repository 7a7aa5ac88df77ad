"""The groups that vLLM's engine will make of the layers, which it never tells a worker in time."""

import importlib.util
from typing import Any

import torch
from vllm.distributed import get_pp_group


def planned_groups(runner: Any) -> list[Any]:
    """Of the whole model. The ranks of all pipeline stages must call it together."""
    config, stages = runner.vllm_config, get_pp_group()
    if hasattr(runner, "get_kv_cache_layer_configs"):  # From vLLM 0.35.
        layers = [runner.get_kv_cache_layer_configs()] * stages.world_size
    else:
        layers = [runner.get_kv_cache_spec()] * stages.world_size
    if stages.world_size > 1:
        torch.distributed.all_gather_object(layers, layers[0], stages.cpu_group)
    if importlib.util.find_spec("vllm.v1.core.kv_cache_planning"):  # From vLLM 0.33.
        from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

        return list(get_global_kv_cache_groups(config, layers))
    from vllm.v1.core.kv_cache_utils import get_kv_cache_groups

    return list(get_kv_cache_groups(config, {n: x for each in layers for n, x in each.items()}))
