"""A cache whose K and V live only on the server.

transformers gives K and V to the cache and then to the attention function, which is not given the
cache. So `update` only returns stand-ins that carry the new K and V, and attention appends and
attends as one layer of the pass's step.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import attnd
from attnd.torch._checks import guard_of
from attnd.transformers._cache.plans import Plan, token_rows
from attnd.transformers._cache.repeats import Repeat
from attnd.transformers._cache.sequences import Send, layer_bytes
from attnd.transformers._cache.state import UNATTENDED, CacheState
from attnd.transformers._extras import Extras
from attnd.transformers._latent import Latent
from attnd.transformers._layout import Heads, Layout
from attnd.transformers._masks import Mask
from attnd.transformers._sparse.lists import IndexQuery, Lists
from attnd.transformers._stand_ins import Update, as_stored
from attnd.transformers._steps import Steps
from attnd.transformers._store import Store


class RemoteCache(CacheState):
    """One sequence on the server for each row of the batch. `Attachment.new_cache` makes one.

    Recurrent states stay here. The sequences are released on `close`, or when this is dropped.
    """

    def __init__(self, store: Store, layout: Layout | None = None) -> None:
        super().__init__(store, layout)
        layout = self._layout
        self._windows = [(layer.window, layer.slides) for layer in layout.cached]
        self._latent: Mapping[int, Latent] = layout.found.latent
        #: The layers whose index keys are on the server.
        self.index_layers = layout.index_layers()
        self._last_stored: tuple[Callable[..., bool] | None, int, Any] = None, 0, None
        self._kept: Lists | None = None  # The selection that the server has.

    @torch.compiler.disable  # type: ignore[misc]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        unattended, self._unattended = self._unattended, False
        if unattended and self._numbers.get(layer_idx) != 0:
            raise attnd.Unsupported(UNATTENDED)
        if layer_idx in self._latent:
            k, v, is_latent, stand_ins = self._latent[layer_idx].to_store(key_states, value_states)
            return stand_ins(self._update(layer_idx, len(k), Heads.of(k, v, is_latent), k, v))
        k, v, (is_alike, rows, heads) = key_states, value_states, self._last_stored
        if not (as_last := is_alike is not None and is_alike(k, v)):
            k, v = as_stored(k, v)
            _, rows, heads = self._last_stored = (
                guard_of(key_states, value_states),
                len(k),
                Heads.of(k, v),
            )
        update = self._update(layer_idx, rows, heads, k, v)
        if self._open:
            return self._open[0].stand_ins.of(update, key_states, value_states, as_last)
        return update.stand_ins(key_states, value_states)

    def extend(self, layers: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Appends each layer's K and V [batch, heads, tokens, D], computed elsewhere."""
        if self._with_state or self.index_layers:
            raise attnd.Unsupported(
                "the model's cache has recurrent states or index keys, which extend() is not given"
            )
        for index, tensors in zip(range(self._layout.depth), layers, strict=True):
            if index not in self._numbers:
                continue
            maker = self._latent.get(index)
            k, v, is_latent = (
                maker.to_store(*tensors)[:3] if maker else (*as_stored(*tensors), False)
            )
            heads = Heads.of(k, v, is_latent)
            pool, number = self.enter(index, len(k), heads)
            update = Update(self, number, self._position, k, v, heads.v_in_k)
            if number == 0:
                rows = zip(self._sequences.handles, self._planner.padding, strict=True)
                batch = pool.batch(
                    attnd.StepSequence(
                        0, sequence=handle, position=self._position - padding, appended=k.shape[2]
                    )
                    for handle, padding in rows
                )
            self._torn = True
            pool.append(batch, number, *map(token_rows, update.new()))
            self._torn = False
            self._layers[number].length += k.shape[2]

    def attend(
        self,
        update: Update,
        q: Tensor,
        mask: Mask,
        options: attnd.AttentionOptions,
        extras: Extras,
        kind: Hashable = None,
    ) -> Tensor:
        self._unattended = False
        layer, tokens, lists, bias = update.layer, update.keys.shape[2], extras.lists, extras.bias
        queries = q.shape[2] if update.stored else tokens
        plan = self._plan(layer, mask, update.position, tokens, queries, q.device)
        given = [q] if update.stored else [q, *update.new()]
        rows = plan.without_padding([*map(token_rows, given)])
        if any(self._planner.padding) and (bias is not None or (lists and lists.block > 1)):
            raise attnd.Unsupported(
                "attention was given a bias or blocks of keys, which count the left padding that "
                "this cache does not hold"
            )
        indices = lists and self._indices_of(lists, plan)
        sinks = None if extras.sinks is None else plan.without_padding([extras.sinks])[0]

        def send(steps: Steps, batch: attnd.Batch, rows: list[Tensor]) -> Tensor:
            return steps.attend(batch, layer, rows, options, indices, bias, sinks)

        out = plan.with_padding(self._send(send, plan, rows, bias), len(q))
        if (
            kind is not None
            and self._open
            and not update.stored
            and q.device == self._open[0].device
        ):
            step, kind = self._open[0], (kind, self._windows[layer])
            if kind not in step.repeats:
                step.repeats[kind] = Repeat.of(
                    step.channel, plan.batch, layer, given, rows, options, out
                )
        self._layers[layer].length, update.stored = update.position + tokens, True
        return out

    def attend_again(self, update: Update, q: Tensor, kind: Hashable) -> Tensor | None:
        if update.stored or not self._open:
            return None
        repeat = self._open[0].repeats.get((kind, self._windows[update.layer]))
        out = repeat(update.layer, q, update.keys, update.values) if repeat else None
        if out is not None:
            self._unattended, update.stored = False, True
            self._layers[update.layer].length = update.position + q.shape[2]
        return out

    def append(self, update: Update, mask: Mask) -> None:
        self._unattended = False
        tokens = update.keys.shape[2]
        plan = self._plan(update.layer, mask, update.position, tokens, tokens, update.keys.device)
        self._append(update.layer, plan, [*map(token_rows, update.new())])
        self._layers[update.layer].length, update.stored = update.position + tokens, True

    def select(self, index: int, query: IndexQuery, mask: Mask) -> Lists:
        layer, tokens, dtype = self.index_layers[index], query.k.shape[1], self._heads[0].dtype
        plan = self._planner.plan(mask, self._position, tokens, tokens, query.k.device)
        k = query.k.to(dtype).flatten(0, 1)[:, None]
        lists = Lists(mask, query.block or 1)
        if mask.keys <= query.count * lists.block:
            self._append(layer, plan, [k])
            return lists
        given = [query.q.to(dtype).flatten(0, 1), k]
        if query.weights is not None:
            given.append(query.weights.float().flatten(0, 1))
        keep = self._layout.found.uses_latest_selection

        def send(steps: Steps, batch: attnd.Batch, rows: list[Tensor]) -> Any:
            return steps.select(batch, layer, rows, query, mask.rules.as_options(), keep)

        lists.selected, self._kept = self._send(send, plan, plan.without_padding(given)), lists
        return lists

    def step(
        self,
        layer: int,
        position: int,
        tokens: int,
        mask: Mask,
        tensors: list[Tensor],
        send: Send,
        positions: NDArray[np.int64] | None = None,
        fill: Tensor | None = None,
    ) -> Tensor:
        """Has `send` step with the rows of `tensors` [batch * tokens, ...] that are stored.

        Gives its result as [batch, tokens, ...], with `fill` or zeros for left padding. `positions`
        are the pass's `position_ids`.
        """
        if mask.bias is not None:
            raise attnd.Unsupported(
                "the mask adds a bias or differs by head, but fused layers take neither"
            )
        plan = self._plan(layer, mask, position, tokens, tokens, tensors[0].device, positions)
        out = self._send(send, plan, plan.without_padding(tensors))
        self._layers[layer].length = position + tokens
        return plan.with_padding(out, self.batch_size, fill)

    def _update(self, index: int, rows: int, heads: Heads, k: Tensor, v: Tensor) -> Update:
        _, layer = self.enter(index, rows, heads)
        self._unattended = True
        # An open step keeps its last update, which must not keep this cache from being dropped.
        return Update(weakref.proxy(self), layer, self._position, k, v, heads.v_in_k)

    def _plan(self, number: int, mask: Mask, position: int, *rest: Any) -> Plan:
        """A model may leave its window to its cache, and not state it in the mask."""
        layer = self._layout.cached[number]
        if layer.window is not None and not mask.rules.stay_within(layer.window):
            if self._store.window_of(layer) is not None and not mask.stays_within(layer.window):
                raise attnd.Unsupported(
                    f"the mask of layer {layer.index} reaches past its window of "
                    f"{layer.window + 1} tokens, which the pool frees: attach without window_tokens"
                )
            if position > layer.window:
                mask = mask.hiding_before(position - layer.window, self.batch_size)
        return self._planner.plan(mask, position, *rest)

    def _indices_of(self, lists: Lists, plan: Plan) -> Any:
        if lists.local is not None:
            return plan.without_padding([self._planner.as_stored(lists.local).flatten(0, 1)])[0]
        if lists.is_kept() and lists is not self._kept:
            raise attnd.Unsupported(
                "a layer uses an earlier selection than when the model was attached: attach again"
            )
        return lists.selected

    def _append(self, layer: int, plan: Plan, tensors: list[Tensor]) -> None:
        def send(steps: Steps, batch: attnd.Batch, rows: list[Tensor]) -> Any:
            steps.append(batch, layer, *rows)

        self._send(send, plan, plan.without_padding(tensors))

    def _send(self, send: Send, plan: Plan, rows: list[Tensor], bias: Tensor | None = None) -> Any:
        widest = len(rows[0]) * rows[0].itemsize * self._layout.found.token_elements
        self._torn = True
        out = self._sequences.send(send, plan.batch, rows, max(widest, layer_bytes(rows, bias)))
        self._torn = bool(self._open)
        return out
