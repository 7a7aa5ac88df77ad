"""The attention back end: vLLM's layers, on a caller's pool."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

import attnd
from attnd.torch._engines import is_capturing, refuse_unknown
from attnd.vllm._builder import AttndBuilder, Metadata
from attnd.vllm._layout import MLA_RECORD, QUANTIZED_TYPES, Place
from attnd.vllm._passes import Passes


class RemoteImpl:
    """What plain and MLA layers have in common."""

    # The worker sets these when it has created the pool.
    passes: Passes
    place: Place
    #: False in a layer that reads another's K and V.
    stores = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        refuse_unknown(others)
        if attn_type != AttentionType.DECODER:
            raise attnd.Unsupported(f"attnd's back end has decoder attention, but not {attn_type}")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.sliding_window = sliding_window
        self.sinks = sinks
        self._alibi_slopes = alibi_slopes
        self._softcap = logits_soft_cap or None

    def adopt(self, layer: Any) -> None:
        """Prepares or refuses its layer, before the pool is made."""

    def options(self, causal: bool, ahead: bool = False) -> attnd.AttentionOptions:
        """With `ahead`, the window hides no later key."""
        window = None if self.sliding_window is None else self.sliding_window - 1
        return attnd.AttentionOptions(
            scale=self.scale * self.place.key_ratio,
            causal=causal,
            window_left=window,
            window_right=None if causal or ahead else window,
            softcap=self._softcap,
            alibi_slopes=self._alibi_slopes,
            sinks=None if self.sinks is None else self.sinks.tolist(),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )

    def _attend(
        self,
        layer: Any,
        metadata: Metadata,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        if self.passes.capture is None and is_capturing(q):
            raise attnd.Unsupported(
                "attnd can join only the CUDA graphs that vLLM captures at start: use "
                "cudagraph_mode=PIECEWISE"
            )
        k, v = self._rescaled(k, v) if k is not None and self.stores else (None, None)
        step = metadata.pass_of(layer)
        step.group.attend(step, layer.layer_name, self.place.layer, q, k, v, out)
        return out if self.place.value_ratio == 1 else out.mul_(self.place.value_ratio)

    def _store(self, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
        """Outside a forward pass, as some draft models do. It blocks."""
        if not hasattr(self, "place"):  # A profiling run.
            return
        if is_capturing(k):
            raise attnd.Unsupported(
                "a layer stores K and V apart from its attention, which attnd cannot do in a CUDA "
                "graph: use enforce_eager"
            )
        rows = min(len(k), len(slots))
        pool = self.passes.pool
        batch = pool.batch((), {self.place.group: attnd.Tables(slots=slots[:rows])})
        k, v = self._rescaled(k[:rows], None if v is None else v[:rows])
        pool.append(batch, self.place.layer, k, v)

    def _rescaled(self, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """So that the pool's fp8 scales store what the layer's own would."""
        place = self.place
        return (
            k if place.key_ratio == 1 else k / place.key_ratio,
            v if v is None or place.value_ratio == 1 else v / place.value_ratio,
        )


class AttndImpl(RemoteImpl, AttentionImpl[Metadata]):
    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise attnd.Unsupported("attnd's back end cannot quantise its output")
        if attn_metadata is None:  # A profiling run.
            return output.zero_()
        return self._attend(layer, attn_metadata, query, key, value, output)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        self._store(key, value, slot_mapping)


class AttndBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = [
        "auto",
        "float16",
        "bfloat16",
        *(name for name in QUANTIZED_TYPES if name != MLA_RECORD),
    ]
    forward_includes_kv_cache_update = True  # One round trip a layer.

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[RemoteImpl]:
        return AttndImpl

    @staticmethod
    def get_builder_cls() -> type[AttndBuilder]:
        return AttndBuilder
