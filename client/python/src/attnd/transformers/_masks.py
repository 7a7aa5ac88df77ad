"""Turns transformers' mask into rules, once a forward pass, instead of a [queries, keys] tensor."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import masking_utils

import attnd
from attnd.torch._checks import check_tensor
from attnd.transformers._stand_ins import MaskTensor

Flags = NDArray[np.bool_]

_COUNTED = "_attnd_counted"
NO_STATIC_CACHE = "attnd cannot use a static cache: leave the cache to attach()"
# A mask with any other argument is left to transformers, and sent as a dense pattern.
_KNOWN_ARGUMENTS = frozenset(
    {
        "allow_is_bidirectional_skip",
        "allow_is_causal_skip",
        "allow_torch_fix",
        "batch_size",
        "config",
        "device",
        "dtype",
        "local_size",
        "q_length",
        "use_vmap",
    }
)


@dataclass(frozen=True)
class Rules:
    causal: bool = False
    window_left: int | None = None
    chunk: int | None = None
    window_right: int | None = None

    @staticmethod
    def around(dense: Flags, first_query: int) -> "Rules":
        """The narrowest that hide no key which the pattern shows, so that kernels skip the rest."""
        shown = np.asarray(dense.any(0))
        queries = np.flatnonzero(shown.any(1))
        if not len(queries):
            return Rules()
        shown, positions = shown[queries], first_query + queries
        left = int((positions - shown.argmax(1)).max())
        right = int((shown.shape[1] - 1 - shown[:, ::-1].argmax(1) - positions).max())
        window = max(left, 0) if left < positions[-1] else None
        return Rules(right <= 0, window, None, right if right > 0 else None)

    def as_options(self) -> attnd.AttentionOptions:
        return attnd.AttentionOptions(**vars(self))

    def stay_within(self, window: int) -> bool:
        """Whether no query sees more than `window` tokens before its own."""
        by_window = self.window_left is not None and self.window_left <= window
        return by_window or (self.chunk is not None and self.chunk - 1 <= window)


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
    #: [batch, queries, keys]. A row that hides every key by a finite value weighs these evenly.
    even: Flags | None = None
    #: [batch, heads, queries, keys], or broadcast to it. It is added to the scores.
    bias: torch.Tensor | None = None
    _narrowed: dict[int, "Mask"] = field(default_factory=dict, init=False)

    @functools.cached_property
    def without_rules(self) -> "Mask":
        return dataclasses.replace(self, rules=Rules())

    def without_queries(self, count: int) -> "Mask":
        """Leaves out the first ones."""
        dense = None if self.dense is None else self.dense[:, count:]
        return dataclasses.replace(self, first_query=self.first_query + count, dense=dense)

    def hiding_before(self, token: int, batch: int) -> "Mask":
        """The same mask, for a layer whose cache would have dropped the earlier tokens."""
        if token not in self._narrowed:
            kept = np.arange(self.keys) >= token
            real = np.broadcast_to(kept, (batch, self.keys))
            self._narrowed[token] = (
                dataclasses.replace(self, real=real if self.real is None else real & self.real)
                if self.dense is None
                else dataclasses.replace(self, dense=self.dense & kept)
            )
        return self._narrowed[token]

    def stays_within(self, window: int) -> bool:
        """Whether no query sees more than `window` tokens before its own, by whatever means."""
        if self.rules.stay_within(window) or self.keys - 1 <= window:
            return True
        if self.dense is None:
            return False
        queries = self.first_query + np.arange(self.dense.shape[1])
        return not (self.dense & (queries[:, None] - np.arange(self.keys) > window)).any()

    def spreads_a_real_token(self) -> bool:
        """Whether a query with even weights is not padding, since another query sees its key."""
        if self.even is None or self.dense is None:
            return False
        seen = self.dense[:, :, self.first_query :].any(1)
        return bool((self.even.any(2) & seen).any())

    def hides_the_same(self, other: "Mask") -> bool:
        """Apart from the rules."""
        pairs = (self.real, other.real), (self.dense, other.dense)
        return self.first_query == other.first_query and all(
            a is b or (a is not None and b is not None and np.array_equal(a, b)) for a, b in pairs
        )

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


def _parts_of(function: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The name of transformers' function that made this one, and the arguments that it had."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return "", {}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    captured = dict(zip(function.__code__.co_freevars, cells, strict=True))
    return function.__qualname__.partition(".")[0], captured


def _shows_nothing(function: Callable[..., Any], queries: slice) -> bool:
    """Whether it shows spans, such as images, both ways, and no query lies in one."""
    maker, captured = _parts_of(function)
    return maker == "blockwise_overlay" and bool(
        (captured["block_sequence_ids"][:, queries] < 0).all()
    )


def _rules(function: Callable[..., Any], queries: slice) -> dict[str, Any] | None:
    """Reads the rules out of a mask function, or gives None if any part of it is unknown."""
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    maker, captured = _parts_of(function)
    if maker == "or_masks":
        parts = [part for part in captured["mask_functions"] if not _shows_nothing(part, queries)]
        return _rules(parts[0], queries) if len(parts) == 1 else None
    if maker == "sliding_window_overlay":
        return {"window_left": captured["sliding_window"] - 1}
    if maker == "chunked_overlay":
        # Its chunks start after the left padding, as ours do once that is dropped.
        return {"chunk": captured["chunk_size"]}
    if maker != "and_masks":
        return None
    rules: dict[str, Any] = {}
    for part in (_rules(each, queries) for each in captured["mask_functions"]):
        if part is None or part.keys() & rules.keys():
            return None
        rules |= part
    return rules


@torch.compiler.disable  # type: ignore[misc]
def describe(
    *,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    **rest: Any,
) -> MaskTensor:
    """The function that `AttentionMaskInterface` calls. Without one, padding would be attended."""
    if isinstance(q_offset, torch.Tensor):
        raise attnd.Unsupported(NO_STATIC_CACHE)
    real = None
    if attention_mask is not None:
        check_tensor("attention_mask", attention_mask)
        given = attention_mask.cpu().numpy()[:, : kv_offset + kv_length].astype(bool)
        real = np.pad(given, ((0, 0), (0, kv_offset + kv_length - given.shape[1])))
    queries = slice(q_offset, q_offset + rest["q_length"])
    rules = _rules(mask_function, queries) if rest.keys() <= _KNOWN_ARGUMENTS else None
    mask = Mask(Rules(**rules or {}), q_offset, kv_offset, kv_length)
    mask.real = None if real is None or real.all() else real
    arguments = rest | {
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }
    if rules is None:
        dense: Any = masking_utils.sdpa_mask(**arguments)
        mask.dense = pattern = dense[:, 0].cpu().numpy()
        mask.rules = Rules.around(pattern, q_offset - kv_offset)
    shape = rest["batch_size"], 1, rest["q_length"], kv_length
    tensor = MaskTensor.shaped(shape, rest.get("dtype", torch.float32), rest.get("device", "cpu"))
    tensor.mask, tensor.make = mask, functools.partial(masking_utils.eager_mask, **arguments)
    return tensor


def described_by(mask: object) -> Mask | None:
    """For what `describe` gave, unless the model has used its elements."""
    if type(mask) is not MaskTensor or mask.elements is not None:
        return None
    return mask.mask if mask.viewed is None or mask.is_described() else None


def is_counts(mask: object) -> bool:
    """Whether it is an indexer's mask [batch, keys + 1]: the real tokens before each position."""
    return type(mask) is torch.Tensor and mask.dim() == 2 and mask.dtype == torch.long


