"""A cache's sequences on the server, and the step that is open on them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache

import attnd
from attnd.transformers._cache.layers import ON_THE_SERVER
from attnd.transformers._steps import AnyPool, ChannelStep, LayerCalls, Steps
from attnd.transformers._store import Store

Send = Callable[[Steps, attnd.Batch, list[Tensor]], Tensor]


class Sequences:
    """One for each row of the batch. They are released when this is dropped."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.pool: AnyPool | None = None
        # These two are changed in place, for the finalizer.
        self.handles: list[int] = []
        self.open: list[ChannelStep] = []  # The pass's step, if any.
        #: Only a pass that will be finished may use a channel, as its errors may wait until then.
        self.on_channel = False
        self._release: Callable[[], object] = lambda: None

    def hold(self, pool: AnyPool, handles: list[int]) -> None:
        self.pool, self.handles[:] = pool, handles
        self._release = weakref.finalize(self, _release, pool, self.handles, self.open)

    def release(self) -> None:
        self._release()
        self.handles.clear()
        self.pool = None

    def check_rows(self, rows: int) -> None:
        if rows != len(self.handles):
            raise attnd.InvalidArgument(
                f"the batch has {rows} rows, but the cache has {len(self.handles)}"
            )

    def select(self, rows: Sequence[int]) -> None:
        """A row's first use keeps its sequence, and only further ones fork it."""
        assert self.pool is not None
        handles = [self.handles[row] for row in rows]
        first_use = {handle: index for index, handle in reversed(list(enumerate(handles)))}
        repeats = [index for index, handle in enumerate(handles) if first_use[handle] != index]
        if repeats:
            children = self.pool.fork(handles[index] for index in repeats)
            for index, child in zip(repeats, children, strict=True):
                handles[index] = child
        self.pool._discard([handle for handle in self.handles if handle not in first_use])
        self.handles[:] = handles

    def send(self, send: Send, batch: attnd.Batch, rows: list[Tensor], most_bytes: int) -> Tensor:
        """Sends a layer, and begins the step if need be. No layer has more than `most_bytes`."""
        assert self.pool is not None
        try:
            if self.on_channel and not self.open:
                self.open.append(
                    self._store.begin_step(self.pool, batch, rows[0].device, most_bytes)
                )
            return send(self.open[0] if self.open else LayerCalls(self.pool), batch, rows)
        except attnd.ResourceExhausted as error:
            options = self._store.options
            sizes = f"max_tokens={options.max_tokens}, window_tokens={options.window_tokens}"
            error.add_note(f"The pool was sized by attach({sizes}).")
            raise

    def end(self) -> None:
        self.on_channel = False
        if self.open:
            self.open.pop().end()

    def abandon(self) -> None:
        self.on_channel = False
        if self.open:
            self.open.pop().abandon()


class CacheOnServer(Cache):
    """A cache whose rows are sequences on the server."""

    def __init__(self, store: Store, layers: list[Any]) -> None:
        super().__init__(layers=layers)
        self._store, self._sequences = store, Sequences(store)

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise attnd.Unsupported("this cache's K and V are on the server, so it cannot be pickled")

    def __iter__(self) -> NoReturn:
        raise attnd.Unsupported(ON_THE_SERVER)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select_rows(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select_rows(
            torch.arange(len(self._sequences.handles))[torch.as_tensor(indices).cpu()].tolist()
        )

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select_rows(
            [row for row in range(len(self._sequences.handles)) for _ in range(repeats)]
        )

    def _select_rows(self, rows: Sequence[int]) -> None:
        raise NotImplementedError


def layer_bytes(rows: list[Tensor], bias: Tensor | None = None) -> int:
    """The output is about as large as the first tensor."""
    return rows[0].nbytes + sum(t.nbytes for t in rows) + (0 if bias is None else bias.nbytes)


def _release(pool: AnyPool, handles: list[int], open_steps: list[ChannelStep]) -> None:
    while open_steps:
        open_steps.pop().abandon()
    pool._discard(handles)
