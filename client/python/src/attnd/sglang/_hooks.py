"""Every place where the plugin enters SGLang."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from attnd.sglang import _models, _placement, _settings
from attnd.sglang.backend import AttndBackend
from attnd.sglang.pool import AttndPool, group_of
from attnd.torch._engines import token_bytes

Original = Callable[..., Any]

_CONFIGURATOR = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_DECODE_RUNNER = "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
_GRAPHS = "model_executor.runner_backend.full_cuda_graph_backend.FullCudaGraphBackend"


def install() -> None:
    hooks: dict[str, Original] = {
        f"{_CONFIGURATOR}.configure": _configure,
        f"{_CONFIGURATOR}._profile_available_bytes": _pool_bytes,
        f"{_CONFIGURATOR}._resolve_kv_pool_class": _pool_class,
        "model_executor.model_runner.ModelRunner._forward_raw": _forward,
        "model_executor.runner.base_runner.BaseRunner._dummy_run": _warm_up,
        f"{_DECODE_RUNNER}.capture_one_shape": _warm_up,  # It may also run the model to tune it.
        f"{_GRAPHS}.capture_one": _capture,
        f"{_GRAPHS}.replay": _replay,
        "managers.scheduler.Scheduler.release_host_resources": _release,
    }
    for name, hook in hooks.items():
        pkgutil.resolve_name(target := f"sglang.srt.{name}")  # SGLang only logs a missing one.
        HookRegistry.register(target, hook, HookType.AROUND)
    add_attention_backend_choices([_settings.BACKEND])
    register_attention_backend(_settings.BACKEND)(AttndBackend)
    register_resolution_hook("validate_removed_options")(_resolve)  # The first step.


def _resolve(server_args: Any, previous: Original) -> None:
    previous(server_args)
    _settings.warn_of_release()
    _settings.check(server_args)
    _settings.choose(server_args)


def _configure(original: Original, configurator: Any, **options: Any) -> Any:
    _settings.check(configurator.server_args)  # SGLang has since derived some from the model.
    layers = _models.checked_layers(configurator)
    result = original(configurator, **options)
    _models.check_pool(result.token_to_kv_pool, configurator.model_dtype)
    rank = _placement.rank(configurator.device, configurator.gpu_id)
    result.token_to_kv_pool.open(rank.client, layers, rank.device())
    return result


def _pool_bytes(original: Original, configurator: Any, pre_model_load_memory: float) -> int:
    """SGLang divides it by the bytes of a token's K and V, which leave out their scales."""
    dtype = configurator.kv_cache_dtype
    group = group_of(_models.checked_layers(configurator), dtype)
    counted = len(group.layers) * group.kv_heads * (group.key_dim + group.value_dim)
    share = counted * dtype.itemsize / token_bytes(group, dtype)
    return _placement.pool_bytes(configurator, pre_model_load_memory, share)


def _pool_class(original: Original, configurator: Any, *, kind: str, default: type) -> Any:
    return AttndPool if kind == "mha" else original(configurator, kind=kind, default=default)


def _forward(original: Original, runner: Any, *arguments: Any, **options: Any) -> Any:
    with runner.attn_backend.forward_pass():
        return original(runner, *arguments, **options)


def _warm_up(original: Original, runner: Any, *arguments: Any, **options: Any) -> Any:
    with runner.model_runner.attn_backend.warming_up():
        return original(runner, *arguments, **options)


def _capture(
    original: Original, graphs: Any, shape_key: Any, *arguments: Any, **options: Any
) -> Any:
    with _backend_of(graphs).capturing(shape_key, shape_key.size):
        return original(graphs, shape_key, *arguments, **options)


def _replay(original: Original, graphs: Any, shape_key: Any, batch: Any, **options: Any) -> Any:
    _backend_of(graphs).begin(batch, graph=shape_key)  # The batch has no padding here.
    return original(graphs, shape_key, batch, **options)


def _release(original: Original, scheduler: Any) -> None:
    original(scheduler)
    scheduler.tp_worker.model_runner.token_to_kv_pool.remote.close()


def _backend_of(graphs: Any) -> AttndBackend:
    backend: AttndBackend = graphs._cuda_graph_runner.model_runner.attn_backend
    return backend
