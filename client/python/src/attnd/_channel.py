"""Steps whose layers move with no call, for asyncio. `_blocking.py` derives the blocking form."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, Protocol, Self, get_args

from attnd import _core, errors
from attnd._calls import Calls, R, Resource
from attnd._descriptions import Batch, FusedLayer
from attnd._results import ATTENTION, FUSED, Kind, Layout, Lists, Result
from attnd._sparse import Indices, export_extras, select_fields
from attnd._tensors import T, Tensor
from attnd.v1 import attnd_pb2 as pb

Transport = Literal["auto", "memory", "ucx", "stream"]
TRANSPORTS: tuple[Transport, ...] = get_args(Transport)  # In the order of the C++ enumeration.


class Stepped(Protocol):
    """What a channel needs of its pool."""

    def _check_batch(self, batch: Batch) -> None: ...
    def _width_of(self, layer: int) -> int: ...
    def _export(
        self, kind: Kind, q: Any, k: Any, v: Any, out: Any
    ) -> tuple[Layout, Any, Any, Any]: ...


class _Select(NamedTuple):
    entries: int
    block: int
    local_blocks: int
    keep: bool
    weights: Tensor | None


class Step(contextlib.AbstractAsyncContextManager["Step"]):
    """An open step. Leaving its block commits it, or after an exception undoes it."""

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel

    async def __aexit__(self, kind: object, *_: object) -> None:
        await (self._channel.end() if kind is None else self._channel.abandon())


class Recording:
    """The layers that a CUDA graph posts. Capture the graph in its block, and keep the two."""

    def __init__(self, channel: "Channel", layer_bytes: int) -> None:
        self._channel, self._layer_bytes = channel, layer_bytes
        self._native: Any = None
        self._weights: list[FusedLayer] = []

    async def __aenter__(self) -> Self:
        await self._channel._call(_core.begin_recording, None, self._layer_bytes)
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            return await self._channel.abandon()
        self._native = await self._channel._call(_core.end_recording, None)
        self._weights, self._channel._weights = self._channel._weights, []


class Channel(Resource):
    """Runs a model's steps, one at a time, with one layer in flight. `Pool.channel` gives one.

    A step commits as a whole or is undone as a whole, and any error ends it. Its outputs mean
    nothing until it has ended without one. On a GPU, layers are only enqueued, on PyTorch's current
    stream.
    """

    def __init__(self, calls: Calls, pool: Stepped, native: Any, transport: int) -> None:
        self._calls, self._pool, self._native = calls, pool, native
        #: That of the last step, or before the first the best that works.
        self.transport = TRANSPORTS[transport]
        # The C++ client and the server use these after the call that names them has returned.
        self._posted: tuple[Any, ...] | None = None
        self._weights: list[FusedLayer] = []
        self._in_use = threading.Lock()  # By the call that has `_posted`.

    def __del__(self) -> None:
        if self._posted is not None:
            with contextlib.suppress(errors.Error):
                _core.abandon(True, 1.0, 0.0, self._native)

    async def begin(
        self,
        batch: Batch,
        recording: Recording | None = None,
        *,
        layer_bytes: int = 0,
        timeout: float | None = None,
    ) -> Step:
        """Takes the batch's sequences and the pages of all layers, or raises and changes nothing.

        Args:
            recording: Of the graph that will post the layers. Replay it once, always on the same
                stream. The batch may take fewer rows than the graph has.
            layer_bytes: Of one layer's inputs and outputs. A step that is too large for the channel
                then goes as `Pool.step` sends it, which blocks.
            timeout: It also bounds each later wait of either side for the other.
        """
        self._pool._check_batch(batch)
        if recording is not None and recording._native is None:
            raise errors.FailedPrecondition("the recording has not been made: capture in its block")
        recorded = recording and recording._native
        try:
            transport = await self._call(_core.begin, timeout, batch._native, recorded, layer_bytes)
        except (asyncio.CancelledError, KeyboardInterrupt):
            await self.abandon()  # It may have begun just then.
            raise
        self.transport = TRANSPORTS[transport]
        return Step(self)

    async def step(
        self,
        layer: int,
        q: T,
        k: T | None = None,
        v: T | None = None,
        options: pb.AttentionOptions | None = None,
        *,
        indices: Indices = None,
        bias: Tensor | None = None,
        want_lse: bool = False,
        out: T | None = None,
        batch: Batch | None = None,
    ) -> Result[T]:
        """As `Pool.step`: `post`, and then `wait`. The result's `execution` is empty.

        A `batch` serves this layer and the later ones. It may have other masks than the step's, but
        the same new tokens. `indices` may be `SELECTION`.
        """
        return await self._alone(
            self._run, batch, layer, options, None, want_lse, q, k, v, out, indices, bias
        )

    async def fused_step(
        self,
        layer: int,
        hidden: T,
        weights: FusedLayer,
        options: pb.AttentionOptions | None = None,
        *,
        indices: Indices = None,
        bias: Tensor | None = None,
        out: T | None = None,
        batch: Batch | None = None,
    ) -> Result[T]:
        """As `Pool.fused_step`: `post_fused`, and then `wait`."""
        return await self._alone(
            self._run, batch, layer, options, weights, False, hidden, None, None, out, indices, bias
        )

    async def select(
        self,
        layer: int,
        q: T,
        k: T | None,
        count: int,
        options: pb.AttentionOptions | None = None,
        *,
        weights: Tensor | None = None,
        block: int = 0,
        local_blocks: int = 0,
        keep: bool = False,
        batch: Batch | None = None,
    ) -> Result[T]:
        """As `Pool.select`. With `keep` the result's `out` is None, and the lists stay behind.

        The step's later layers then give `indices=SELECTION`, and no `index_block`.
        """
        select = _Select(count, block, local_blocks, keep, weights)
        return await self._alone(self._run, batch, layer, options, select, False, q, k, None, None)

    async def post(
        self,
        layer: int,
        q: T | None,
        k: T | None = None,
        v: T | None = None,
        options: pb.AttentionOptions | None = None,
        *,
        indices: Indices = None,
        bias: Tensor | None = None,
        want_lse: bool = False,
        out: T | None = None,
        batch: Batch | None = None,
    ) -> None:
        """Hands over a layer, whose inputs are in use until `wait`. Without q it only appends."""
        given = batch, layer, options, None, want_lse, q, k, v, out, indices, bias
        await self._alone(self._hand_over, _core.post_layer, *given)

    async def post_fused(
        self,
        layer: int,
        hidden: T,
        weights: FusedLayer,
        options: pb.AttentionOptions | None = None,
        *,
        indices: Indices = None,
        bias: Tensor | None = None,
        out: T | None = None,
        batch: Batch | None = None,
    ) -> None:
        """As `post`, for a whole attention layer."""
        given = batch, layer, options, weights, False, hidden, None, None, out, indices, bias
        await self._alone(self._hand_over, _core.post_layer, *given)

    async def wait(self) -> Result[Any]:
        """The result of the layer that was posted."""
        return await self._alone(self._wait)

    async def end(self, *, timeout: float | None = None) -> pb.Execution:
        """Waits for the server to run every layer, and commits. Gives the times of them all."""
        execution = await self._call(_core.end, timeout)
        self._weights.clear()
        return pb.Execution.FromString(execution)

    async def abandon(self) -> None:
        """Undoes the step, if there is one. If it raises, truncate the step's sequences."""
        with contextlib.suppress(errors.CacheLost):
            await self._call(_core.abandon, None)
        self._posted = None
        self._weights.clear()

    def record(self, layer_bytes: int = 0) -> Recording:
        """For a block with no step open. Give `layer_bytes`, or run a step of that size first."""
        return Recording(self, layer_bytes)

    def _repeater(
        self, batch: Batch, layer: int, q: Any, k: Any, v: Any, options: pb.AttentionOptions
    ) -> Callable[..., None] | None:
        """A blocking `step` that checks nothing, for PyTorch's tensors with the layout of these.

        It takes a layer, the addresses of q, k, v and a dense `out`, and their stream. None if
        these tensors cannot be used where they lie.
        """
        kind = ATTENTION, self._pool._width_of(layer), False
        layout, tensors, _, _ = self._pool._export(kind, q, k, v, None)
        if not (layout.q.reachable(q) and layout.k.reachable(k) and layout.v.reachable(v)):
            return None
        form, calls = _core.layer_form(batch._native, rules_of(options), tensors), self._calls
        how = True, calls.timeout, calls.reconnect_seconds
        return functools.partial(_core.repeat_layer, *how, self._native, form)

    def _call(self, function: Callable[..., Any], timeout: float | None, *arguments: Any) -> Any:
        return self._calls.run(function, timeout, self._native, *arguments)

    async def _alone(self, work: Callable[..., Awaitable[R]], *arguments: Any) -> R:
        """Does a layer's `work`, and ends the step if that fails."""
        if not self._in_use.acquire(blocking=False):
            raise errors.FailedPrecondition("another call is using the channel")
        try:
            return await work(*arguments)
        except BaseException:
            await self.abandon()
            raise
        finally:
            self._in_use.release()

    async def _run(self, *layer: Any) -> Result[Any]:
        await self._hand_over(_core.run_layer, *layer)
        return self._result()

    async def _wait(self) -> Result[Any]:
        await self._call(_core.wait_for_layer, None)
        return self._result()

    async def _hand_over(
        self,
        function: Callable[..., Any],
        batch: Batch | None,
        layer: int,
        options: pb.AttentionOptions | None,
        form: FusedLayer | _Select | None,
        want_lse: bool,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        indices: Any = None,
        bias: Any = None,
    ) -> None:
        kind: Kind
        fields = weights = None
        if form is None:
            kind = ATTENTION, self._pool._width_of(layer), want_lse
        elif isinstance(form, _Select):
            fields, weights = select_fields(*form[:4]), form.weights
            kind = ATTENTION, Lists(form.entries, form.block > 0, form.keep), want_lse
        else:
            fields, kind = form._settings, (FUSED, form.out.spec.shape[0], want_lse)
            self._weights.append(form)
        if batch is not None:
            self._pool._check_batch(batch)
        rules = rules_of(options)
        layout, tensors, written, lse = self._pool._export(kind, q, k, v, out)
        if indices is not None or bias is not None or weights is not None:
            more, extras = export_extras(layout.q, indices, bias, weights)
            fields, tensors = (fields or b"") + more, tensors + extras
        earlier, self._posted = self._posted, (layout, written, lse, out, tensors)
        await self._calls.run(
            function, None, self._native, batch and batch._native, layer, rules, fields, tensors
        )
        del earlier  # If that layer was still in flight, the call has failed and ended its step.

    def _result(self) -> Result[Any]:
        assert self._posted is not None
        layout, written, lse, out, _ = self._posted
        self._posted = None
        result: Result[Any] = layout.result(written, lse, b"", out)
        return result


def rules_of(options: pb.AttentionOptions | None) -> bytes | None:
    if options is None:
        return None
    if type(options) is not pb.AttentionOptions:
        raise TypeError(f"options is a {type(options).__name__}, not an AttentionOptions")
    return options.SerializeToString()
