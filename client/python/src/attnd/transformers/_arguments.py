"""The arguments that transformers passes down a model: its cache, and those for attention."""

import inspect
from collections.abc import Container, Mapping
from typing import Any

from transformers import GenerationMixin
from transformers.cache_utils import Cache

import attnd

CACHE_NAMES = ("cache", "past_key_values")

# What a mask states too. It is read from these only when a model makes none.
_RULES = {"is_causal", "sliding_window"}
# What has been applied before attention, or is for the layers after it.
_NOT_FOR_ATTENTION = {
    "cache_position",
    "deterministic",
    "input_ids",
    "labels",
    "logits_to_keep",
    "mm_token_type_ids",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "position_embeddings",
    "return_dict",
    "seq_idx",
    "shift_labels",
    "token_type_ids",
    "use_cache",
}
# The bounds of packed sequences, for flash attention. Other kinds find them in the mask.
_PACKING = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_UNDERSTOOD = _RULES | _NOT_FOR_ATTENTION


def check_arguments(arguments: Mapping[str, Any], dense_mask: bool) -> None:
    """Refuses every further argument of attention that is set and not known to be harmless."""
    for name, value in arguments.items():
        if value is None or name in _UNDERSTOOD or isinstance(value, Cache):
            continue
        if name == "output_attentions" and not value:
            continue
        if name in _PACKING and (dense_mask or _is_one_sequence(arguments)):
            continue
        raise attnd.Unsupported(
            f"the model's attention was given {name}, which attnd does not know how to honour"
        )


def _is_one_sequence(arguments: Mapping[str, Any]) -> bool:
    bounds = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    return all(each is None or len(each) <= 2 for each in bounds)


def cache_name(parameters: Container[str]) -> str | None:
    return next((name for name in CACHE_NAMES if name in parameters), None)


def given_cache(arguments: Mapping[str, Any]) -> Any:
    """Under any name, since a layer that overlooked it would attend to no history."""
    caches = (
        value
        for name, value in arguments.items()
        if isinstance(value, Cache) or (name in CACHE_NAMES and value is not None)
    )
    return next(caches, None)


#: What `generate` calls the cache in the installed transformers.
CACHE_ARGUMENT = str(
    cache_name(inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters)
)
