"""The releases and settings of vLLM that the plugin takes, and those that it sets."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import attnd
from attnd.vllm import SERVER_VARIABLE

#: Those that scripts/test-vllm has passed on.
CHECKED_RELEASES = ("0.32", "0.33", "0.34", "0.35", "0.36")

_WORKER = "attnd.vllm.worker.AttndWorker"
# The names that attnd's back end takes, and the one that vLLM itself chooses for some models.
_REPLACED_BACKENDS = ("CUSTOM", "CPU_ATTN", "TRITON_ATTN")
_ENGINES = "attnd_engines"

# Each of these must be unset, false, 0 or missing from the release.
_REFUSED = {
    "model_config.hf_text_config.index_topk": "attnd's back end has no sparse attention",
    "model_config.is_encoder_decoder": "attnd's back end has no cross-attention",
    "model_config.enable_sleep_mode": "sleep would not free attnd's pool",
    "kv_transfer_config": "a KV connector needs a local cache, and attnd leaves none",
    "cache_config.kv_offloading_size": "offloading needs a local cache, and attnd leaves none",
    "cache_config.enable_extensible_kv_cache": "attnd's pool cannot grow",
    "cache_config.kv_sharing_fast_prefill": "attnd's layers all take a batch's every token",
    "attention_config.mla_prefill_backend": "MLA's prefill runs on attnd",
    "attention_config.hisparse_config": "attnd's back end has no sparse attention",
    "speculative_config.enable_adaptive_verification": "attnd needs query lengths on the host",
}
_FORCED_FOR_CPU_MLA = (
    ("cache_config", "block_size"),
    ("cache_config", "enable_prefix_caching"),
    ("scheduler_config", "enable_chunked_prefill"),
    ("scheduler_config", "max_num_batched_tokens"),
)
_CONTEXT_PARALLEL = ("decode_context_parallel_size", "prefill_context_parallel_size")


def caveat(version: str) -> str | None:
    if ".".join(version.split(".")[:2]) in CHECKED_RELEASES:
        return None
    return (
        f"attnd's plugin has been checked with vLLM {CHECKED_RELEASES[0]} to "
        f"{CHECKED_RELEASES[-1]}, but this is {version}. It may fail, or miss a new setting."
    )


def check(config: Any) -> None:
    """Refuses the settings that the plugin would overrule or ignore."""
    for path, reason in _REFUSED.items():
        if _setting(config, path):
            raise attnd.Unsupported(f"{path.rpartition('.')[2]} is set, but {reason}")
    for name in _CONTEXT_PARALLEL:
        if (size := getattr(config.parallel_config, name, 1)) > 1:
            raise attnd.Unsupported(f"{name} is {size}, but attnd's ranks hold whole sequences")
    if config.parallel_config.worker_cls not in ("auto", _WORKER):
        raise attnd.InvalidArgument(
            f"worker_cls is {config.parallel_config.worker_cls}, but {SERVER_VARIABLE} needs "
            "attnd's own worker"
        )
    attention = config.attention_config
    for backend in (attention.backend, *attention.backend_per_kind.values()):
        if backend is not None and backend.name not in _REPLACED_BACKENDS:
            raise attnd.InvalidArgument(
                f"the attention back end is {backend.name}, but {SERVER_VARIABLE} needs attnd's own"
            )


def apply(config: Any) -> None:
    # A back end alone would save no memory, since the worker allocates the KV pool.
    config.parallel_config.worker_cls = _WORKER
    if hasattr(config.cache_config, "enable_extensible_kv_cache"):
        config.cache_config.enable_extensible_kv_cache = False
    config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False  # It writes locally.
    # A span's first token needs its last. vLLM sets this on GPUs alone.
    if _setting(config, "model_config.is_mm_prefix_lm"):
        config.scheduler_config.disable_chunked_mm_input = True
    # Each engine of a dense model is later told that it is the only one.
    count = config.parallel_config.data_parallel_size
    if count > 1 and isinstance(config.additional_config, dict):
        config.additional_config = config.additional_config | {_ENGINES: count}


@contextlib.contextmanager
def without_cpu_mla_limits(config: Any) -> Iterator[None]:
    """Undoes what the CPU platform, in this block, forces for the sake of its own MLA kernel."""
    paths = _FORCED_FOR_CPU_MLA if _setting(config, "model_config.use_mla") else ()
    kept = [(part, name, getattr(getattr(config, part), name)) for part, name in paths]
    yield
    for part, name, value in kept:
        setattr(getattr(config, part), name, value)


def engines(config: Any) -> int:
    """How many data-parallel engines there are."""
    noted = config.additional_config if isinstance(config.additional_config, dict) else {}
    parallel = config.parallel_config
    return int(
        max(noted.get(_ENGINES, 1), parallel.data_parallel_size, parallel.data_parallel_index + 1)
    )


def _setting(config: Any, path: str) -> Any:
    return functools.reduce(lambda part, name: getattr(part, name, None), path.split("."), config)
