"""What a cache holds from pass to pass, and how a forward pass begins, commits and is undone."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch

import attnd
from attnd.transformers._cache.layers import change_state, make_layers, with_state
from attnd.transformers._cache.plans import Planner
from attnd.transformers._cache.sequences import CacheOnServer
from attnd.transformers._layout import Heads, Layout
from attnd.transformers._stand_ins import CHANGES_CACHED
from attnd.transformers._steps import AnyPool
from attnd.transformers._store import Store

UNATTENDED = f"the K and V given to the cache never reached attnd's attention: {CHANGES_CACHED}"
_IN_TURN = (
    "each layer that the model used when it was attached must write once in each pass, in order, "
    "so attach again after changing the layers"
)


class CacheState(CacheOnServer):
    """The lengths, rows and local states of a `RemoteCache`."""

    def __init__(self, store: Store, layout: Layout | None = None) -> None:
        self._layout = layout = layout or store.layout()
        super().__init__(store, [])
        self._take(make_layers(layout))
        # These are numbered as in the pool.
        self._numbers = {layer.index: number for number, layer in enumerate(layout.cached)}
        self._heads: list[Heads] = []
        self._open = self._sequences.open
        self._planner = Planner(self._sequences, layout.found.counts_padding)
        self._torn = False  # Whether a step has failed, so that layers may differ on the server.
        self._state_is_lost = False  # Whether it has, after local states may have moved on.
        # The rest is of the forward pass in progress.
        self._callers: set[int] = set()  # The modules that have promised to finish it.
        self._will_finish = self._unattended = False
        self._position = 0
        self._next = 0  # The layer that must write next.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> Self:
        """Forks the sequences, so a shared prompt is stored once."""
        twin = type(self)(self._store, self._layout)
        if (pool := self._sequences.pool) is not None:
            self._realign()
            twin._take(copy.deepcopy(self.layers))
            twin._sequences.hold(pool, pool.fork(self._sequences.handles))
            twin._heads = self._heads
            twin._planner.padding = self._planner.padding.copy()
        for name in vars(self).keys() - vars(twin).keys():  # What the model has noted on it.
            setattr(twin, name, copy.deepcopy(getattr(self, name)))
        return twin

    def __copy__(self) -> Self:
        return self.__deepcopy__(None)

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

    def reset(self) -> None:
        self._sequences.release()
        self._take(make_layers(self._layout))
        self._callers.clear()
        self._next = 0
        self._unattended = self._torn = self._state_is_lost = False

    def close(self) -> None:
        """Empties the cache, and frees its pages at once if the server can be reached."""
        self.reset()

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
