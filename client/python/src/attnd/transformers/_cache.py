"""A cache whose K and V live only on the server.

transformers gives K and V to the cache and then to the attention function, which is not given the
cache. So `update` only returns stand-ins that carry the new K and V, and attention appends and
attends as one layer of the pass's step.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import Cache

import attnd
from attnd.torch._checks import guard_of
from attnd.transformers._counting import ON_THE_SERVER, CountingLayer
from attnd.transformers._layout import Heads, Layout
from attnd.transformers._masks import Mask
from attnd.transformers._repeats import Repeat
from attnd.transformers._stand_ins import CHANGES_CACHED, Update, as_stored
from attnd.transformers._steps import AnyPool, ChannelStep, LayerCalls, Steps
from attnd.transformers._store import Store

UNATTENDED = f"the K and V given to the cache never reached attnd's attention: {CHANGES_CACHED}"
_IN_TURN = (
    "each layer that the model used when it was attached must write once in each pass, in order, "
    "so attach again after changing the layers"
)


@dataclass(frozen=True)
class _Plan:
    """One forward pass, as the server sees it."""

    batch: attnd.Batch
    #: The rows of [batch * tokens] that are not left padding, if any are.
    rows: Tensor | None


class RemoteCache(Cache):
    """One sequence on the server for each row of the batch. `Attachment.new_cache` makes one.

    Left padding is not stored. The sequences are released on `close`, or when this is dropped.
    """

    def __init__(self, store: Store, layout: Layout | None = None) -> None:
        self._layout = layout or store.layout()
        layers = [CountingLayer() for _ in range(self._layout.depth)]
        super().__init__(layers=list(layers))
        # These are numbered as in the pool.
        self._layers = [layers[layer.index] for layer in self._layout.cached]
        self._numbers = {layer.index: number for number, layer in enumerate(self._layout.cached)}
        self._windows = [(layer.window, layer.slides) for layer in self._layout.cached]
        self._next = 0  # The layer that the forward pass in progress must write next.
        self._heads: Heads | None = None
        self._store = store
        self._pool: AnyPool | None = None
        self._handles: list[int] = []  # Changed in place, for the finalizer.
        self._padding: list[int] = []  # For each row, the tokens before its first stored one.
        self._plans: dict[Mask, _Plan] = {}  # Of the forward pass in progress.
        self._last_stored: tuple[Callable[..., bool] | None, int, Any] = None, 0, None
        self._unattended = False
        self._torn = False  # Whether a step has failed, so that layers may differ on the server.
        # Only a pass that will be finished may use a channel, as its errors may wait until then.
        self._will_finish = self._on_channel = False
        self._open: list[ChannelStep] = []  # The pass's step, if any. Changed in place, as above.
        self._length_before = 0  # That step.
        self._release: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> "RemoteCache":
        """Forks the sequences, so a shared prompt is stored once."""
        copy = RemoteCache(self._store, self._layout)
        if self._pool is not None:
            self._realign()
            copy._hold(self._pool, self._pool.fork(self._handles))
            copy._heads = self._heads
            copy._padding = self._padding.copy()
            copy._set_length(self.get_seq_length())
        return copy

    def __copy__(self) -> "RemoteCache":
        return self.__deepcopy__(None)

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise attnd.Unsupported("this cache's K and V are on the server, so it cannot be pickled")

    def __iter__(self) -> NoReturn:
        raise attnd.Unsupported(ON_THE_SERVER)

    @property
    def batch_size(self) -> int:
        return len(self._handles) or -1

    @torch.compiler.disable  # type: ignore[misc]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        unattended, self._unattended = self._unattended, False
        if unattended and self._numbers.get(layer_idx) != 0:
            raise attnd.Unsupported(UNATTENDED)
        k, v, (is_alike, rows, heads) = key_states, value_states, self._last_stored
        if not (as_last := is_alike is not None and is_alike(k, v)):
            k, v = as_stored(k, v)
            _, rows, heads = self._last_stored = (
                guard_of(key_states, value_states),
                len(k),
                Heads.of(k, v),
            )
        _, layer = self.enter(layer_idx, rows, heads)
        self._unattended = True
        # An open step keeps its last update, which must not keep this cache from being dropped.
        update = Update(weakref.proxy(self), layer, self._layers[layer].length, k, v)
        if self._open:
            return self._open[0].stand_ins.of(update, key_states, value_states, as_last)
        return update.stand_ins(key_states, value_states)

    def extend(self, layers: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Appends each layer's K and V [batch, heads, tokens, D], computed elsewhere."""
        for number, tensors in zip(range(self._layout.depth), layers, strict=True):
            if number not in self._numbers:
                continue
            k, v = as_stored(*tensors)
            pool, index = self.enter(number, len(k), Heads.of(k, v))
            layer = self._layers[index]
            if index == 0:
                rows = zip(self._handles, self._padding, strict=True)
                batch = pool.batch(
                    attnd.StepSequence(
                        0, sequence=handle, position=layer.length - padding, appended=k.shape[2]
                    )
                    for handle, padding in rows
                )
            self._torn = True
            pool.append(batch, index, token_rows(k), token_rows(v))
            self._torn = False
            layer.length += k.shape[2]

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count removes that many tokens. A positive one is the length to keep."""
        self._realign()
        length, count = self.get_seq_length(), int(tokens_to_remove)  # generate() passes a tensor.
        keep = count if count > 0 else max(length + count, 0)
        if keep < length:
            self._truncate(keep)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(torch.arange(len(self._handles))[torch.as_tensor(indices).cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(len(self._handles)) for _ in range(repeats)])

    def reset(self) -> None:
        self._release()
        self._handles.clear()
        self._pool = self._heads = None
        self._next = 0
        self._unattended = self._torn = False
        self._set_length(0)

    def close(self) -> None:
        """Empties the cache, and frees its pages at once if the server can be reached."""
        self.reset()

    def attend(
        self, update: Update, q: Tensor, mask: Mask, options: attnd.AttentionOptions, kind: Hashable
    ) -> Tensor:
        self._unattended = False
        given = [q] if update.stored else [q, update.keys, update.values]
        sent: list[Any] = []

        def send(steps: Steps, batch: attnd.Batch, rows: list[Tensor]) -> Tensor:
            sent[:] = batch, rows
            return steps.attend(batch, update.layer, rows, options)

        out = self.step(
            update.layer, update.position, q.shape[2], mask, [*map(token_rows, given)], send
        )
        if (
            kind is not None
            and self._open
            and not update.stored
            and q.device == self._open[0].device
        ):
            step, (batch, rows) = self._open[0], sent
            kind = kind, self._windows[update.layer]
            if kind not in step.repeats:
                step.repeats[kind] = Repeat.of(
                    step.channel, batch, update.layer, given, rows, options, out
                )
        update.stored = True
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

    def step(
        self,
        layer: int,
        position: int,
        tokens: int,
        mask: Mask,
        tensors: list[Tensor],
        send: Callable[[Steps, attnd.Batch, list[Tensor]], Tensor],
        positions: NDArray[np.int64] | None = None,
        fill: Tensor | None = None,
    ) -> Tensor:
        """Has `send` step with the rows of `tensors` [batch * tokens, ...] that are stored.

        Gives its result as [batch, tokens, ...], with `fill` or zeros for left padding. `positions`
        are the pass's `position_ids`.
        """
        assert self._pool is not None
        mask = self._within_window(layer, position, mask)
        plan = self._plans.get(mask)
        if plan is None:
            plan = self._make_plan(self._pool, mask, position, tokens, tensors[0].device, positions)
            self._plans[mask] = plan
        if plan.rows is not None:
            tensors = [t[plan.rows.to(t.device)] for t in tensors]
        self._torn = True
        try:
            out = send(self._steps_for(self._pool, plan.batch, tensors), plan.batch, tensors)
        except attnd.ResourceExhausted as error:
            options = self._store.options
            sizes = f"max_tokens={options.max_tokens}, window_tokens={options.window_tokens}"
            error.add_note(f"The pool was sized by attach({sizes}).")
            raise
        self._torn = bool(self._open)
        self._layers[layer].length = position + tokens
        batch = len(self._handles)
        if plan.rows is not None:
            padded = out.new_zeros(batch * tokens, *out.shape[1:])
            if fill is not None:
                padded.copy_(fill)
            out = padded.index_copy_(0, plan.rows.to(out.device), out)
        return out.view(batch, tokens, *out.shape[1:])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens that every layer has, which leaves out those of a pass that failed."""
        # Layer 0 is the default, and so stands for the whole cache.
        return self._layers[-1].length if layer_idx == 0 or layer_idx in self._numbers else 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def enter(self, index: int, rows: int, heads: Heads) -> tuple[AnyPool, int]:
        """Starts the model's layer `index`. Gives the pool, and the layer's number in it."""
        number = self._numbers.get(index)
        if number == 0:
            self._begin(rows, heads)
        if number != self._next or self._pool is None:
            raise attnd.Unsupported(f"layer {index} wrote to the cache out of turn: {_IN_TURN}")
        if heads is not self._heads and heads != self._heads:
            raise attnd.Unsupported(
                f"layer {index} has {heads}, but this cache holds {self._heads}"
            )
        self._next = (number + 1) % len(self._layers)
        return self._pool, number

    def expect_finish(self) -> None:
        """Promises that `finish` or `abandon` will follow the next pass."""
        self._will_finish = True

    def block_this_pass(self) -> None:
        """Makes each of its layers a call of its own. Call it before the first one steps."""
        self._on_channel = False

    def abandon(self) -> None:
        """Undoes the pass's step, if that is still open."""
        self._will_finish = self._on_channel = False
        if self._open:
            self._set_length(self._length_before)
            self._open.pop().abandon()

    def finish(self) -> None:
        """Commits a forward pass, or refuses one that has not stored every layer's K and V."""
        if self._unattended:
            raise attnd.Unsupported(UNATTENDED)
        if self._next:
            index = self._layout.cached[self._next].index
            raise attnd.Unsupported(f"layer {index} did not write to the cache: {_IN_TURN}")
        self._commit()

    def _commit(self) -> None:
        self._will_finish = self._on_channel = False
        if not self._open:
            return
        try:
            self._open.pop().end()
        except BaseException:
            self._set_length(self._length_before)
            raise
        self._torn = False

    def _steps_for(self, pool: AnyPool, batch: attnd.Batch, tensors: list[Tensor]) -> Steps:
        if self._open:
            return self._open[0]
        if not self._on_channel:
            return LayerCalls(pool)
        self._length_before = self.get_seq_length()
        sizes = [t.nbytes for t in tensors]  # The output is about as large as the first.
        self._open.append(
            self._store.begin_step(pool, batch, tensors[0].device, sum(sizes, sizes[0]))
        )
        return self._open[0]

    def _within_window(self, number: int, position: int, mask: Mask) -> Mask:
        """A model may leave its window to its cache, and not state it in the mask."""
        layer = self._layout.cached[number]
        if layer.window is None or mask.rules.stay_within(layer.window):
            return mask
        if self._store.window_of(layer) is not None and not mask.stays_within(layer.window):
            raise attnd.Unsupported(
                f"the mask of layer {layer.index} reaches past its window of {layer.window + 1} "
                "tokens, which the pool frees: attach without window_tokens"
            )
        if position <= layer.window:
            return mask
        return mask.hiding_before(position - layer.window, len(self._handles))

    def _begin(self, rows: int, heads: Heads) -> None:
        """Starts a forward pass."""
        will_finish = self._will_finish
        self._realign()
        self._will_finish, self._on_channel = False, will_finish
        self._next = 0
        if self._pool is None:
            self._hold(*self._store.create(rows, self._layout, heads))
            self._heads = heads
            self._padding = [0] * rows
        if rows != len(self._handles):
            raise attnd.InvalidArgument(
                f"the batch has {rows} rows, but the cache has {len(self._handles)}"
            )
        self._plans.clear()

    def _realign(self) -> None:
        """Undoes a forward pass that reached only some of the layers."""
        self._store.owner.check()
        if self._open:
            self._commit() if self._layers[-1].length > self._length_before else self.abandon()
        length = self.get_seq_length()
        if self._torn or self._layers[0].length != length:
            self._truncate(length)

    def _truncate(self, length: int) -> None:
        assert self._pool is not None
        padding = [min(count, length) for count in self._padding]
        self._pool.truncate(self._handles, [length - count for count in padding])
        self._padding, self._torn = padding, False
        self._set_length(length)

    def _set_length(self, length: int) -> None:
        for layer in self._layers:
            layer.length = length

    def _hold(self, pool: AnyPool, handles: list[int]) -> None:
        self._pool, self._handles[:] = pool, handles
        self._release = weakref.finalize(self, _release, pool, self._handles, self._open)

    def _select(self, rows: Sequence[int]) -> None:
        """A row's first use keeps its sequence, and only further ones fork it."""
        if self._pool is None:
            return
        self._realign()
        handles = [self._handles[row] for row in rows]
        first_use = {handle: index for index, handle in reversed(list(enumerate(handles)))}
        repeats = [index for index, handle in enumerate(handles) if first_use[handle] != index]
        if repeats:
            children = self._pool.fork(handles[index] for index in repeats)
            for index, child in zip(repeats, children, strict=True):
                handles[index] = child
        self._pool._discard([handle for handle in self._handles if handle not in first_use])
        self._handles[:] = handles
        self._padding = [self._padding[row] for row in rows]

    def _make_plan(
        self,
        pool: AnyPool,
        mask: Mask,
        position: int,
        tokens: int,
        device: torch.device,
        positions: NDArray[np.int64] | None,
    ) -> _Plan:
        if (mask.first_query, mask.keys) != (position, position + tokens):
            raise attnd.InvalidArgument(
                f"the mask is for {mask.keys} tokens, but the cache has {position} and is given "
                f"{tokens} more"
            )
        if mask.spreads_a_real_token():
            raise attnd.Unsupported(
                "a row of the attention mask hides every key with a finite value, which in PyTorch "
                "hides none: use -inf or a boolean mask"
            )
        leading_padding = mask.leading_padding(len(self._handles))
        if mask.rules.chunk is not None and any(
            held < position and held < leading
            for held, leading in zip(self._padding, leading_padding, strict=True)
        ):
            raise attnd.Unsupported("chunks start after the left padding, which this cache holds")
        for other, plan in self._plans.items():
            if other.hides_the_same(mask):
                return plan  # Windowed and full layers then share one batch.
        sequences = []
        for row, leading in enumerate(leading_padding):
            padding = self._padding[row]
            if padding == position:
                padding = max(padding, leading)
            if leading < padding and not mask.hides(row, padding):
                raise attnd.Unsupported(
                    f"row {row} of the attention mask shows tokens that were left padding before, "
                    "and which the cache therefore does not hold"
                )
            self._padding[row] = padding
            skipped = max(padding - position, 0)
            sequences.append(
                attnd.StepSequence(
                    tokens - skipped,
                    sequence=self._handles[row],
                    position=max(position - padding, 0),
                    mask=mask.of_row(row, tokens, padding, skipped),
                )
            )
        rows = None
        if positions is not None:
            positions = np.broadcast_to(positions, (len(self._handles), tokens)).ravel()
        if max(self._padding) > position:
            real = np.arange(position, position + tokens) >= np.array(self._padding)[:, None]
            rows = torch.from_numpy(np.flatnonzero(real)).to(device)
            positions = None if positions is None else positions[real.ravel()]
        if isinstance(pool, attnd.ShardedPool):
            return _Plan(pool.batch(sequences), rows)
        return _Plan(pool.batch(sequences, positions=positions), rows)


def _release(pool: AnyPool, handles: list[int], open_steps: list[ChannelStep]) -> None:
    while open_steps:
        open_steps.pop().abandon()
    pool._discard(handles)


def token_rows(tensor: Tensor) -> Tensor:
    """[batch, heads, tokens, D] as [batch * tokens, heads, D]."""
    return tensor.select(2, 0) if tensor.shape[2] == 1 else tensor.transpose(1, 2).flatten(0, 1)
