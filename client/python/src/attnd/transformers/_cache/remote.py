"""A cache whose K and V live only on the server.

transformers gives K and V to the cache and then to the attention function, which is not given the
cache. So `update` only returns stand-ins that carry the new K and V, and attention appends and
attends as one layer of the pass's step.
"""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import Cache

import attnd
from attnd.torch._checks import guard_of
from attnd.transformers._cache.layers import ON_THE_SERVER, change_state, make_layers, with_state
from attnd.transformers._cache.plans import Plan, Planner, token_rows
from attnd.transformers._cache.sequences import Send, Sequences, layer_bytes
from attnd.transformers._extras import Extras
from attnd.transformers._latent import Latent
from attnd.transformers._layout import Heads, Layout
from attnd.transformers._masks import Mask
from attnd.transformers._repeats import Repeat
from attnd.transformers._sparse.lists import IndexQuery, Lists
from attnd.transformers._stand_ins import CHANGES_CACHED, Update, as_stored
from attnd.transformers._steps import AnyPool, Steps
from attnd.transformers._store import Store

UNATTENDED = f"the K and V given to the cache never reached attnd's attention: {CHANGES_CACHED}"
_IN_TURN = (
    "each layer that the model used when it was attached must write once in each pass, in order, "
    "so attach again after changing the layers"
)


