"""Runs a model's indexers on the server, or notes what attention needs to know of local ones."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.transformers._arguments import CACHE_NAMES
from attnd.transformers._masks import Mask, counted, described_by, from_tensor, is_counts
from attnd.transformers._patches import replacing, wrapping
from attnd.transformers._sparse.capture import capture
from attnd.transformers._sparse.lists import CHOSEN_FROM, IndexQuery, Selection, listing

_MASK = "attention_mask"


class Indexer:
    """Takes the place of an indexer's `forward`."""

    def __init__(self, module: Any, parent: Any) -> None:
        self._module, self._parent = module, parent
        self._forward = module.forward
        self._parameters = [*inspect.signature(type(module).forward).parameters][1:]
        self._cache_name = next((name for name in CACHE_NAMES if name in self._parameters), "")
        #: While this is set, it takes each call's arguments and gives the result.
        self.trial: Callable[[Indexer, dict[str, Any]], Any] | None = None
        #: How many Nones follow the indices, if the indexer returns a tuple.
        self.nones: int | None = None

    @property
    def layer(self) -> int:
        return int(self._parent.layer_idx)

    def sizes(self) -> tuple[int, int, int]:
        """The count, block and local blocks that it seems to have."""
        module = self._module
        if hasattr(module, "topk_blocks"):
            return module.topk_blocks, module.block_size, module.local_blocks
        return module.index_topk, 0, 0

    @torch.compiler.disable  # type: ignore[misc]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        if self.trial:
            return _noting_mask(self.trial(self, given), given.get(_MASK))
        cache: Any = given.get(self._cache_name)
        if self.layer not in getattr(cache, "index_layers", ()):
            return _noting_mask(self._forward(*args, **kwargs), given.get(_MASK))
        query, mask = self.query(given)
        shape = (*query.k.shape[:2], query.count)
        selection = Selection.shaped(shape, torch.int32, query.k.device)
        selection.lists = cache.select(self.layer, query, mask)
        return selection if self.nones is None else (selection, *[None] * self.nones)

    def run(self, given: dict[str, Any], cache: object) -> Any:
        return self._forward(**given | {self._cache_name: cache})

    def query(self, given: dict[str, Any]) -> tuple[IndexQuery, Mask]:
        mask, (count, block, local_blocks) = given[_MASK], self.sizes()
        batch, tokens = given[self._parameters[0]].shape[:2]
        if is_counts(mask):
            described = counted(mask, tokens)
            # With no padding in sight, the indexer leaves each key in its token's row.
            given = given | {_MASK: torch.arange(tokens + 1, device=mask.device).expand(batch, -1)}
        else:
            described = described_by(mask)
            if described is None and mask.dim() == 3:
                described = from_tensor(mask[:, None], batch, tokens, mask.shape[2])
        if described is None or described.bias is not None:
            raise attnd.Unsupported("the indexer was given packed sequences, or a mask with a bias")
        products = 1 if block else 2
        captured = capture(functools.partial(self.run, given), products)
        if len(captured) != 1 + products or captured[0].shape[:2] != (batch, tokens):
            raise attnd.Unsupported("the indexer has changed since it was attached: attach again")
        k, q = captured[:2]
        if block:
            return IndexQuery(q.transpose(1, 2), k, None, count, block, local_blocks), described
        return IndexQuery(q, k, captured[2].view(q.shape[:3]), count, 0, 0), described


def take_over_indexers(model: torch.nn.Module, undo: contextlib.ExitStack) -> list[Indexer]:
    indexers, scopes = [], {}
    for parent in model.modules():
        module = parent._modules.get("indexer")
        if module is not None and hasattr(parent, "layer_idx"):
            indexers.append(Indexer(module, parent))
            undo.enter_context(replacing(module, "forward", indexers[-1].forward))
            scopes[type(parent).__module__] = vars(sys.modules[type(parent).__module__])
    for scope in scopes.values():
        for name, wrap in _WRAPPERS.items():
            if name in scope:
                undo.enter_context(wrapping(scope, name, wrap))
    return indexers


def _noting_mask(result: Any, mask: Any) -> Any:
    indices = result[0] if isinstance(result, tuple) else result
    is_lists = type(indices) is Tensor and indices.dim() > 2 and not indices.is_floating_point()
    if is_lists and is_counts(mask) and (described := counted(mask, indices.shape[-2])):
        setattr(indices, CHOSEN_FROM, described)
    return result


def _reading_early(create: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Has the host read the counts when they are made, and not in the middle of the layers."""

    @functools.wraps(create)
    @torch.compiler.disable  # type: ignore[misc]
    def create_and_read(config: Any, inputs_embeds: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        counts = create(config, inputs_embeds, *args, **kwargs)
        if config._attn_implementation == "attnd" and is_counts(counts):
            counted(counts, inputs_embeds.shape[1])
        return counts

    return create_and_read


_WRAPPERS = {"build_attention_mask_from_topk": listing, "create_compression_mask": _reading_early}
