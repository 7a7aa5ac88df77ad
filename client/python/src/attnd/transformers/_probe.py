"""Finds out how a model uses its cache, so that `attach` refuses at once what it cannot serve.

The model runs on three tokens, with a cache that records what it is given and attends to nothing.
The checks are those of every later pass, and the server takes no part.
"""

import contextlib
import inspect
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

import attnd
from attnd.transformers._arguments import cache_name
from attnd.transformers._attention import routing
from attnd.transformers._cache import UNATTENDED
from attnd.transformers._counting import CountingLayer
from attnd.transformers._layout import Heads, Layout
from attnd.transformers._masks import Mask
from attnd.transformers._registration import using_attnd
from attnd.transformers._stand_ins import Update, as_stored

_PASSES = (2, 1)  # The tokens of a prefill, and of a decode step.


class _Recorder(Cache):
    def __init__(self, depth: int) -> None:
        self._layers = [CountingLayer() for _ in range(depth)]
        super().__init__(layers=list(self._layers))
        #: Those of the pass in progress.
        self.updates: list[Update] = []
        self.length = 0
        #: Each layer's heads and options, or None for a mask that no rule describes.
        self.seen: dict[int, tuple[Heads, attnd.AttentionOptions | None]] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.updates.append(
            Update(self, layer_idx, self.length, *as_stored(key_states, value_states))
        )
        return self.updates[-1].stand_ins(key_states, value_states)

    def attend(
        self, update: Update, q: Tensor, mask: Mask, options: attnd.AttentionOptions, kind: Hashable
    ) -> Tensor:
        update.stored = True
        by_rule = options if mask.dense is None else None
        self.seen[update.layer] = Heads.of(update.keys, update.values), by_rule
        return q.new_zeros(q.shape[0], q.shape[2], q.shape[1], update.values.shape[3])

    def attend_again(self, update: Update, q: Tensor, kind: Hashable) -> None:
        return None

    def advance(self, tokens: int) -> None:
        self.length += tokens
        for index, layer in enumerate(self._layers):
            if index == 0 or any(update.layer == index for update in self.updates):
                layer.length = self.length
        self.updates = []


def unused_layers(model: PreTrainedModel) -> set[int]:
    """The layers that do not write to the cache. It refuses a cache that cannot be moved."""
    layout = Layout.of(model.config)
    if getattr(model, "_is_stateful", False):
        raise attnd.Unsupported(
            f"{type(model).__name__} keeps a recurrent state, which attnd cannot cache"
        )
    name = cache_name(inspect.signature(model.forward).parameters)
    if name is None:
        if model.can_generate():
            raise attnd.Unsupported(f"{type(model).__name__} takes no KV cache")
        return set()
    with _evaluating(model):
        with using_attnd(model), routing(model, _attend_to_nothing):
            try:
                return set(range(layout.depth)) - set(_record(model, name, layout).seen)
            except Exception as error:
                failure = error
        if not _runs_locally(model, name):
            return set()  # It needs more than tokens, and is left to the checks of each pass.
    if isinstance(failure, attnd.Unsupported):
        raise failure
    raise attnd.Unsupported(
        f"{type(model).__name__} needs more of its cache or mask than attnd's have: "
        f"{type(failure).__name__}: {failure}"
    ) from failure


def describe_layers(
    model: PreTrainedModel, layout: Layout
) -> tuple[Heads, list[attnd.AttentionOptions]]:
    """For an attached model: its K and V, and the options of each layer that has a cache."""
    name = cache_name(inspect.signature(model.forward).parameters)
    if name is None:
        raise attnd.Unsupported(f"{type(model).__name__} takes no KV cache")
    with _evaluating(model), torch.autocast(model.device.type, enabled=False):
        heads, options = zip(*_record(model, name, layout).seen.values(), strict=True)
    if not all(each is not None and each.causal for each in options):
        raise attnd.Unsupported(
            f"{type(model).__name__} has a mask that is not causal by position alone"
        )
    return heads[0], list(options)


def _record(model: PreTrainedModel, name: str, layout: Layout) -> _Recorder:
    recorder, orders = _Recorder(layout.depth), []
    for tokens in _PASSES:
        model(**_inputs(model, recorder.length, tokens), **{name: recorder})
        updates = recorder.updates
        if not all(update.stored for update in updates):
            raise attnd.Unsupported(UNATTENDED)
        if any(update.keys.shape[2] != tokens for update in updates):
            raise attnd.Unsupported("the model caches other tokens than it is given")
        if len(shapes := {str(Heads.of(update.keys, update.values)) for update in updates}) > 1:
            raise attnd.Unsupported(
                f"the model's layers have {' or '.join(sorted(shapes))}, but attach needs one shape"
            )
        orders.append([update.layer for update in updates])
        recorder.advance(tokens)
    in_turn = [layer.index for layer in layout.cached if layer.index in orders[0]]
    if any(order != in_turn for order in orders):
        raise attnd.Unsupported(
            f"the model writes to layers {orders[-1]} of its cache, but attnd needs each layer of "
            "its configuration once, in order"
        )
    return recorder


def _attend_to_nothing(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    """For attention that has no cache."""
    return q.new_zeros(*q.shape[:2], v.shape[2])


def _inputs(model: PreTrainedModel, before: int, tokens: int) -> dict[str, Any]:
    ones = torch.ones(1, before + tokens, dtype=torch.long, device=model.device)
    inputs = {"input_ids": ones[:, before:], "attention_mask": ones, "use_cache": True}
    if "position_ids" in inspect.signature(model.forward).parameters:
        # A model that is given none may derive them from what it remembers of its last images.
        inputs["position_ids"] = ones.cumsum(1)[:, before:] - 1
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
