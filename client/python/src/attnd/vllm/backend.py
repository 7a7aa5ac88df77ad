"""The attention back end: vLLM's block tables and slots, on a caller's pool."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

import attnd

# The fields of vLLM's metadata that the builder reads, or that have no bearing on attention.
_KNOWN_METADATA = frozenset(
    {
        "block_table_tensor",
        "causal",
        "is_prefilling",
        "logits_indices_padded",
        "max_logits_per_req",
        "max_query_len",
        "max_seq_len",
        "num_actual_tokens",
        "num_logits_indices",
        "num_reqs",
        "positions",
        "query_start_loc",
        "query_start_loc_cpu",
        "req_idx",
        "seq_lens",
        "seq_lens_cpu_upper_bound",
        "slot_mapping",
    }
)


@dataclass(frozen=True)
class Place:
    """Where a layer's K and V are."""

    pool: attnd.Pool
    group: int
    layer: int
    #: The scales of K and V that an fp8 pool was made with.
    scales: tuple[float, float] | None


@dataclass(frozen=True)
class Metadata:
    batch: attnd.Batch
    tokens: int  # Without the rows that pad a batch to a captured size.
    causal: bool


def scales_of(layer: Any) -> tuple[float, float]:
    return layer._k_scale_float, layer._v_scale_float


class AttndBuilder(AttentionMetadataBuilder[Metadata]):
    # vLLM then captures the pieces between attention calls, and never a whole step.
    _cudagraph_support = AttentionCGSupport.NEVER

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        places: list[Place] = [layers[name].impl.place for name in layer_names]
        self._pool = places[0].pool
        self._groups = {place.group for place in places}
        self._page_size = self._pool.spec.groups[places[0].group].page_size

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        common = common_attn_metadata
        if not isinstance(common.causal, bool) or common.mm_req_doc_ranges:
            raise attnd.Unsupported("attnd's back end cannot mix causal and other attention")
        for name, value in vars(common).items():
            unset = value is None or (isinstance(value, dict) and not value)
            if not (unset or name in _KNOWN_METADATA or name.startswith("_")):
                raise attnd.Unsupported(f"attnd's back end does not know how to honour {name}")
        count = common.num_reqs
        queries = common.query_start_loc_cpu[: count + 1].diff().tolist()
        lengths = common.seq_lens[:count].tolist()
        tokens = sum(queries)
        pages = -(-max(lengths, default=0) // self._page_size)
        tables = attnd.Tables(
            common.block_table_tensor[:count, :pages], common.slot_mapping[:tokens]
        )
        batch = self._pool.batch(
            (attnd.StepSequence(q, keys=keys) for q, keys in zip(queries, lengths, strict=True)),
            dict.fromkeys(self._groups, tables),
        )
        return Metadata(batch, tokens, common.causal)


class AttndImpl(AttentionImpl[Metadata]):
    place: Place  # The worker sets it when it has created the pool.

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
        if given := [name for name, value in others.items() if value is not None]:
            raise attnd.Unsupported(f"attnd's back end does not know how to honour {given[0]}")
        if attn_type != AttentionType.DECODER:
            raise attnd.Unsupported(f"attnd's back end has decoder attention, but not {attn_type}")
        if kv_sharing_target_layer_name is not None:
            raise attnd.Unsupported("attnd's back end cannot share K and V between layers")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.sliding_window = sliding_window
        self.sinks = sinks
        self._alibi_slopes = alibi_slopes
        self._softcap = logits_soft_cap or None
        self._options: attnd.AttentionOptions | None = None
        self._options_for: object = None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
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
        if query.is_cuda and torch.cuda.is_current_stream_capturing():
            raise attnd.Unsupported("a call to attnd cannot be captured: use piecewise CUDA graphs")
        if self.place.scales not in (None, scales_of(layer)):
            raise attnd.FailedPrecondition(
                f"the K and V scales of {layer.layer_name} have changed since its pool was made: "
                "restart vLLM"
            )
        tokens = attn_metadata.tokens
        # Loading weights changes the sinks in place.
        state = attn_metadata.causal, None if self.sinks is None else self.sinks.tolist()
        if state != self._options_for:
            self._options, self._options_for = self._make_options(*state), state
        self.place.pool.step(
            attn_metadata.batch,
            self.place.layer,
            query[:tokens],
            key[:tokens],
            value[:tokens],
            self._options,
            out=output[:tokens],
        )
        return output

    def _make_options(self, causal: bool, sinks: list[float] | None) -> attnd.AttentionOptions:
        window = None if self.sliding_window is None else self.sliding_window - 1
        return attnd.AttentionOptions(
            scale=self.scale,
            causal=causal,
            window_left=window,
            window_right=None if causal else window,
            softcap=self._softcap,
            alibi_slopes=self._alibi_slopes,
            sinks=sinks,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )


class AttndBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = True  # One round trip a layer.

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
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
    def get_impl_cls() -> type[AttndImpl]:
        return AttndImpl

    @staticmethod
    def get_builder_cls() -> type[AttndBuilder]:
        return AttndBuilder
