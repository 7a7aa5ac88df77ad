"""Finds out how a model uses its cache, so that `attach` refuses at once what it cannot serve.

The model runs on a few tokens, with a cache that records what it is given and attends to nothing.
The checks are those of every later pass, and the server takes no part.
"""

import contextlib
import dataclasses
import inspect
import logging
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin

import attnd
from attnd.transformers._arguments import cache_name
from attnd.transformers._attention import routing
from attnd.transformers._cache.layers import Counting, make_layers
from attnd.transformers._cache.state import UNATTENDED
from attnd.transformers._extras import Extras
from attnd.transformers._latent import Latent
from attnd.transformers._layout import Findings, Heads, Layout
from attnd.transformers._masks import Mask
from attnd.transformers._registration import using_attnd
from attnd.transformers._sparse.indexers import Indexer
from attnd.transformers._sparse.lists import IndexQuery, Lists
from attnd.transformers._sparse.trial import context_for, try_indexer
from attnd.transformers._stand_ins import Update, as_stored

_log = logging.getLogger("attnd")

_PASSES = (2, 1)  # The tokens of a prefill, and of a decode step.
_TRIAL_TOKENS = 6
_TRIAL_PADDING = (0, 3)


class _Recorder(Cache):
    def __init__(self, layout: Layout, length: int = 0) -> None:
        super().__init__(layers=make_layers(layout))
        self.found, self.index_layers = layout.found, layout.index_layers()
        self.length = length
        # A decoder may take it for an encoder-decoder cache, of which tokens alone use this half.
        self.self_attention_cache = weakref.proxy(self)
        self.is_updated: dict[int, bool] = {}
        #: Each layer's heads and options, or None for those that are not by position alone.
        self.seen: dict[int, tuple[Heads, attnd.AttentionOptions | None]] = {}
        # These are of the pass in progress.
        self.updates: list[Update] = []
        self.unused_selections: dict[Lists, IndexQuery] = {}
        self._latest: Lists | None = None

    @property
    def is_initialized(self) -> bool:
        return self.length > 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        is_unused = layer_idx and self.seen and layer_idx not in self.seen
        return 0 if is_unused and isinstance(self.layers[layer_idx], Counting) else self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        if maker := self.found.latent.get(layer_idx):
            k, v, is_latent, stand_ins = maker.to_store(key_states, value_states)
            self.updates.append(Update(self, layer_idx, self.length, k, v, is_latent))
            return stand_ins(self.updates[-1])
        k, v = as_stored(key_states, value_states)
        self.updates.append(Update(self, layer_idx, self.length, k, v))
        return self.updates[-1].stand_ins(key_states, value_states)

    def attend(
        self,
        update: Update,
        q: Tensor,
        mask: Mask,
        options: attnd.AttentionOptions,
        extras: Extras,
        kind: Hashable = None,
    ) -> Tensor:
        update.stored, lists, bias = True, extras.lists, extras.bias
        heads = Heads.of(update.keys, update.values, update.latent)
        by_position = all(each is None for each in (mask.dense, lists, bias, extras.sinks))
        self.seen[update.layer] = heads, options if by_position else None
        elements = (q.shape[1] + heads.count) * (heads.key_dim + heads.value_dim)
        self._find(token_elements=max(self.found.token_elements, elements))
        if bias is not None or (lists and lists.block > 1):
            self._find(counts_padding=True)
        if lists and lists.local is None:
            if lists is not self._latest:
                self._find(uses_latest_selection=False)
            query = self.unused_selections.pop(lists, None)
            if query and query.block and query.q.shape[2] != heads.count:
                raise attnd.Unsupported("the indexer has no list for each KV head")
        return q.new_zeros(q.shape[0], q.shape[2], q.shape[1], heads.value_dim)

    def attend_again(self, update: Update, q: Tensor, kind: Hashable) -> None:
        return None

    def append(self, update: Update, mask: Mask) -> None:
        update.stored = True

    def select(self, index: int, query: IndexQuery, mask: Mask) -> Lists:
        if not self.updates:
            raise attnd.Unsupported("an indexer runs before any layer has cached its K and V")
        self._find(index_dims={**self.found.index_dims, index: query.k.shape[2]})
        self._latest = Lists(mask, query.block or 1)
        self.unused_selections[self._latest] = query
        return self._latest

    def advance(self, tokens: int) -> None:
        self.length += tokens
        for update in self.updates:
            self.layers[update.layer].length = self.length  # type: ignore[union-attr]
        self.updates = []

    def _find(self, **facts: Any) -> None:
        self.found = dataclasses.replace(self.found, **facts)


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part that tokens alone can run, and whose configuration describes the cache."""
    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    return decoder if isinstance(decoder, PreTrainedModel) else model


def examine(
    model: PreTrainedModel, latent: Mapping[int, Latent], indexers: list[Indexer]
) -> Findings:
    """It refuses a cache that cannot be moved. `indexers` are those that may use Select."""
    decoder, known = decoder_of(model), Findings(latent=latent)
    Layout.of(decoder.config)
    name = cache_name(inspect.signature(decoder.forward).parameters)
    if name is None:
        if model.can_generate():
            raise attnd.Unsupported(f"{type(model).__name__} takes no KV cache")
        return known
    with _evaluating(model):
        with using_attnd(model), routing(model, _attend_to_nothing):
            if indexers:
                try:
                    _try_indexers(decoder, name, known, indexers)
                    selecting = {indexer.layer: 0 for indexer in indexers}
                    return _findings(decoder, name, Findings(latent=latent, index_dims=selecting))
                except Exception as error:
                    _log.info("the model's indexers and their keys stay local: %r", error)
            try:
                return _findings(decoder, name, known)
            except Exception as error:
                failure = error
        if not _runs_locally(decoder, name):
            return known  # It needs more than tokens, and is left to the checks of each pass.
    if isinstance(failure, attnd.Unsupported):
        raise failure
    raise attnd.Unsupported(
        f"{type(model).__name__} needs more of its cache or mask than attnd's have: "
        f"{type(failure).__name__}: {failure}"
    ) from failure


def describe_layers(
    model: PreTrainedModel, layout: Layout
) -> tuple[Heads, list[attnd.AttentionOptions]]:
    """For an attached model: its first K and V, and the options of each layer that has a cache."""
    name = cache_name(inspect.signature(model.forward).parameters)
    if name is None or model.config.is_encoder_decoder:
        raise attnd.Unsupported(f"{type(model).__name__} is not a decoder with a KV cache")
    if getattr(model, "_is_stateful", False):
        raise attnd.Unsupported(f"{type(model).__name__} keeps a recurrent state")
    with _evaluating(model), torch.autocast(model.device.type, enabled=False):
        recorder = _record(model, name, layout)
    heads, options = zip(*recorder.seen.values(), strict=True)
    if not all(each is not None and each.causal for each in options):
        raise attnd.Unsupported(
            f"{type(model).__name__} has a bias, or a mask that is not causal by position alone"
        )
    return heads[0], list(options)


def _findings(model: PreTrainedModel, name: str, known: Findings) -> Findings:
    recorder = _record(model, name, Layout.of(model.config, known))
    heads = {index: its for index, (its, _) in recorder.seen.items()}
    if len(types := {str(its.dtype) for its in heads.values()}) > 1:
        raise attnd.Unsupported(
            f"the model's layers cache {' and '.join(sorted(types))}, but attach needs one type"
        )
    if not all(recorder.found.index_dims.values()):
        raise attnd.Unsupported("an indexer is never called")
    attending = {i for i, layer in enumerate(recorder.layers) if isinstance(layer, CacheLayerMixin)}
    first = next(iter(heads.values()), None)
    others = {index: its for index, its in heads.items() if its != first}
    return dataclasses.replace(recorder.found, unused=attending - heads.keys(), heads=others)


def _record(model: PreTrainedModel, name: str, layout: Layout) -> _Recorder:
    recorder, orders = _Recorder(layout), []
    for tokens in _PASSES:
        model(**_inputs(model, recorder.length, tokens), **{name: recorder})
        updates = recorder.updates
        if not all(update.stored for update in updates):
            raise attnd.Unsupported(UNATTENDED)
        if any(update.keys.shape[2] != tokens for update in updates):
            raise attnd.Unsupported("the model caches other tokens than it is given")
        if recorder.unused_selections:
            raise attnd.Unsupported("an indexer's result never reaches attention")
        orders.append([update.layer for update in updates])
        recorder.advance(tokens)
    in_turn = [layer.index for layer in layout.cached if layer.index in orders[0]]
    if any(order != in_turn for order in orders):
        raise attnd.Unsupported(
            f"the model writes to layers {orders[-1]} of its cache, but attnd needs each layer of "
            "its configuration once, in order"
        )
    return recorder


def _try_indexers(
    model: PreTrainedModel, name: str, known: Findings, indexers: list[Indexer]
) -> None:
    """One pass, after what the model takes for a long context. It raises if any of them fails."""
    recorder = _Recorder(Layout.of(model.config, known), context_for(indexers))
    inputs = _inputs(model, recorder.length, _TRIAL_TOKENS, _TRIAL_PADDING)
    inputs["input_ids"] = inputs["input_ids"].flatten().cumsum(0).view(-1, _TRIAL_TOKENS)
    with contextlib.ExitStack() as undo, torch.autocast(model.device.type, enabled=False):
        for indexer in indexers:
            indexer.trial = try_indexer
            undo.callback(setattr, indexer, "trial", None)
        model(**inputs, **{name: recorder})


def _attend_to_nothing(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
    """For attention that has no cache."""
    return attnd.Result(q.new_zeros(*q.shape[:2], v.shape[2]), q.new_zeros(q.shape[:2]), b"")


def _inputs(
    model: PreTrainedModel, before: int, tokens: int, padding: tuple[int, ...] = (0,)
) -> dict[str, Any]:
    mask = (torch.arange(before + tokens) >= torch.tensor(padding)[:, None]).long().to(model.device)
    inputs = {"input_ids": mask[:, before:], "attention_mask": mask, "use_cache": True}
    if "position_ids" in inspect.signature(model.forward).parameters:
        # A model that is given none may derive them from what it remembers of its last images.
        inputs["position_ids"] = mask.cumsum(1)[:, before:] - 1
    return inputs


def _runs_locally(model: PreTrainedModel, name: str) -> bool:
    try:
        cache = model(**_inputs(model, 0, _PASSES[0]), return_dict=True).get(name)
        if cache is not None:
            model(**_inputs(model, *_PASSES), **{name: cache})
    except Exception:
        return False
    return True


@contextlib.contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