class RemoteCache(Cache):
    """One sequence on the server for each row of the batch. `Attachment.new_cache` makes one.

    Recurrent states stay here. The sequences are released on `close`, or when this is dropped.
    """

    def __init__(self, store: Store, layout: Layout | None = None) -> None:
        self._layout = layout = layout or store.layout()
        super().__init__(layers=[])
        self._take(make_layers(layout))
        # These are numbered as in the pool.
        self._numbers = {layer.index: number for number, layer in enumerate(layout.cached)}
        self._windows = [(layer.window, layer.slides) for layer in layout.cached]
        self._heads: list[Heads] = []
        self._latent: Mapping[int, Latent] = layout.found.latent
        #: The layers whose index keys are on the server.
        self.index_layers = layout.index_layers()
        self._store = store
        self._sequences = Sequences(store)
        self._open = self._sequences.open
        self._planner = Planner(self._sequences, layout.found.counts_padding)
        self._last_stored: tuple[Callable[..., bool] | None, int, Any] = None, 0, None
        self._torn = False  # Whether a step has failed, so that layers may differ on the server.
        self._state_is_lost = False  # Whether it has, after local states may have moved on.
        # The rest is of the forward pass in progress.
        self._callers: set[int] = set()  # The modules that have promised to finish it.
        self._will_finish = self._unattended = False
        self._position = 0
        self._next = 0  # The layer that must write next.
        self._kept: Lists | None = None  # The selection that the server has.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> "RemoteCache":
        """Forks the sequences, so a shared prompt is stored once."""
        twin = RemoteCache(self._store, self._layout)
        if (pool := self._sequences.pool) is not None:
            self._realign()
            twin._take(copy.deepcopy(self.layers))
            twin._sequences.hold(pool, pool.fork(self._sequences.handles))
            twin._heads = self._heads
            twin._planner.padding = self._planner.padding.copy()
        for name in vars(self).keys() - vars(twin).keys():  # What the model has noted on it.
            setattr(twin, name, copy.deepcopy(getattr(self, name)))
        return twin

    def __copy__(self) -> "RemoteCache":
        return self.__deepcopy__(None)

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise attnd.Unsupported("this cache's K and V are on the server, so it cannot be pickled")

    def __iter__(self) -> NoReturn:
        raise attnd.Unsupported(ON_THE_SERVER)

    @property
    def batch_size(self) -> int:
        return len(self._sequences.handles) or -1

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens that every layer has, which leaves out those of a pass that failed."""
        # Layer 0 is the default, and so stands for the whole cache.
        is_unused = layer_idx != 0 and layer_idx in self._layout.found.unused
        return 0 if is_unused else self._layers[-1].get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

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

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count removes that many tokens. A positive one is the length to keep."""
        self._realign()
        length, count = self.get_seq_length(), int(tokens_to_remove)  # generate() passes a tensor.
        keep = min(count, length) if count > 0 else max(length + count, 0)
        if self._with_state and length:
            if keep == 0:
                return self.reset()
            if keep < length and not self.is_croppable:
                raise attnd.Unsupported("the model's recurrent states cannot be cropped")
            change_state(self._with_state, self.batch_size, "crop", keep - length)
        if keep < length:
            self._state_is_lost = bool(self._with_state)
            self._truncate(keep)
            self._state_is_lost = False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select_rows(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select_rows(self._sequences.rows_at(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select_rows(self._sequences.rows_repeated(repeats))

    def reset(self) -> None:
        self._sequences.release()
        self._take(make_layers(self._layout))
        self._callers.clear()
        self._next = 0
        self._unattended = self._torn = self._state_is_lost = False

    def close(self) -> None:
        """Empties the cache, and frees its pages at once if the server can be reached."""
        self.reset()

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

    def enter(self, index: int, rows: int, heads: Heads) -> tuple[AnyPool, int]:
        """Starts the model's layer `index`. Gives the pool, and the layer's number in it."""
        number = self._numbers.get(index)
        if number == 0:
            self._begin(rows, heads)
        if number != self._next or (pool := self._sequences.pool) is None:
            raise attnd.Unsupported(f"layer {index} wrote to the cache out of turn: {_IN_TURN}")
        if heads is not (held := self._heads[number]):
            if heads != held:
                raise attnd.Unsupported(f"layer {index} has {heads}, but this cache holds {held}")
            self._heads[number] = heads  # The next pass need not compare them.
        self._next = (number + 1) % len(self._layers)
        return pool, number

    def expect_finish(self, caller: object) -> None:
        """The module `caller` promises that `finish` or `abandon` will follow the next pass."""
        if id(caller) in self._callers:  # Its last pass was interrupted.
            self._lose_state()
        self._check_state()
        self._callers.add(id(caller))
        self._will_finish = True

    def block_this_pass(self) -> None:
        """Makes each of its layers a call of its own. Call it before the first one steps."""
        self._sequences.on_channel = False

    def abandon(self) -> None:
        """Undoes the pass's step, if that is still open."""
        self._will_finish = False
        if self._open:
            self._set_length(self._position)
        self._sequences.abandon()
        if self._callers:
            self._lose_state()

    def finish(self) -> None:
        """Commits a forward pass, or refuses one that has not stored every layer's K and V."""
        if self._unattended:
            raise attnd.Unsupported(UNATTENDED)
        if self._next:
            index = self._layout.cached[self._next].index
            raise attnd.Unsupported(f"layer {index} did not write to the cache: {_IN_TURN}")
        self._commit()
        self._callers.clear()

    def _take(self, layers: list[Any]) -> None:
        self.layers = layers
        self._layers = [layers[layer.index] for layer in self._layout.cached]
        self._with_state = with_state(layers)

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

    def _begin(self, rows: int, heads: Heads) -> None:
        """Starts a forward pass, at its first layer that has K and V."""
        will_finish = self._will_finish
        self._realign(in_pass=True)
        self._will_finish, self._sequences.on_channel = False, will_finish
        self._next, self._position = 0, self.get_seq_length()
        if self._sequences.pool is None:
            self._sequences.hold(*self._store.create(rows, self._layout, heads))
            self._heads = self._layout.all_heads(heads)
            self._planner.padding = [0] * rows
        self._sequences.check_rows(rows)
        self._planner.begin()

    def _commit(self) -> None:
        self._will_finish, was_open = False, bool(self._open)
        try:
            self._sequences.end()
        except BaseException:
            self._set_length(self._position)
            raise
        self._torn &= not was_open

    def _realign(self, in_pass: bool = False) -> None:
        """Undoes a forward pass that reached only some of the layers."""
        self._store.owner.check()
        if self._callers and not in_pass:
            self._lose_state()
        if self._open and self._layers[-1].length > self._position:
            self._commit()
        elif self._open:
            self._set_length(self._position)
            self._sequences.abandon()
        length = self.get_seq_length()
        if self._torn or self._layers[0].length != length:
            self._state_is_lost = bool(self._with_state)
            self._truncate(length)
        self._check_state()

    def _lose_state(self) -> None:
        """A pass has failed, and local states cannot be taken back, except to the start."""
        self._callers.clear()
        if self._with_state and self.get_seq_length() == 0:
            self.reset()
        else:
            self._state_is_lost = bool(self._with_state)

    def _check_state(self) -> None:
        if self._state_is_lost:
            raise attnd.FailedPrecondition(
                "a forward pass failed, and this cache's recurrent states or local index keys "
                "cannot be taken back: reset() it, or use a new one"
            )

    def _truncate(self, length: int) -> None:
        assert self._sequences.pool is not None
        padding = [min(count, length) for count in self._planner.padding]
        self._sequences.pool.truncate(self._sequences.handles, [length - each for each in padding])
        self._planner.padding, self._torn = padding, False
        self._set_length(length)

    def _set_length(self, length: int) -> None:
        for layer in self._layers:
            layer.length = length

    def _select_rows(self, rows: Sequence[int]) -> None:
        if self._sequences.pool is None:
            return
        self._realign()
        before = self.batch_size
        self._sequences.select(rows)
        self._planner.padding = [self._planner.padding[row] for row in rows]
        if self._with_state:
            order = torch.arange(before)[list(rows)]
            change_state(self._with_state, before, "reorder_cache", order)
