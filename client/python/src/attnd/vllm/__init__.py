"""The vLLM plugin. It does nothing unless $ATTND_VLLM_SERVER names a server.

vLLM imports this module in every process, so it imports vLLM only once it is turned on.
"""

import os
from typing import Any

import attnd

SERVER_VARIABLE = "ATTND_VLLM_SERVER"

_BACKEND = "attnd.vllm.backend.AttndBackend"
_WORKER = "attnd.vllm.worker.AttndWorker"
# The names that attnd's back end takes, and the one that vLLM itself chooses for some models.
_REPLACED_BACKENDS = ("CUSTOM", "CPU_ATTN", "TRITON_ATTN")


def servers() -> list[str]:
    """Addresses, or one gRPC target that may have several servers."""
    text = os.environ.get(SERVER_VARIABLE, "").strip()
    if text.startswith(("ipv4:", "ipv6:")):
        return [text]
    return [name.strip() for name in text.split(",") if name.strip()]


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    if not servers():
        return
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    if current_platform.is_cpu():  # It ignores CUSTOM.
        register_backend(AttentionBackendEnum.CPU_ATTN, _BACKEND)

    def configure(config: Any) -> None:
        _check_settings(config)
        # A back end alone would save no memory, since the worker allocates the KV pool.
        config.parallel_config.worker_cls = _WORKER
        config.attention_config.backend = AttentionBackendEnum.CUSTOM
        # Hybrid groups take turns with the same memory, where each of attnd's has its own.
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        type(current_platform).check_and_update_config(config)

    current_platform.check_and_update_config = configure


def _check_settings(config: Any) -> None:
    """Refuses the settings that the plugin would overrule."""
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
    if config.scheduler_config.disable_hybrid_kv_cache_manager is False:
        raise attnd.InvalidArgument(
            f"the hybrid KV cache manager is turned on, but {SERVER_VARIABLE} needs it off"
        )
