"""The lists of keys that an indexer makes, on their way to the attention function."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.torch._checks import check_tensor
from attnd.transformers._masks import Mask, described_by
from attnd.transformers._stand_ins import MaskTensor, StandIn

#: A local indexer's result has this attribute: the `Mask` of the keys that it chose from.
CHOSEN_FROM = "_attnd_chosen_from"


@dataclass(frozen=True)
class IndexQuery:
    """What Select needs, for the new tokens."""

    #: [batch, tokens, index heads, D].
    q: Tensor
    #: [batch, tokens, D].
    k: Tensor
    #: [batch, tokens, index heads], or None with blocks.
    weights: Tensor | None
    count: int
    block: int
    local_blocks: int


@dataclass(eq=False)
class Lists:
    """With neither `local` nor `selected`, they have every key."""

    #: Unless None, attention's mask if it is given none.
    mask: Mask | None
    #: How many positions an entry names.
    block: int = 1
    #: [batch, tokens, n] or [batch, tokens, KV heads, n], counting left padding.
    local: Tensor | None = None
    #: What Select gave for the stored rows: their indices, or `attnd.SELECTION`.
    selected: Any = None

    def is_kept(self) -> bool:
        return self.selected is not None and not isinstance(self.selected, Tensor)

    def has_every_key(self) -> bool:
        return self.local is None and self.selected is None

    def index_block(self) -> int | None:
        return None if self.block == 1 or self.has_every_key() or self.is_kept() else self.block


class Selection(StandIn):
    """The result of an indexer that ran on the server."""

    lists: Lists

    @classmethod
    def compute(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is not torch.ops.aten._to_copy.default:
            raise attnd.Unsupported(f"{op} was applied to indices that only the server has")
        source = args[0]
        moved = cls.shaped(
            source.shape, kwargs.get("dtype") or source.dtype, kwargs.get("device") or source.device
        )
        moved.lists = source.lists
        return moved


class ListedMask(MaskTensor):
    """A mask that shows exactly the keys in `listed`."""

    listed: Tensor


def listing(build: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps transformers' function that turns indices into a mask of [queries, keys]."""

    @functools.wraps(build)
    @torch.compiler.disable  # type: ignore[misc]
    def build_lazily(
        config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int
    ) -> Any:
        make = functools.partial(build, config, topk_indices, query_states, kv_length)
        if not isinstance(topk_indices, Selection) and CHOSEN_FROM not in vars(topk_indices):
            return make()
        shape = len(topk_indices), 1, topk_indices.shape[1], kv_length
        mask = ListedMask.shaped(shape, query_states.dtype, query_states.device)
        mask.listed, mask.make = topk_indices, make
        return mask

    return build_lazily


def lists_of(
    module: Any, mask: Any, indices: Tensor | None, blocks: Tensor | None, kv_heads: int
) -> tuple[Any, Lists | None]:
    """The mask and the lists that attention's arguments amount to."""
    if isinstance(mask, ListedMask) and mask.elements is None and blocks is None:
        if isinstance(mask.listed, Selection):
            return mask.listed.lists.mask, mask.listed.lists
        return vars(mask.listed)[CHOSEN_FROM].without_rules, Lists(None, local=mask.listed.int())
    given = indices if blocks is None else blocks
    if given is None:
        return mask, None
    if indices is not None and blocks is not None:
        raise attnd.Unsupported("the model's attention was given both indices and block_indices")
    build = getattr(getattr(module, "indexer", None), "build_block_mask", None)
    if build and (described := described_by(mask)) and described.real is not None:
        # Older indexers list blocks of padding, and a query with only those weighs all keys evenly.
        return build(blocks, mask.make(), described.keys, mask.dtype, mask.device, None), None
    if isinstance(given, Selection):
        lists = given.lists
    else:
        lists = _local(given) if blocks is None else _local_blocks(module, given, kv_heads)
    if mask is None and lists.mask is None:
        raise attnd.Unsupported(
            "the model's attention was given indices or block_indices but no mask, so only "
            "attach() can tell it where the padding is"
        )
    return lists.mask if mask is None else mask, lists


def _local(indices: Tensor) -> Lists:
    check_tensor("indices", indices)
    if indices.dim() != 3:
        raise attnd.Unsupported(
            f"indices has shape {list(indices.shape)}, but attnd needs [batch, tokens, n]"
        )
    return Lists(vars(indices).get(CHOSEN_FROM), local=indices.int())


def _local_blocks(module: Any, blocks: Tensor, kv_heads: int) -> Lists:
    check_tensor("block_indices", blocks)
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None or blocks.dim() != 4 or kv_heads % blocks.shape[1]:
        raise attnd.Unsupported(
            f"block_indices has shape {list(blocks.shape)}, but attnd needs [batch, a divisor of "
            f"the {kv_heads} KV heads, tokens, n], and the indexer's block_size"
        )
    by_head = blocks.int().transpose(1, 2).repeat_interleave(kv_heads // blocks.shape[1], dim=2)
    return Lists(vars(blocks).get(CHOSEN_FROM), size, by_head)
