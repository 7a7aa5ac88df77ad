"""The attention back end: vLLM's block tables and slots, on a caller's pool."""

import dataclasses
import functools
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
from attnd.torch._engines import is_capturing, refuse_unknown
from attnd.vllm._layout import Place, scales_of
from attnd.vllm._passes import Group, Options, Pass, Passes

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
_OTHER_METADATA = [
    field.name
    for field in dataclasses.fields(CommonAttentionMetadata)
    if field.name not in _KNOWN_METADATA and not field.name.startswith("_")
]
# These propose tokens with no attention of their own.
_MODEL_FREE_DRAFTS = ("ngram", "ngram_gpu", "suffix")


class AttndBuilder(AttentionMetadataBuilder[Pass]):
    """Describes a batch for layers that have the same block tables."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._options: Options = {}
        self._options_for: object = None

    @functools.cached_property
    def _layers(self) -> list[Any]:
        """A drafter may add to the names after it has made the builder."""
        layers = self.vllm_config.compilation_config.static_forward_context
        return [layers[name] for name in self.layer_names]

    @functools.cached_property
    def _group(self) -> Group:
        elements = max(
            (x.num_heads + x.num_kv_heads) * (x.head_size + x.head_size_v) for x in self._layers
        )
        row_bytes = elements * self.vllm_config.model_config.dtype.itemsize
        return Group(self._layers[0].impl.passes, row_bytes)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A replay is one step, which a draft model's graphs and micro-batches are not."""
        drafts = vllm_config.speculative_config
        has_draft_model = drafts is not None and drafts.method not in _MODEL_FREE_DRAFTS
        if has_draft_model or vllm_config.parallel_config.use_ubatching:
            return AttentionCGSupport.NEVER
        if torch.version.hip:  # An AMD GPU's tensors go through the host.
            return AttentionCGSupport.NEVER
        return cls._cudagraph_support

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Pass:
        common = common_attn_metadata
        self._check(common)
        count = common.num_reqs
        queries = common.query_start_loc_cpu[: count + 1].diff().tolist()
        lengths = common.seq_lens[:count].tolist()
        tokens = sum(queries)
        pool = self._layers[0].impl.passes.pool
        groups = {layer.impl.place.group for layer in self._layers}
        pages = -(-max(lengths, default=0) // pool.spec.groups[min(groups)].page_size)
        tables = attnd.Tables(
            common.block_table_tensor[:count, :pages], common.slot_mapping[:tokens]
        )
        batch = pool.batch(
            (attnd.StepSequence(q, keys=keys) for q, keys in zip(queries, lengths, strict=True)),
            dict.fromkeys(groups, tables),
        )
        return self._group.describe(batch, tokens, self._current_options(common.causal))

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Pass:
        self._group.reserve(common_attn_metadata.num_actual_tokens)
        return self.build(0, common_attn_metadata)

    def _check(self, common: CommonAttentionMetadata) -> None:
        if not isinstance(common.causal, bool):
            raise attnd.Unsupported("attnd's back end cannot mix causal and other attention")
        for name in _OTHER_METADATA:
            value = getattr(common, name)
            if not (value is None or (isinstance(value, dict) and not value)):
                raise attnd.Unsupported(f"attnd's back end does not know how to honour {name}")
        for layer in self._layers:
            if layer.impl.place.scales not in (None, scales_of(layer)):
                raise attnd.FailedPrecondition(
                    f"the K and V scales of {layer.layer_name} have changed since its pool was "
                    "made: restart vLLM"
                )

    def _current_options(self, causal: bool) -> Options:
        # Loading weights changes the sinks in place.
        sinks = [x.impl.sinks for x in self._layers if x.impl.sinks is not None]
        state = causal, torch.cat(sinks).tolist() if sinks else None
        if state != self._options_for:
            self._options = {x.impl.place.layer: x.impl.options(causal) for x in self._layers}
            self._options_for = state
        return self._options


class AttndImpl(AttentionImpl[Pass]):
    # The worker sets these when it has created the pool.
    passes: Passes
    place: Place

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

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Pass | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise attnd.Unsupported("attnd's back end cannot quantise its output")
        if attn_metadata is None:  # A profiling run.
            return output.zero_()
        if self.passes.capture is None and is_capturing(query):
            raise attnd.Unsupported(
                "attnd can join only the CUDA graphs that vLLM captures at start: use "
                "cudagraph_mode=PIECEWISE"
            )
        if key is not None and value is not None:
            key, value = self._rescaled(key, value)
        attn_metadata.group.attend(attn_metadata, self.place.layer, query, key, value, output)
        return output if self.place.value_ratio == 1 else output.mul_(self.place.value_ratio)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Stores K and V outside a forward pass, as some draft models do. It blocks."""
        if not hasattr(self, "place"):  # A profiling run.
            return
        if is_capturing(key):
            raise attnd.Unsupported(
                f"{layer.layer_name} stores K and V apart from its attention, which attnd cannot "
                "do in a CUDA graph: use enforce_eager"
            )
        rows = min(len(key), len(slot_mapping))
        pool = self.passes.pool
        batch = pool.batch((), {self.place.group: attnd.Tables(slots=slot_mapping[:rows])})
        pool.append(batch, self.place.layer, *self._rescaled(key[:rows], value[:rows]))

    def options(self, causal: bool) -> attnd.AttentionOptions:
        window = None if self.sliding_window is None else self.sliding_window - 1
        return attnd.AttentionOptions(
            scale=self.scale * self.place.key_ratio,
            causal=causal,
            window_left=window,
            window_right=None if causal else window,
            softcap=self._softcap,
            alibi_slopes=self._alibi_slopes,
            sinks=None if self.sinks is None else self.sinks.tolist(),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )

    def _rescaled(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """So that the pool's fp8 scales store what the layer's own would."""
        place = self.place
        return (
            key if place.key_ratio == 1 else key / place.key_ratio,
            value if place.value_ratio == 1 else value / place.value_ratio,
        )


class AttndBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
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
