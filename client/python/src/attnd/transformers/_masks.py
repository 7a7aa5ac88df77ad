"""Turns transformers' mask into rules, once a forward pass, instead of a [queries, keys] tensor."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import masking_utils

import attnd
from attnd.torch import visible_keys

Flags = NDArray[np.bool_]

NO_STATIC_CACHE = "attnd cannot use a static cache: leave the cache to attach()"


@dataclass(frozen=True)
class Rules:
    causal: bool = False
    window_left: int | None = None
    chunk: int | None = None


@dataclass(eq=False)
class Mask:
    """Which keys the queries of one forward pass see, in one kind of layer.

    Tokens are numbered as in transformers, with padding. The layer's keys start at `first_key`.
    """

    rules: Rules
    first_query: int
    first_key: int
    keys: int
    #: [batch, first_key + keys], false for padding. None when there is none.
    real: Flags | None = None
    #: [batch, queries, keys], for a pattern that no rule describes.
    dense: Flags | None = None

    def hides_the_same(self, other: "Mask") -> bool:
        """Apart from the rules."""
        pairs = (self.real, other.real), (self.dense, other.dense)
        return all(a is b if a is None or b is None else np.array_equal(a, b) for a, b in pairs)

    def hides(self, row: int, tokens: int) -> bool:
        """Whether the dense pattern hides a row's first tokens from every query."""
        return self.dense is not None and not self.dense[row, :, :tokens].any()

    def leading_padding(self, batch: int) -> list[int]:
        if self.real is None:
            return [0] * batch
        return list(np.where(self.real.any(1), self.real.argmax(1), self.real.shape[1]).tolist())

    def of_row(self, row: int, queries: int, first: int, skipped_queries: int) -> Flags | None:
        """attnd's mask for a row whose keys before token `first`, and first queries, are dropped.

        It starts at the first key that it hides, so left padding alone needs none.
        """
        if self.dense is not None:
            visible = self.dense[row, skipped_queries:, max(first - self.first_key, 0) :]
        elif self.real is not None and not self.real[row, first:].all():
            real = self.real[row, first:]
            visible = np.broadcast_to(real, (queries - skipped_queries, len(real)))
        else:
            return None
        hides = ~visible.all(0)
        return visible[:, int(hides.argmax()) :] if hides.any() else None


def _rules(function: Callable[..., Any]) -> dict[str, Any] | None:
    """Reads the rules out of a mask function, or gives None if any part of it is unknown."""
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return None
    maker = function.__qualname__.partition(".")[0]
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    captured = dict(zip(function.__code__.co_freevars, cells, strict=True))
    if maker == "sliding_window_overlay":
        return {"window_left": captured["sliding_window"] - 1}
    if maker == "chunked_overlay":
        # Its chunks start after the left padding, as ours do once that is dropped.
        return {"chunk": captured["chunk_size"]}
    if maker != "and_masks":
        return None
    rules: dict[str, Any] = {}
    for part in map(_rules, captured["mask_functions"]):
        if part is None or part.keys() & rules.keys():
            return None
        rules |= part
    return rules


def describe(
    *,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    **rest: Any,
) -> Mask:
    """The function that `AttentionMaskInterface` calls. Without one, padding would be attended."""
    if isinstance(q_offset, torch.Tensor):
        raise attnd.Unsupported(NO_STATIC_CACHE)
    real = None
    if attention_mask is not None:
        given = attention_mask.cpu().numpy()[:, : kv_offset + kv_length].astype(bool)
        real = np.pad(given, ((0, 0), (0, kv_offset + kv_length - given.shape[1])))
    rules = _rules(mask_function)
    mask = Mask(Rules(**rules or {}), q_offset, kv_offset, kv_length)
    mask.real = None if real is None or real.all() else real
    if rules is None:
        dense: Any = masking_utils.sdpa_mask(
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            **rest | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        )
        mask.dense = dense[:, 0].cpu().numpy()
    return mask


def from_tensor(mask: torch.Tensor, batch: int, queries: int, keys: int) -> Mask:
    """For a [batch, 1, queries, keys] mask that the model's caller has made."""
    if mask.dim() != 4 or mask.shape[1] != 1 or mask.shape[3] < keys:
        raise attnd.Unsupported(
            f"the attention mask has shape {list(mask.shape)}, but attnd needs "
            f"[{batch}, 1, {queries}, {keys}]"
        )
    dense = visible_keys(mask[:, 0, :, :keys]).expand(batch, queries, keys)
    return Mask(Rules(), keys - queries, 0, keys, dense=dense.numpy())
