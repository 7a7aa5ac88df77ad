"""The cache of an encoder-decoder model, whose encoder's K and V are on the server too."""

import copy
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache

import attnd
from attnd.transformers._cache.layers import CountingLayer
from attnd.transformers._cache.plans import token_rows
from attnd.transformers._cache.remote import RemoteCache
from attnd.transformers._cache.sequences import CacheOnServer, layer_bytes
from attnd.transformers._cache.state import UNATTENDED
from attnd.transformers._extras import Extras
from attnd.transformers._layout import CachedLayer, Heads, Layout
from attnd.transformers._masks import Mask
from attnd.transformers._stand_ins import Update, as_stored
from attnd.transformers._steps import Steps
from attnd.transformers._store import Store


class _CrossLayer(CountingLayer):
    """After its first pass, a model takes the stand-ins from `keys` and `values`."""

    keys: Any = None
    values: Any = None


class CrossCache(CacheOnServer):
    """Each layer is written once. It has a pool of its own, as its length is not the decoder's."""

    def __init__(self, store: Store, depth: int) -> None:
        self._layers = [_CrossLayer() for _ in range(depth)]
        super().__init__(store, list(self._layers))
        #: The model's own record of the layers that it has written.
        self.is_updated = dict.fromkeys(range(depth), False)
        self._heads: Heads | None = None
        self._written: list[_CrossLayer] = []  # Numbered as in the pool.
        self._is_writing = self._unattended = False  # Of the forward pass in progress.
        self._last: tuple[Mask, tuple[int, ...], attnd.Batch] | None = None

    def __deepcopy__(self, _: object) -> "CrossCache":
        self._settle()
        twin = CrossCache(self._store, len(self._layers))
        if (pool := self._sequences.pool) is not None:
            twin._sequences.hold(pool, pool.fork(self._sequences.handles))
            twin._heads = self._heads
            twin.is_updated.update(self.is_updated)
            for number, layer in enumerate(self._written):
                twin._written.append(twin._layers[self._layers.index(layer)])
                twin._stand_in(number, layer.keys.update)
        return twin

    @property
    def is_initialized(self) -> bool:
        return bool(self._written)

    @torch.compiler.disable  # type: ignore[misc]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._store.owner.check()
        if self._unattended:
            raise attnd.Unsupported(UNATTENDED)
        k, v = as_stored(key_states, value_states)
        heads, layer = Heads.of(k, v), self._layers[layer_idx]
        if self._sequences.pool is None:
            depth = len(self._layers)
            layout = Layout(depth, tuple(map(CachedLayer, range(depth))))
            self._sequences.hold(*self._store.create(len(k), layout, heads, k.shape[2]))
            self._heads = heads
        if heads != self._heads or layer in self._written:
            raise attnd.Unsupported(
                f"cross-attention layer {layer_idx} caches {heads}, but attnd needs each layer to "
                f"cache {self._heads}, once"
            )
        self._is_writing = self._unattended = True
        self._written.append(layer)
        update = Update(weakref.proxy(self), len(self._written) - 1, 0, k, v)
        return update.stand_ins(key_states, value_states)

    def attend(
        self,
        update: Update,
        q: Tensor,
        mask: Mask,
        options: attnd.AttentionOptions,
        extras: Extras,
        kind: Hashable = None,
    ) -> Tensor:
        self._store.owner.check()
        self._unattended = False
        self._sequences.check_rows(len(q))
        if extras.lists or (mask.even is not None and mask.even.any()):
            raise attnd.Unsupported(
                "cross-attention was given indices, or a mask with a row that hides every key by a "
                "finite value"
            )
        rows = [*map(token_rows, [q] if update.stored else [q, *update.new()])]

        def send(steps: Steps, batch: attnd.Batch, rows: list[Tensor]) -> Tensor:
            return steps.attend(batch, update.layer, rows, options, None, extras.bias, extras.sinks)

        batch = self._batch(mask, q.shape[2], update.position, update.keys.shape[2])
        out = self._sequences.send(send, batch, rows, layer_bytes(rows, extras.bias))
        if not update.stored:
            update.stored = True
            self._stand_in(update.layer, update)
        return out.view(len(q), q.shape[2], *out.shape[1:])

    def attend_again(self, update: Update, q: Tensor, kind: Hashable) -> None:
        return None

    def append(self, update: Update, mask: Mask) -> NoReturn:
        raise attnd.Unsupported("cross-attention has a latent cache")

    def reset(self) -> None:
        self._sequences.release()
        for layer in self._written:
            layer.keys, layer.values, layer.length = None, None, 0
        self._written.clear()
        self.is_updated.update(dict.fromkeys(self.is_updated, False))
        self._is_writing = self._unattended = False
        self._last = None

    def expect_finish(self) -> None:
        self._settle()
        self._sequences.on_channel = True

    def finish(self) -> None:
        if self._unattended:
            raise attnd.Unsupported(UNATTENDED)
        self._sequences.end()
        self._is_writing = False

    def abandon(self) -> None:
        self._sequences.abandon()
        if self._is_writing or not self._written:
            self.reset()

    def _settle(self) -> None:
        """Undoes a pass that was interrupted."""
        if self._sequences.on_channel:
            self.abandon()
        self._is_writing = False

    def _stand_in(self, number: int, like: Update) -> None:
        """Gives a written layer its stand-ins, which carry no tokens."""
        layer, rows = self._written[number], len(self._sequences.handles)
        layer.length = like.position + like.keys.shape[2]
        k, v = (t.new_empty(rows, t.shape[1], 0, t.shape[3]) for t in (like.keys, like.values))
        update = Update(weakref.proxy(self), number, layer.length, k, v, stored=True)
        layer.keys, layer.values = update.stand_ins(k, v)

    def _batch(self, mask: Mask, queries: int, position: int, appended: int) -> attnd.Batch:
        sizes = queries, position, appended
        if self._last is None or self._last[1] != sizes or not self._last[0].hides_the_same(mask):
            assert self._sequences.pool is not None
            batch = self._sequences.pool.batch(
                attnd.StepSequence(
                    queries,
                    sequence=handle,
                    position=position,
                    appended=appended,
                    query_position=max(mask.first_query, 0),
                    mask=mask.of_row(row, queries, 0, 0),
                )
                for row, handle in enumerate(self._sequences.handles)
            )
            self._last = mask, sizes, batch
        return self._last[2]

    def _select_rows(self, rows: Sequence[int]) -> None:
        self._settle()
        if self._sequences.pool is None:
            return
        before, self._last = len(self._sequences.handles), None
        self._sequences.select(rows)
        if len(rows) != before:
            for number, layer in enumerate(self._written):
                self._stand_in(number, layer.keys.update)


class RemoteEncoderDecoderCache(EncoderDecoderCache):
    """What `Attachment.new_cache` gives for a model with cross-attention."""

    def __init__(self, own: RemoteCache, cross: CrossCache) -> None:
        super().__init__(own, cross)
        self._own, self._cross = own, cross
        self.is_updated = cross.is_updated

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> "RemoteEncoderDecoderCache":
        return RemoteEncoderDecoderCache(copy.deepcopy(self._own), copy.deepcopy(self._cross))

    def __copy__(self) -> "RemoteEncoderDecoderCache":
        return self.__deepcopy__(None)

    def check_dynamic_cache(self, method: str) -> None:
        """Both have all methods of a dynamic cache."""

    def close(self) -> None:
        """Empties the cache, and frees its pages at once if the server can be reached."""
        self._own.reset()
        self._cross.reset()

    def expect_finish(self, caller: object) -> None:
        self._own.expect_finish(caller)
        self._cross.expect_finish()

    def finish(self) -> None:
        self._cross.finish()
        self._own.finish()

    def abandon(self) -> None:
        self._cross.abandon()
        self._own.abandon()
