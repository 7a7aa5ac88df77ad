"""Describes vLLM's batches, with their block tables and slots, for a caller's pool."""

import dataclasses
import functools
from typing import Any

import torch
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

import attnd
from attnd.vllm import _spans
from attnd.vllm._layout import scales_of
from attnd.vllm._passes import Group, Options, Pass

# The fields of vLLM's metadata that the builder reads, or that have no bearing on attention.
_KNOWN_METADATA = frozenset(
    {
        "block_table_tensor",
        "causal",
        "is_prefilling",
        "logits_indices_padded",
        "mamba_prefill_checkpoints",
        "max_logits_per_req",
        "max_query_len",
        "max_seq_len",
        "mm_req_doc_ranges",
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


@dataclasses.dataclass(eq=False)
class Metadata:
    """vLLM may add to it."""

    plain: Pass
    #: The same with its image spans, if any matters. Before vLLM 0.36, Gemma 4 clears the field of
    #: this name for the layers that ignore spans.
    mm_prefix_range: Pass | None = None

    def pass_of(self, layer: Any) -> Pass:
        sees_spans = getattr(layer, "use_mm_prefix", True)
        return self.mm_prefix_range if self.mm_prefix_range and sees_spans else self.plain


class AttndBuilder(AttentionMetadataBuilder[Metadata]):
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
        passes = self._layers[0].impl.passes
        shapes = [(x.num_heads, passes.pool.spec.groups[x.impl.place.group]) for x in self._layers]
        elements = max((heads + g.kv_heads) * (g.key_dim + g.value_dim) for heads, g in shapes)
        return Group(passes, elements * self.vllm_config.model_config.dtype.itemsize)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A replay is one step, which a draft model's graphs and micro-batches are not."""
        drafts = vllm_config.speculative_config
        has_draft_model = drafts is not None and drafts.method not in _MODEL_FREE_DRAFTS
        if has_draft_model or vllm_config.parallel_config.use_ubatching:
            return AttentionCGSupport.NEVER
        if torch.version.hip:  # An AMD GPU's tensors go through the host.
            return AttentionCGSupport.NEVER
        if vllm_config.model_config.is_mm_prefix_lm:  # A few queries may be in an image span.
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return cls._cudagraph_support

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        common = common_attn_metadata
        self._check(common)
        count = common.num_reqs
        queries = common.query_start_loc_cpu[: count + 1].diff().tolist()
        requests = list(zip(queries, common.seq_lens[:count].tolist(), strict=True))
        sequences = [attnd.StepSequence(q, keys=keys) for q, keys in requests]
        batch = self._batch(common, sequences, slice(count))
        plain = self._group.describe(batch, sum(queries), self._current_options(common.causal))
        if not (common.causal and common.mm_req_doc_ranges):
            return Metadata(plain)
        return Metadata(plain, self._with_spans(common, requests, plain))

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Metadata:
        self._group.reserve(common_attn_metadata.num_actual_tokens)
        return self.build(0, common_attn_metadata)

    def _batch(
        self,
        common: CommonAttentionMetadata,
        sequences: list[attnd.StepSequence],
        requests: slice | list[int],
    ) -> attnd.Batch:
        """`requests` picks each sequence's row of the block table."""
        pool = self._layers[0].impl.passes.pool
        groups = {layer.impl.place.group for layer in self._layers}
        longest = max((sequence.keys for sequence in sequences), default=0)
        pages = -(-longest // pool.spec.groups[min(groups)].page_size)
        tokens = sum(sequence.queries for sequence in sequences)
        tables = attnd.Tables(
            common.block_table_tensor[requests, :pages], common.slot_mapping[:tokens]
        )
        batch: attnd.Batch = pool.batch(sequences, dict.fromkeys(groups, tables))
        return batch

    def _with_spans(
        self, common: CommonAttentionMetadata, requests: list[tuple[int, int]], plain: Pass
    ) -> Pass | None:
        spans = [common.mm_req_doc_ranges.get(index, ()) for index in range(len(requests))]
        self._check_spans(max((b - a + 1 for each in spans for a, b in each), default=0))
        ahead = [_spans.spans_ahead(s, *sizes) for s, sizes in zip(spans, requests, strict=True)]
        if not any(ahead):
            return None
        pieces = [
            (index, piece)
            for index, sizes in enumerate(requests)
            for piece in _spans.pieces(ahead[index], *sizes)
        ]
        batch = self._batch(common, [piece for _, piece in pieces], [index for index, _ in pieces])
        options = {x.layer_name: x.impl.options(causal=False, ahead=True) for x in self._layers}
        return dataclasses.replace(plain, batch=batch, options=options)

    def _check_spans(self, longest: int) -> None:
        """vLLM drops a span that is longer than the model's window, unless the window cuts it."""
        for layer in self._layers:
            is_cut = getattr(layer, "mm_prefix_clamp_sliding_window", False)
            if not is_cut and longest > (layer.impl.sliding_window or longest):
                raise attnd.Unsupported(
                    f"an image span of {longest} tokens reaches behind the window of "
                    f"{layer.layer_name}, which attnd's back end cannot do"
                )

    def _check(self, common: CommonAttentionMetadata) -> None:
        if not isinstance(common.causal, bool):
            raise attnd.Unsupported("attnd's back end cannot mix causal and other attention")
        for name in _OTHER_METADATA:
            value = getattr(common, name)
            if not (value is None or (isinstance(value, dict) and not value)):
                raise attnd.Unsupported(f"attnd's back end does not know how to honour {name}")
        for layer in self._layers:
            scales = layer.impl.place.scales
            if scales and layer.impl.stores and scales != scales_of(layer):
                raise attnd.FailedPrecondition(
                    f"the K and V scales of {layer.layer_name} have changed since its pool was "
                    "made: restart vLLM"
                )

    def _current_options(self, causal: bool) -> Options:
        # Loading weights changes the sinks in place.
        sinks = [x.impl.sinks for x in self._layers if x.impl.sinks is not None]
        state = causal, torch.cat(sinks).tolist() if sinks else None
        if state != self._options_for:
            self._options = {x.layer_name: x.impl.options(causal) for x in self._layers}
            self._options_for = state
        return self._options
