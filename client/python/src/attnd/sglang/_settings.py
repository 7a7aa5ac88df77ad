"""The settings of SGLang that the plugin chooses, and those that it refuses."""

import logging
from typing import Any, NoReturn

import sglang
import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs

import attnd
from attnd.sglang import CHECKED_RELEASE, SERVER_VARIABLE

BACKEND = "attnd"
# Each step sends a table with an entry for each page, and SGLang's own default is one token.
_PAGE_SIZE = 16

# The values that a setting may have, besides None.
_OFF = (False,)
_ALLOWED: dict[str, tuple[object, ...]] = {
    "attention_backend": (BACKEND,),
    "decode_attention_backend": (BACKEND,),
    "prefill_attention_backend": (BACKEND,),
    "device": ("cuda", "cpu"),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3"),
    # These read, move or lay out a local cache.
    "disaggregation_mode": ("null",),
    "enable_flexkv": _OFF,
    "enable_hierarchical_cache": _OFF,
    "enable_hisparse": _OFF,
    "enable_kv_cache_sharding": _OFF,
    "enable_lmcache": _OFF,
    "enable_memory_saver": _OFF,
    "enable_page_major_kv_layout": _OFF,
    "enable_pd_role_switch": _OFF,
    "enable_unified_cache_external_linker": _OFF,
    "enable_unified_memory": _OFF,
    "kv_canary": ("none",),
    "prefill_only_disable_kv_cache": _OFF,
    # These attend by other rules, or with kernels of their own.
    "attn_cp_size": (1,),
    "attn_dp_size": (1,),
    "dcp_size": (1,),
    "dllm_algorithm": (),
    "enable_amd_monokernel": _OFF,
    "enable_deterministic_inference": _OFF,
    "enable_mis": _OFF,
    "enable_nvidia_megakernel": _OFF,
    "enable_prefill_cp": _OFF,
    "speculative_algorithm": (),
    # With these, a forward pass is not one run of the layers that the channel has seen.
    "cuda_graph_backend_decode": ("full", "disabled"),
    "cuda_graph_backend_prefill": ("disabled",),
    "cuda_graph_persistence": (),
    "debug_cuda_graph": _OFF,
    "enable_torch_compile": _OFF,
    "enable_two_batch_overlap": _OFF,
    "paged_experts_enable_disk": _OFF,
    "training_free_loop": (),
}
_REFUSED_VARIABLES = (
    "SGLANG_ENABLE_BEAM_DECODE_GRAPH",
    "SGLANG_ENABLE_BEAM_SHARED_CONTEXT_ATTENTION",
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING",
)


def warn_of_release() -> None:
    if sglang.__version__ != CHECKED_RELEASE:
        logging.getLogger(__name__).warning(
            "attnd's plugin depends on SGLang's internals. It was checked with SGLang %s, not %s",
            CHECKED_RELEASE,
            sglang.__version__,
        )


def check(server_args: Any) -> None:
    """Takes the arguments before or after SGLang has resolved them."""
    view = resolving_view(server_args)
    given = [(name, getattr(view, name, None)) for name in _ALLOWED]
    for phase in ("decode", "prefill"):
        given.append((f"cuda_graph_backend_{phase}", _graph_backend(view.cuda_graph_config, phase)))
    refused = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in given
        if value is not None and value not in _ALLOWED[name]
    ]
    refused += [name for name in _REFUSED_VARIABLES if getattr(envs, name).get()]
    if refused:
        refuse(", ".join(dict.fromkeys(refused)))


def refuse(what: str) -> NoReturn:
    raise attnd.Unsupported(f"{SERVER_VARIABLE} is set, but attnd cannot honour {what}")


def choose(server_args: Any) -> None:
    view = resolving_view(server_args)
    declare_resolution(
        server_args,
        "attnd",
        attention_backend=BACKEND,
        page_size=view.page_size or _PAGE_SIZE,
        disable_hybrid_swa_memory=True,  # All layers then have the same slots.
        disable_prefill_cuda_graph=True,
        # A channel cannot record on an AMD GPU.
        disable_decode_cuda_graph=view.disable_decode_cuda_graph or bool(torch.version.hip),
    )


def _graph_backend(config: Any, phase: str) -> object:
    if config is None or isinstance(config, dict):
        return (config or {}).get(phase, {}).get("backend")
    return config[phase].backend
