"""The vLLM plugin. It does nothing unless $ATTND_VLLM_SERVER names a server.

vLLM imports this module in every process, so it imports vLLM only once it is turned on.
"""

import contextlib
from pkgutil import resolve_name
from typing import Any

import attnd
from attnd._ranks import targets_in

SERVER_VARIABLE = "ATTND_VLLM_SERVER"

_BACKEND = "attnd.vllm.backend.AttndBackend"
_MLA = "attnd.vllm.mla"


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    if not targets_in(SERVER_VARIABLE):
        return
    import vllm
    from vllm.logger import init_logger

    from attnd.vllm import _settings

    # It comes first, as it may explain why the rest fails.
    if caveat := _settings.caveat(vllm.__version__):
        init_logger("vllm.attnd").warning(caveat)

    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    platform, is_cpu = type(current_platform), current_platform.is_cpu()
    register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    if is_cpu:  # It ignores CUSTOM.
        register_backend(AttentionBackendEnum.CPU_ATTN, _BACKEND)

    def configure(config: Any) -> None:
        _settings.check(config)
        _settings.apply(config)
        config.attention_config.backend = AttentionBackendEnum.CUSTOM
        with _settings.without_cpu_mla_limits(config) if is_cpu else contextlib.nullcontext():
            platform.check_and_update_config(config)

    # vLLM has one name for a plugin's back end, and a model may have both kinds of layer.
    def choose_backend(selected: Any, attn_selector_config: Any, **more: Any) -> Any:
        if attn_selector_config.use_sparse:
            raise attnd.Unsupported("attnd's back end has no sparse attention")
        if attn_selector_config.use_mla:
            return f"{_MLA}.AttndMLABackend"
        return platform.get_attn_backend_cls(selected, attn_selector_config, **more)

    current_platform.check_and_update_config = configure
    current_platform.get_attn_backend_cls = choose_backend
    current_platform.get_mla_prefill_backend_cls = lambda _: resolve_name(f"{_MLA}.NoPrefill")
