"""The vLLM plugin. It does nothing unless $ATTND_VLLM_SERVER names a server.

vLLM imports this module in every process, so it imports vLLM only once it is turned on.
"""

from typing import Any

from attnd._ranks import targets_in

SERVER_VARIABLE = "ATTND_VLLM_SERVER"

_BACKEND = "attnd.vllm.backend.AttndBackend"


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

    register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    if current_platform.is_cpu():  # It ignores CUSTOM.
        register_backend(AttentionBackendEnum.CPU_ATTN, _BACKEND)

    def configure(config: Any) -> None:
        _settings.check(config)
        _settings.apply(config)
        config.attention_config.backend = AttentionBackendEnum.CUSTOM
        type(current_platform).check_and_update_config(config)

    current_platform.check_and_update_config = configure
