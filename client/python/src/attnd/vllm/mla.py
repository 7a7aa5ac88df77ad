"""The MLA back end. The pool holds only the latent, so prefill absorbs its queries as decode does.

vLLM's layer applies the up-projections, on both sides of `forward_mqa`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backend import MLAAttentionImpl

import attnd
from attnd.vllm._builder import Metadata
from attnd.vllm._layout import MLA_RECORD
from attnd.vllm.backend import AttndBackend, RemoteImpl

# The sizes and weights of the up-projections, which the layer keeps.
_PROJECTION_ARGUMENTS = (
    "kv_b_proj",
    "kv_lora_rank",
    "q_lora_rank",
    "qk_head_dim",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)


@dataclass
class _Decodes:
    """One layer's metadata, by which vLLM takes every row for a decode."""

    decode: Metadata
    key: Tensor
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    prefill: None = None


class AttndMLAImpl(RemoteImpl, MLAAttentionImpl[_Decodes]):
    def __init__(self, **arguments: Any) -> None:
        if arguments["kv_sharing_target_layer_name"] is not None:
            raise attnd.Unsupported("attnd's back end cannot share a latent between MLA layers")
        super().__init__(**{k: v for k, v in arguments.items() if k not in _PROJECTION_ARGUMENTS})

    def adopt(self, layer: Any) -> None:
        """vLLM stores the latent before it attends. Here it goes with the queries, in one step."""
        if type(layer) is not MLAAttention:
            raise attnd.Unsupported(
                f"{layer.layer_name} is a {type(layer).__name__}, which uses a local cache with "
                "kernels of its own"
            )

        def forward_impl(
            q: Tensor, latent: Tensor, rotary: Tensor, cache: Tensor, metadata: Any, **more: Any
        ) -> Any:
            if metadata is not None:
                metadata = _Decodes(metadata, _key(latent, rotary), len(q), len(q), len(q))
            return MLAAttention.forward_impl(layer, q, latent, rotary, cache, metadata, **more)

        layer.update_kv_cache = lambda *_, **__: None
        layer.forward_impl = forward_impl

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, metadata: _Decodes, layer: Any
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = q.new_empty(len(q), self.num_heads, layer.kv_lora_rank)
        return self._attend(layer, metadata.decode, q, metadata.key, None, out), None

    def do_kv_cache_update(
        self, latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, *_: Any, **__: Any
    ) -> None:
        self._store(_key(latent, rotary), None, slots.flatten())


class AttndMLABackend(AttndBackend):
    supported_kv_cache_dtypes: ClassVar = [*AttndBackend.supported_kv_cache_dtypes, MLA_RECORD]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[RemoteImpl]:
        return AttndMLAImpl


class NoPrefill:
    """In place of the prefill back end that each MLA layer makes, and here never runs."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_quant_output(self, quant_key: Any) -> bool:
        return False


def _key(latent: Tensor, rotary: Tensor) -> Tensor:
    return torch.cat([latent, rotary.flatten(1)], 1).unsqueeze(1)