def counted(counts: torch.Tensor, queries: int) -> Mask | None:
    """The causal mask of such counts, or None if they are a static cache's. They are read once."""
    if _COUNTED not in vars(counts):
        here, keys = counts.cpu().numpy(), counts.shape[1] - 1
        real = np.diff(here) > 0
        mask = Mask(Rules(causal=True), keys - queries, 0, keys, None if real.all() else real)
        setattr(counts, _COUNTED, None if here[:, 0].any() else mask)
    described: Mask | None = getattr(counts, _COUNTED)
    return described


def from_tensor(mask: object, batch: int, queries: int, keys: int) -> Mask:
    """For what `describe` gave, or a [batch, heads, queries, keys] mask from elsewhere."""
    if described := mask if isinstance(mask, Mask) else described_by(mask):
        return described
    if isinstance(mask, MaskTensor):
        mask = mask.made()
    if not isinstance(mask, torch.Tensor):
        raise attnd.Unsupported(f"the attention mask is a {type(mask).__name__}, and not a tensor")
    check_tensor("the attention mask", mask)
    if mask.dim() != 4 or mask.shape[3] < keys:
        raise attnd.Unsupported(
            f"the attention mask has shape {list(mask.shape)}, but attnd needs "
            f"[{batch}, heads, {queries}, {keys}]"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise attnd.InvalidArgument(f"the mask has type {mask.dtype}, but must be bool or a float")
    result, mask = Mask(Rules(), keys - queries, 0, keys), mask[..., :keys]
    if mask.shape[1] != 1 and mask.stride(1) != 0:
        result.bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
        return result
    given = visible = mask[:, 0].detach().cpu()
    if given.is_floating_point():
        visible = given == 0
        if not (visible | (given <= torch.finfo(given.dtype).min)).all():
            result.bias = mask
            return result
        if (blind := ~visible.any(2, keepdim=True)).any():
            result.even = (blind & given.isfinite()).expand(batch, queries, keys).numpy()
    result.dense = visible.expand(batch, queries, keys).numpy()
    return result
